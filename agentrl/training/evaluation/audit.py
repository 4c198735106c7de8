"""Checks that training with a chat template would be right.

Scripted conversations go through the real rollout loop, and their tokens are compared with the template's own text.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from agentrl.chat.loading import check_model_path, load_tokenizer
from agentrl.chat.template import Chat, read_template
from agentrl.config.settings import RewardSettings, RolloutSettings
from agentrl.episode import Episode, Reply, Task, Turn, reply_places
from agentrl.errors import InputError
from agentrl.rollout.recorded import RecordedEnv
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.training.evaluation.audit_scripts import FORECAST_TOOL, FORGED_RESULT, PLAIN_RESULT, scripted_conversations

# How templates spell their control tokens, such as <|im_end|>, <｜User｜> and [/INST].
_MARKER = re.compile(r"<\|[^|<>\s]+\|?>|<\w+\|>|<｜[^｜<>]+｜>|\[/?g?[A-Z_]{3,}\]|<sop>")
_AMPLE_TOKENS = 10**6
_QUOTED_CHARS = 200  # of the template's text, in a fault
_ANOTHER_DAY = datetime(2001, 2, 3)


@dataclass
class Findings:
    """The outcome of an audit."""

    episodes: dict[str, Episode] = field(default_factory=dict)  # by the conversation's name
    faults: list[str] = field(default_factory=list)  # why training would be wrong
    notes: list[str] = field(default_factory=list)  # limits that training works around


class ChatToAudit(NamedTuple):
    """A tokenizer and a template that were made to fit each other."""

    chat: Chat
    notes: list[str]  # on what had to be changed for that


def load_chat(model: str, template: str | None) -> ChatToAudit:
    """Loads the model's tokenizer, with `template` in place of its own if that is given."""
    check_model_path(model)
    source = read_template(template) if template else ""
    tokenizer = load_tokenizer(model)

    notes = []
    if template != "chatml":  # the shipped template has no model of its own, so a run uses this tokenizer as it is
        added = add_missing_markers(tokenizer, source)
        if added:
            notes.append(
                f"This tokenizer lacks {' '.join(added)}. "
                "They were added for the audit; to train, use the template's model."
            )
    return ChatToAudit(Chat(tokenizer, template), notes)


def add_missing_markers(tokenizer: Any, source: str) -> list[str]:
    """Adds and returns the markers in a template's source that the tokenizer lacks, so that any pair can be tried."""
    known = tokenizer.get_added_vocab()
    missing = sorted({marker for marker in _MARKER.findall(source) if marker not in known})
    tokenizer.add_tokens(missing, special_tokens=True)
    return missing


async def audit(chat: Chat) -> Findings:
    """Plays each scripted conversation, and reports the template's faults or, if those pass, its limits."""
    env_spec = EnvSpec(lambda: RecordedEnv((), [FORECAST_TOOL]), Scorer((), RewardSettings()))
    runner = RolloutRunner({"": env_spec}, chat, RolloutSettings(max_tokens=_AMPLE_TOKENS))
    findings = Findings()

    for name, messages in scripted_conversations(chat).items():
        task = Task(name, tuple(messages[:1]), extra={"continuation": messages[1:]})
        scripted_replies = RecordedEnv(messages, [FORECAST_TOOL], chat.dialect.parallel).demonstrate(task)
        thinking = any(reply.reasoning for reply in scripted_replies)
        try:
            episode = await runner.demonstrate(task)
            findings.episodes[name] = episode
            faults = _round_trip_faults(scripted_replies, episode.replies) + _observation_faults(
                chat, episode, thinking
            )
        except InputError as error:
            faults = [str(error)]
        findings.faults += [f"{name}: {fault}" for fault in faults]
    if findings.faults:
        return findings

    plain_controls = _control_tokens(chat, findings.episodes[PLAIN_RESULT])
    forged_controls = _control_tokens(chat, findings.episodes[FORGED_RESULT])
    if forged_controls != plain_controls:
        findings.faults.append("text from a tool becomes a control token")

    findings.notes += _dialect_notes(chat)
    findings.notes += _history_notes(chat, findings.episodes.values())
    if _shows_date(chat):
        findings.notes.append("The prompt holds the date. A run keeps the date on which it began.")
    return findings


