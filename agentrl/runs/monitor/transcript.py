"""An episode on the terminal, as --debug and replay show it. Nothing in it is read as markup or as a control code."""

from collections.abc import Mapping, Sequence

from rich.text import Text

from agentrl.episode import Call, Episode, Message, Task, reply_places
from agentrl.model.tree.trie import common_prefix
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import Decode
from agentrl.system.files import strict_json

_LABEL_WIDTH = 12


def render_tokens(episode: Episode, decode: Decode) -> Text:
    """All of the episode's tokens as text, with the sampled ones marked."""
    return Text("").join(_tokens_by_turn(episode, decode))


def render_episode(
    name: str, episode: Episode, decode: Decode, advantages: Sequence[float] | None, after: Episode | None = None
) -> list[Text]:
    """A block of text for each turn, and a last one with the outcome.

    `after` is the episode that was shown just before. If it has the same prompt, that is not shown again.
    """
    title = f"── {name} · task {episode.task.id} {episode.task.env}".rstrip() + " ──"
    heading = [Text(printable(title), "bold")]
    if episode.hint:
        heading.append(
            _field("hinted", f"{episode.hint}\n(only the sampler saw this, and no score counts it)", "yellow")
        )
    if episode.searched:
        heading.append(_field("searched", "less likely tokens were tried here, and no score counts it", "yellow"))

    blocks = []
    for number, branch in enumerate(episode.branches, 1):
        if episode.earlier_branches:
            heading.append(Text(f"branch {number} of {len(episode.branches)}", "bold"))
        blocks += _branch_blocks(branch, decode, heading, after)
        heading = []
        after = branch
    blocks.append(Text("\n").join(_outcome_fields(episode, advantages)) + "\n")
    return blocks


def _branch_blocks(episode: Episode, decode: Decode, heading: list[Text], after: Episode | None) -> list[Text]:
    prompt = episode.turns[0].prompt_ids
    skipped = 0
    if after is not None and common_prefix(after.ids, prompt) == len(prompt):
        skipped = len(prompt)
        heading.append(Text(f"(the same {skipped} tokens of context as above)", "dim"))

    blocks = []
    for index, tokens in enumerate(_tokens_by_turn(episode, decode, skipped)):
        lines = [tokens, *_turn_fields(episode, index)]
        if index == 0:
            lines = heading + lines
        blocks.append(Text("\n").join(lines))
    return blocks


def _tokens_by_turn(episode: Episode, decode: Decode, start: int = 0) -> list[Text]:
    """For each turn, the context that is new and then the sampled tokens. The first `start` tokens are left out."""
    texts = []
    for turn in episode.turns:
        context = printable(decode(turn.prompt_ids[start:]))
        sampled = printable(decode(turn.output_ids))
        # The brackets are for where there is no colour.
        texts.append(Text.assemble((context, "dim"), (f"⟦{sampled}⟧", "bold green")))
        start = len(turn.prompt_ids) + len(turn.output_ids)
    return texts


def _turn_fields(episode: Episode, index: int) -> list[Text]:
    """The turn's calls, the messages that answered it, and its rewards."""
    fields = [_field("call", _format_call(call)) for call in episode.replies[index].calls]

    for message in _messages_after_reply(episode, index):
        label = "observation" if message["role"] == "tool" else message["role"]
        fields.append(_field(label, message["content"]))

    if episode.turn_rewards and episode.turn_rewards[index]:
        fields.append(_field("turn reward", _format_terms(episode.turn_rewards[index])))
    return fields


def _messages_after_reply(episode: Episode, index: int) -> Sequence[Message]:
    """Those between that turn's reply and the next one."""
    places = reply_places(episode)
    start = places[index] + 1
    if index + 1 < len(places):
        return episode.messages[start : places[index + 1]]
    return episode.messages[start:]


def _outcome_fields(episode: Episode, advantages: Sequence[float] | None) -> list[Text]:
    fields = [_field("gold", _format_gold(episode.task)), _field("stop", episode.stop.value)]

    if episode.state:
        # The frames under "replay" are for the HTML report to play.
        state = {key: value for key, value in episode.state.items() if key != "replay"}
        fields.append(_field("state", strict_json.dumps(state)))

    if episode.final_answer is not None:
        fields.append(_field("answer", episode.final_answer))
    if episode.success is not None:
        fields.append(_field("success", "yes" if episode.success else "no"))
    terms = printable(_format_terms(episode.rewards))
    fields.append(_field("reward", f"{episode.reward:+.2f}", "bold") + f"  {terms}")
    fields += [_field(term, reason) for term, reason in episode.reasons.items()]

    if advantages:
        if len(set(advantages)) == 1:  # the same for every turn
            advantages = advantages[:1]
        fields.append(_field("advantage", "  ".join(f"{value:+.2f}" for value in advantages), "bold"))
    return fields


def _field(label: str, value: str, style: str = "") -> Text:
    """A label, and beside it a value of any number of lines."""
    margin = f"{label:>{_LABEL_WIDTH}}  "
    indent = " " * (_LABEL_WIDTH + 2)
    text = printable(value).replace("\n", "\n" + indent)
    return Text.assemble((margin, "cyan"), (text, style))


def _format_gold(task: Task) -> str:
    lines = []
    if task.calls == ():
        lines.append("no call")
    elif task.calls is not None:
        lines += [_format_call(call) for call in task.calls]
    lines += [f"answer {answer}" for answer in task.answers]
    return "\n".join(lines) or "none given"


def _format_call(call: Call) -> str:
    if call.error:
        return f"{call.name} ({call.error})".strip()  # it may have no name
    return f"{call.name} {strict_json.dumps(call.arguments)}"


def _format_terms(rewards: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:+.2f}" for name, value in rewards.items())
