"""Rows that give the replies apart from the prompt: preference pairs, and completions. Readers raise ValueError."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import NamedTuple

from agentrl.data.conversations import has_tool_calls, match_tool_results
from agentrl.data.messages import read_conversation
from agentrl.data.values import as_list, find_key, fold_key, read_boolean
from agentrl.episode import Json, Message, Task

log = logging.getLogger(__name__)

# Where a row can hold each kind of reply. The first key that it has counts.
_COMPLETION_KEYS = ("completion", "chosen", "response", "output")
_CHOSEN_KEYS = ("chosen", "continuation")
_REJECTED_KEYS = ("rejected", "non_preferred_output")
REPLY_KEYS = {*_COMPLETION_KEYS, *_CHOSEN_KEYS, *_REJECTED_KEYS}
_RATING_KEYS = ("label", "kto_tag")  # TRL's and LLaMA-Factory's, in unpaired preference data
_GOOD_RATINGS = ("good", "chosen", "accepted", "preferred", "desirable", "like", "liked", "thumbs_up", "upvote")
_BAD_RATINGS = ("bad", "rejected", "dispreferred", "undesirable", "dislike", "disliked", "thumbs_down", "downvote")


class PairSides(NamedTuple):
    """The two sides of a preference pair, each as a recorded conversation."""

    chosen: Task
    rejected: Task


class Rating(NamedTuple):
    """Whether the one recorded reply of a row is a good one."""

    column: str
    is_good: bool


def find_rating(native: Json) -> Rating | None:
    """None unless the row has a reply without a rejected one, and a label that says whether it is good."""
    replies = {key for key in REPLY_KEYS if native.get(key)}
    if not replies or replies.intersection(_REJECTED_KEYS):
        return None
    for name in _RATING_KEYS:
        key = find_key(native, name)
        if key and native[key] != "":
            with contextlib.suppress(ValueError):  # such as the name of a class
                return Rating(key, read_rating(native[key]))
    return None


def read_rating(label: object) -> bool:
    """Whether it says that a reply is good. Raises ValueError if it is no rating."""
    word = fold_key(str(label))
    if word in _GOOD_RATINGS + _BAD_RATINGS:
        return word in _GOOD_RATINGS
    with contextlib.suppress(ValueError):
        if (number := float(str(label))) in (-1, 0, 1):
            return number == 1
    return read_boolean(label)


def with_completion(task: Task) -> Task:
    """A task that has a `completion` or a `chosen` reply, as a recorded conversation. Any other stays as it is."""
    if task.extra.get("continuation"):
        return task
    completion = _read_replies(task, _COMPLETION_KEYS)
    if not completion:
        return task
    return _with_replies(task, continuation=completion)


def has_replies(task: Task) -> bool:
    """Whether the task's row has a reply for SFT or DPO."""
    return any(task.extra.get(key) for key in REPLY_KEYS)


def is_pair(task: Task) -> bool:
    """Whether the task's row has a rejected reply."""
    return _first_key(task, _REJECTED_KEYS) is not None


def as_pair(task: Task) -> Task:
    """The task with the chosen messages as its `continuation`, and the others as `rejected`."""
    chosen = _read_replies(task, _CHOSEN_KEYS)
    rejected = _read_replies(task, _REJECTED_KEYS)
    if not chosen or not rejected:
        missing = "rejected" if chosen else "chosen"
        raise ValueError(
            f'DPO needs pairs, and row {task.id} has no "{missing}" reply. Give rows with '
            '"prompt", "chosen" and "rejected", or make them from a run with agentrl export.'
        )
    return _with_replies(task, continuation=chosen, rejected=rejected)


def as_pairs(tasks: Sequence[Task]) -> list[Task]:
    """Each task through `as_pair`, with a warning about pairs whose sides are the same."""
    pairs = [as_pair(task) for task in tasks]
    ties = [pair.id for pair in pairs if pair.extra["continuation"] == pair.extra["rejected"]]
    if len(ties) == len(pairs):
        raise ValueError("every pair has the same reply on both sides")
    if ties:
        log.warning("%d pairs have the same reply on both sides, and teach nothing. The first: %s.", len(ties), ties[0])
    return pairs


def pair_sides(pair: Task) -> PairSides:
    """Takes apart a task from `as_pair`."""
    rejected = dataclasses.replace(pair, extra={**pair.extra, "continuation": pair.extra["rejected"]})
    return PairSides(chosen=pair, rejected=rejected)


def _first_key(task: Task, keys: Sequence[str]) -> str | None:
    for key in keys:
        if task.extra.get(key) is not None:
            return key
    return None


def _read_replies(task: Task, keys: Sequence[str]) -> list[Message]:
    """The messages that follow the prompt. The row can give a text, a message, or a list of messages."""
    key = _first_key(task, keys)
    if key is None:
        return []

    value = task.extra[key]
    if isinstance(value, str):
        value = {"role": "assistant", "content": value}
    try:
        messages = read_conversation({key: as_list(value)}, key, repair=key not in _REJECTED_KEYS)
    except ValueError as error:
        raise ValueError(f"row {task.id}: {error}") from None

    # Some files repeat the prompt, with or without its system message.
    messages = _remove_prefix(messages, task.messages)
    messages = _remove_prefix(messages, [message for message in task.messages if message["role"] != "system"])

    if not messages or messages[0]["role"] != "assistant":
        raise ValueError(f'row {task.id}: "{key}" must go on from the prompt with a reply of the assistant')
    return match_tool_results(messages)


def _remove_prefix(messages: list[Message], prefix: Sequence[Message]) -> list[Message]:
    """Like `str.removeprefix`. Only roles and contents are compared."""
    if len(messages) < len(prefix):
        return messages
    for message, expected in zip(messages, prefix, strict=False):
        if message["role"] != expected["role"] or message["content"] != expected["content"]:
            return messages
    return messages[len(prefix) :]


def _with_replies(task: Task, **replies: list[Message]) -> Task:
    """The task with these keys added to its `extra`."""
    tools = task.tools
    if tools is None and not has_tool_calls(itertools.chain(task.messages, *replies.values())):
        tools = ()  # it was recorded without tools, so the environment must not offer its own
    return dataclasses.replace(task, tools=tools, extra={**task.extra, **replies})
