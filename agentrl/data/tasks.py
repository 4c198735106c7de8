"""Reads native task rows from JSONL, and deals them out in a seeded order."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from agentrl import strict_json
from agentrl.episode import Call, Json, Message, Task
from agentrl.errors import InputError
from agentrl.files import read_text
from agentrl.tooling.schemas import read_schema

T = TypeVar("T")
ROLES = ("system", "user", "assistant", "tool")


def _call(value: Any) -> Call:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a call is an object with a "name" and "arguments"')
    if "arguments" not in function and (others := function.keys() - {"name", "id", "type"}):
        raise ValueError(f'a call has "arguments", not "{min(others)}"')
    arguments = function.get("arguments", {})
    if not isinstance(arguments := strict_json.loads(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError('"arguments" must be an object')
    return Call(function["name"], arguments)


def _message(value: Any) -> Message:
    if not isinstance(value, dict) or value.get("role") not in ROLES:
        raise ValueError(f'a message is an object whose "role" is one of {", ".join(ROLES)}')
    if calls := _items(value, "tool_calls", _call):
        value["content"] = value.get("content") or ""
        value["tool_calls"] = [
            {**written, "function": {"name": call.name, "arguments": call.arguments}}
            for written, call in zip(value["tool_calls"], calls, strict=True)
        ]
    if not isinstance(value.get("content"), str):
        raise ValueError('"content" must be a string')
    return value


def _answer(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("an answer is a number or a string that is not empty")
    return str(value)


def _items(row: Json, key: str, read: Callable[[Any], T]) -> tuple[T, ...] | None:
    if row.get(key) is None:
        return None
    if not isinstance(row[key], list):
        raise ValueError(f"{key} must be a list")
    items = []
    for index, value in enumerate(row[key]):
        try:
            items.append(read(value))
        except ValueError as error:
            raise ValueError(f"{key}[{index}]: {error}") from None
    return tuple(items)


def task_from_row(row: Any, default_id: str) -> Task:
    if not isinstance(row, dict) or not (messages := _items(row, "messages", _message)):
        raise ValueError('a row is an object with "messages", a list that is not empty. Each row has its own line.')
    if messages[-1]["role"] == "assistant":
        raise ValueError("messages end with the assistant's, so the model has nothing to reply to")
    return Task(
        id=default_id if row.get("id") is None else str(row["id"]),
        messages=messages,
        tools=_items(row, "tools", read_schema),
        calls=_items(row, "calls", _call),
        answers=_items(row, "answers", _answer) or (),
        extra={key: value for key, value in row.items() if key not in ("id", "messages", "tools", "calls", "answers")},
    )


def task_to_row(task: Task) -> Json:
    row: Json = {"id": task.id, "messages": list(task.messages)}
    if task.tools is not None:
        row["tools"] = list(task.tools)
    if task.calls is not None:
        row["calls"] = [{"name": call.name, "arguments": call.arguments} for call in task.calls]
    return {**row, "answers": list(task.answers), **task.extra}


def read_tasks(path: Path) -> list[Task]:
    """Every row of the file. One without an id gets its line number."""
    tasks: dict[str, Task] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):  # splitlines would also cut at U+2028
        if not line.strip():
            continue
        try:
            row = strict_json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}:{number}: not valid JSON: {error}. A task file has one object a line.") from None
        try:
            task = task_from_row(row, str(number))
        except ValueError as error:
            raise InputError(f"{path}:{number}: {error}") from None
        if tasks.setdefault(task.id, task) is not task:
            raise InputError(f"{path}:{number}: the id {task.id} is used twice")
    if not tasks:
        raise InputError(f"{path} holds no tasks")
    return list(tasks.values())


def shuffled(tasks: Sequence[Task], seed: str) -> Iterator[Task]:
    """Epoch after epoch, each in its own order, with every tool's tasks spread evenly through it.

    So a small batch mixes the tools as the whole file does, and one update does not undo the last.
    """
    by_tool: dict[str, list[Task]] = {}
    for task in tasks:
        by_tool.setdefault(task.calls[0].name if task.calls else "", []).append(task)
    for epoch in itertools.count():
        rng = random.Random(f"{seed}/{epoch}")
        placed = [
            ((index + rng.random()) / len(group), task)
            for group in by_tool.values()
            for index, task in enumerate(rng.sample(group, len(group)))
        ]
        yield from (task for _, task in sorted(placed, key=lambda pair: pair[0]))
