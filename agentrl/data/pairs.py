"""Rows that give the replies apart from the prompt: preference pairs, and completions. Readers raise ValueError."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from agentrl.data.conversations import name_results
from agentrl.data.formats import spoken
from agentrl.data.native import items, read_message
from agentrl.episode import Message, Task

log = logging.getLogger(__name__)

_CHOSEN, _REJECTED = ("chosen", "continuation"), ("rejected", "non_preferred_output")


def _message(value: Any) -> Message:
    return spoken(value) if isinstance(value, dict) and "from" in value else read_message(value)


def _replies(task: Task, *keys: str) -> list[Message]:
    """What follows the prompt, under the first of the keys that the row has: a text, a message, or a list of them."""
    if not (key := next((key for key in keys if task.extra.get(key) is not None), None)):
        return []
    value = task.extra[key]
    value = {"role": "assistant", "content": value} if isinstance(value, str) else value
    try:
        messages = list(items({key: value if isinstance(value, list) else [value]}, key, _message) or ())
    except ValueError as error:
        raise ValueError(f"row {task.id}: {error}") from None
    for prompt in (task.messages, [message for message in task.messages if message["role"] != "system"]):
        if [(m["role"], m["content"]) for m in messages[: len(prompt)]] == [(m["role"], m["content"]) for m in prompt]:
            messages = messages[len(prompt) :]  # some files repeat the prompt
    if not messages or messages[0]["role"] != "assistant":
        raise ValueError(f'row {task.id}: "{key}" must go on from the prompt with a reply of the assistant')
    name_results(messages)
    return messages


def _continued(task: Task, **replies: list[Message]) -> Task:
    """A row that makes no call and names no tools was had without any."""
    quiet = task.tools is None and not any("tool_calls" in m for own in (task.messages, *replies.values()) for m in own)
    return dataclasses.replace(task, tools=() if quiet else task.tools, extra={**task.extra, **replies})


def with_completion(task: Task) -> Task:
    """A task with a `completion` or a `chosen` reply, as a recorded conversation. Any other stays as it is."""
    replies = [] if task.extra.get("continuation") else _replies(task, "completion", "chosen")
    return _continued(task, continuation=replies) if replies else task


def is_pair(task: Task) -> bool:
    return any(task.extra.get(key) is not None for key in _REJECTED)


def as_pair(task: Task) -> Task:
    """With the chosen side as its `continuation`, and the other as `rejected`."""
    chosen, rejected = _replies(task, *_CHOSEN), _replies(task, *_REJECTED)
    if not chosen or not rejected:
        raise ValueError(
            f'DPO needs pairs, and row {task.id} has no "{"rejected" if chosen else "chosen"}" reply. Give rows with '
            '"prompt", "chosen" and "rejected", or make them from a run with agentrl export.'
        )
    return _continued(task, continuation=chosen, rejected=rejected)


def as_pairs(tasks: Sequence[Task]) -> list[Task]:
    pairs = [as_pair(task) for task in tasks]
    same = [pair.id for pair in pairs if pair.extra["continuation"] == pair.extra["rejected"]]
    if len(same) == len(pairs):
        raise ValueError("every pair has the same reply on both sides")
    if same:
        log.warning("%d pairs have the same reply on both sides, and teach nothing. The first: %s.", len(same), same[0])
    return pairs


def sides(pair: Task) -> tuple[Task, Task]:
    return pair, dataclasses.replace(pair, extra={**pair.extra, "continuation": pair.extra["rejected"]})
