"""Reads a file's tasks, and deals them out in a seeded order."""

import dataclasses
import itertools
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentrl.data import bfcl, gold
from agentrl.data.formats import to_native
from agentrl.data.native import items, task_from_row
from agentrl.data.rows import read_rows
from agentrl.episode import Call, Task
from agentrl.errors import InputError

log = logging.getLogger(__name__)

_NEAR_MISSES = {"answer", "call", "completion", "ground_truth", "gt", "tool_calls"}


def _possible_answers(path: str | Path) -> dict[str, Any]:
    answers: dict[str, Any] = {}
    for where, row in read_rows(path):
        try:
            if not isinstance(row, dict) or "id" not in row or items(row, "ground_truth", bfcl.read_gold) is None:
                raise ValueError('a row of BFCL\'s answers has an "id" and a "ground_truth"')
            if answers.setdefault(str(row["id"]), row["ground_truth"]) is not row["ground_truth"]:
                raise ValueError(f"the id {row['id']} is used twice")
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
    return answers


def _task(row: Any, number: int, answers: Mapping[str, Any] | None, env: str) -> Task:
    row = to_native(row)
    if answers is not None and row.get("calls") is None:
        if str(row.get("id")) not in answers:
            raise ValueError(f"the answers have no row with the id {row.get('id')}")
        row["possible_answer"] = answers[str(row["id"])]
    task = task_from_row(row, str(number), env)
    if (allowed := items(row, "possible_answer", bfcl.read_gold)) is None or task.calls is not None:
        return task
    calls = (Call(name, bfcl.example(values, gold.parameters_of(task, name))) for name, values in allowed)
    return dataclasses.replace(task, calls=tuple(calls))


def stream_tasks(source: str | Path, answers: str | Path | None = None, env: str = "") -> Iterator[Task]:
    """A row without an id gets its number. BFCL's `answers` are by default where BFCL keeps them."""
    beside = Path(source).parent / "possible_answer" / Path(source).name
    allowed = _possible_answers(answers or beside) if answers or beside.is_file() else None
    ids: set[str] = set()
    hopeless: list[str] = []
    for number, (where, row) in enumerate(read_rows(source), 1):
        try:
            task = _task(row, number, allowed, env)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if task.id in ids:
            raise InputError(f"{where}: the id {task.id} is used twice")
        if not ids and "function" in row and task.calls is None:
            log.warning("%s comes without its right calls. Pass BFCL's possible_answer file as --answers.", source)
        if not ids and task.calls is None and not task.answers and (near := _NEAR_MISSES & task.extra.keys()):
            log.warning(
                '%s has "%s", which built-in rewards ignore. They read "answers" and "calls".', where, min(near)
            )
        ids.add(task.id)
        if reason := gold.unsatisfiable(task):
            hopeless.append(f"\n  {where} (id {task.id}): {reason[:200]}")
        yield task
    if not ids:
        raise InputError(f"{source} holds no tasks")
    if hopeless:
        listed = "".join(hopeless[:10]) + "\n  ..." * (len(hopeless) > 10)
        log.warning("In %d of %d rows, the right calls break their own schema:%s", len(hopeless), len(ids), listed)


def read_tasks(source: str | Path, answers: str | Path | None = None, env: str = "") -> list[Task]:
    return list(stream_tasks(source, answers, env))


def _gist(task: Task) -> tuple[str, ...]:
    """The same for tasks that differ only in their ids, system prompts, case and spacing."""
    said = (" ".join(m["content"].casefold().split()) for m in task.messages if m["role"] != "system")
    return repr(task.extra.get("state")), *said


def overlap(tasks: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
    """The held-out tasks that also stand in `tasks`."""
    seen = set(map(_gist, held_out)).intersection(map(_gist, tasks))
    return [task for task in held_out if _gist(task) in seen]


def split(tasks: Sequence[Task], share: float) -> tuple[list[Task], list[Task]]:
    """Those to train on and those to hold out, whatever the run's seed. No prompt is on both sides."""
    prompts = sorted(set(map(_gist, tasks))) if share else []
    held = set(random.Random(0).sample(prompts, int(share * len(prompts))))
    return [t for t in tasks if not held or _gist(t) not in held], [t for t in tasks if held and _gist(t) in held]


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


def mixed(streams: Sequence[Iterator[Task]], weights: Sequence[float]) -> Iterator[Task]:
    """Takes from the stream that is furthest behind its share, so that every batch has about the right mix."""
    taken = [0] * len(streams)
    while True:
        index = min(range(len(streams)), key=lambda i: (taken[i] + 0.5) / weights[i])
        taken[index] += 1
        yield next(streams[index])
