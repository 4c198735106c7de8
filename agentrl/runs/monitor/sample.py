"""A sample episode as a plain conversation, for --show_sample, the closing summary and the trackers."""

from agentrl.episode import Episode

_ROLE_WIDTH = 11


def sample_lines(episode: Episode) -> list[str]:
    """A heading with the reward and its terms, and then an entry for each message."""
    reward = f"reward {episode.reward:+.2f}"
    if episode.success is not None:
        reward = f"{'succeeded' if episode.success else 'failed'}, {reward}"
    if episode.hint:
        reward = f"hinted, {reward}"
    for name, value in episode.rewards.items():
        if value:
            reward += f", {name} {value:+.2f}"
    return [f"Sample episode (task {episode.task.id}, {reward})", *_message_lines(episode)]


def _message_lines(episode: Episode) -> list[str]:
    """The model's messages are shown as it wrote them, with their reasoning and calls."""
    indent = " " * (_ROLE_WIDTH + len(": "))
    reply_texts = [reply.text for reply in episode.replies]

    # From the end, since the prompt may hold assistant messages that are not among the replies.
    lines = []
    for message in reversed(episode.messages):
        is_reply = message["role"] == "assistant" and reply_texts
        text = reply_texts.pop() if is_reply else message["content"]
        lines.append(f"{message['role']:>{_ROLE_WIDTH}}: " + text.replace("\n", "\n" + indent))
    lines.reverse()
    return lines