def _round_trip_faults(scripted_replies: Sequence[Reply], parsed_replies: Sequence[Reply]) -> list[str]:
    """Each reply must be the same after it was rendered and parsed."""
    faults = []
    for scripted, parsed in zip(scripted_replies, parsed_replies, strict=False):
        survives = (
            scripted.calls == parsed.calls
            and scripted.content == parsed.content
            and scripted.reasoning == (parsed.reasoning or None)
        )
        if not survives:
            faults.append(
                f"a reply does not survive render and parse: {parsed.text!r} was meant to be {scripted.message()}"
            )
    return faults


def _observation_faults(chat: Chat, episode: Episode, thinking: bool) -> list[str]:
    """The tokens between two replies must be the template's own, and must show each message that came between."""
    faults = []
    reply_indices = reply_places(episode)
    for index in range(len(episode.turns) - 1):
        turn = episode.turns[index]
        next_prompt = episode.turns[index + 1].prompt_ids
        observation = chat.codec.decode(next_prompt[len(turn.prompt_ids) + len(turn.output_ids) :])

        history = episode.messages[: reply_indices[index + 1]]
        rendered = chat.render(history, episode.tools, thinking=thinking)
        template_text = chat.codec.decode(chat.codec.encode(rendered, start=True))
        if not _boundary_matches(chat, turn, observation, template_text):
            faults.append(
                f"a turn boundary differs from the template's: {observation!r} "
                f"against {template_text[-_QUOTED_CHARS:]!r}"
            )

        for message in history[reply_indices[index] + 1 :]:
            if not all(word in observation for word in message["content"].split()):
                faults.append(f"the model is not shown the {message['role']} message {message['content']!r}")
    return faults


def _boundary_matches(chat: Chat, turn: Turn, observation: str, template_text: str) -> bool:
    """Whether the template's text ends with a token that closes the turn's reply, and then the observation."""
    if not template_text.endswith(observation):
        return False
    up_to_observation = template_text.removesuffix(observation)
    if chat.next_role_ends:
        last_sampled = chat.codec.decode(turn.output_ids[-1:])
        return up_to_observation.endswith(last_sampled)
    return up_to_observation.endswith(tuple(chat.codec.controls))


def _control_tokens(chat: Chat, episode: Episode) -> list[int]:
    controls = set(chat.codec.controls.values())
    return [token for token in episode.ids if token in controls]


def _dialect_notes(chat: Chat) -> list[str]:
    notes = []
    if not chat.dialect.parallel:
        notes.append("One call a turn. Parallel calls in demonstrations and histories are made one after the other.")
    if not chat.dialect.shows_tools:
        notes.append("The template does not show tools, so agentrl lists them in the system message.")
    if chat.dialect.text_arguments:
        notes.append("The template takes arguments as a JSON string.")
    if not chat.dialect.reasoning_key:
        notes.append("The template shows no reasoning in finished turns.")
    if chat.next_role_ends:
        notes.append("A reply ends with the next role's marker, which is sampled and trained.")
    return notes


def _history_notes(chat: Chat, episodes: Iterable[Episode]) -> list[str]:
    """A note for each role after whose message the template changes earlier turns, as by dropping their reasoning."""
    roles = []
    for episode in episodes:
        role = _role_before_first_rewrite(chat, episode)
        if role is not None and role not in roles:
            roles.append(role)
    return [
        f"History is rewritten after a {role} message. Training keeps what was sampled, "
        "so its context differs from that of a server which renders each request anew."
        for role in roles
    ]


def _role_before_first_rewrite(chat: Chat, episode: Episode) -> str | None:
    """The role that ends the first prompt which would differ if it were rendered anew. None if no prompt would."""
    thinking = any(reply.reasoning for reply in episode.replies)
    for turn, reply_index in zip(episode.turns, reply_places(episode), strict=True):
        rendered_ids = chat.prompt_ids(episode.messages[:reply_index], episode.tools, thinking)
        if chat.codec.decode(rendered_ids) != chat.codec.decode(turn.prompt_ids):
            return episode.messages[reply_index - 1]["role"]
    return None


def _shows_date(chat: Chat) -> bool:
    messages = [{"role": "user", "content": "Hello"}]
    on_another_day = Chat(chat.tokenizer, now=_ANOTHER_DAY)
    return chat.render(messages, ()) != on_another_day.render(messages, ())
