"""A set of tasks: reading it from a file, holding some out, and putting it in a seeded order."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.config.settings import ColumnSettings
from agentrl.data import bfcl, gold
from agentrl.data.conversion import ReadOptions, convert_row
from agentrl.data.logs.reading import Log, peek_for_log
from agentrl.data.native import SPLIT_KEY, read_list, task_from_row
from agentrl.data.rows import read_rows
from agentrl.data.source_row import SourceRow
from agentrl.data.summary import DataSummary
from agentrl.data.values import find_value
from agentrl.episode import Call, Json, Task
from agentrl.errors import InputError, suggest
from agentrl.system.files.given import is_given, setting_of_file

# Reading


class MissingColumn(InputError):
    """No row of a file has a column that the settings name."""


def read_tasks(
    source: str | Path,
    answers: str | Path | None = None,
    env: str = "",
    options: ReadOptions | None = None,
    describe: bool = False,
) -> list[Task]:
    """All the tasks of `stream_tasks`."""
    return list(stream_tasks(source, answers, env, options, describe))


def stream_tasks(
    source: str | Path,
    answers: str | Path | None = None,
    env: str = "",
    options: ReadOptions | None = None,
    describe: bool = False,
) -> Iterator[Task]:
    """The tasks of a file or a hub data set, in any known format. Raises InputError, which names the line.

    A row without an id gets its number. `answers` is BFCL's file of right calls, by default where BFCL keeps it. With
    `describe`, a few lines at the end say what was understood.
    """
    options = options or ReadOptions()
    name = setting_of_file(str(source)) if is_given(source) else source
    rows = _requiring_columns(read_rows(source, options.columns), name, options.columns)
    yield from tasks_from_rows(rows, name, _find_possible_answers(source, answers), env, options, describe)


def tasks_from_rows(
    rows: Iterable[SourceRow],
    source: str | Path,
    possible_answers: Mapping[str, Any] | None = None,
    env: str = "",
    options: ReadOptions | None = None,
    describe: bool = False,
) -> Iterator[Task]:
    """Checks rows in any known format, and makes their tasks. `source` names them all in messages."""
    options = options or ReadOptions()
    is_log, rows = (False, rows) if options.columns.prompt else peek_for_log(iter(rows), options.logs)
    log = Log(rows, str(source), options.logs) if is_log else None
    if log:
        rows = log.rows()
    summary = DataSummary(str(source), list(log.layouts) if log else [])
    ids: set[str] = set()

    for number, (where, row) in enumerate(rows, 1):
        try:
            converted = convert_row(row, options)
            task = _make_task(converted.native, str(number), possible_answers, env)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None

        if converted.rating and not converted.rating.is_good:
            summary.leave_out(where, converted.rating.column)
            continue
        if task.id in ids:
            raise InputError(f"{where}: the id {task.id} is used twice")
        ids.add(task.id)
        summary.add(where, converted, task)
        yield task

    summary.check()
    if describe:
        summary.describe()
    if log and describe:
        log.describe()
    if log:
        log.warn()
    summary.warn()


def _requiring_columns(rows: Iterable[SourceRow], source: str | Path, columns: ColumnSettings) -> Iterator[SourceRow]:
    """Raises InputError after the last row if there was none, or if none had a column that the settings name."""
    missing = {setting: name for setting, name in dataclasses.asdict(columns).items() if name}
    first_row = None
    for row in rows:
        first_row = first_row or row
        if missing:
            missing = {setting: name for setting, name in missing.items() if find_value(row.value, name) is None}
        yield row

    if first_row is None:
        raise InputError(f"{source} holds no tasks")
    for setting, name in missing.items():
        raise MissingColumn(f"columns.{setting}: no row of {source} has {name}.{suggest(name, first_row.value)}")


def _find_possible_answers(source: str | Path, answers: str | Path | None) -> dict[str, Any] | None:
    if answers:
        return _read_possible_answers(answers)
    default_path = Path(source).parent / "possible_answer" / Path(source).name
    if default_path.is_file():
        return _read_possible_answers(default_path)
    return None


def _read_possible_answers(path: str | Path) -> dict[str, Any]:
    """BFCL's `ground_truth`, by the row's id."""
    answers: dict[str, Any] = {}
    for where, row in read_rows(path):
        try:
            if not isinstance(row, dict) or "id" not in row or read_list(row, "ground_truth", bfcl.read_gold) is None:
                raise ValueError('a row of BFCL\'s answers has an "id" and a "ground_truth"')
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None

        row_id = str(row["id"])
        if row_id in answers:
            raise InputError(f"{where}: the id {row_id} is used twice")
        answers[row_id] = row["ground_truth"]
    return answers


def _make_task(native: Json, default_id: str, possible_answers: Mapping[str, Any] | None, env: str) -> Task:
    if possible_answers is not None and native.get("calls") is None:
        row_id = str(native.get("id"))
        if row_id not in possible_answers:
            raise ValueError(f"the answers have no row with the id {row_id}")
        native["possible_answer"] = possible_answers[row_id]

    task = task_from_row(native, default_id, env)
    gold_calls = read_list(native, "possible_answer", bfcl.read_gold)
    if gold_calls is None or task.calls is not None:
        return task

    # BFCL allows several values for a parameter, and `calls` gets one choice of them that passes.
    calls = []
    for name, allowed in gold_calls:
        arguments = bfcl.example_arguments(allowed, gold.parameters_of(task, name))
        calls.append(Call(name, arguments))
    return dataclasses.replace(task, calls=tuple(calls))


# Holding out


class TaskSplit(NamedTuple):
    """The tasks to train on, and those to evaluate on."""

    train: list[Task]
    held_out: list[Task]


SplitRule = Callable[[Sequence[Task], float], TaskSplit]


def split(tasks: Sequence[Task], share: float) -> TaskSplit:
    """Holds out about this share. A task's side follows from its prompt alone, so no other row or seed can move it."""

    def is_held_out(task: Task) -> bool:
        digest = hashlib.sha256(ascii(prompt_key(task)).encode()).digest()
        return int.from_bytes(digest[:8]) < share * 2**64

    return split_by(tasks, is_held_out)


def split_by(tasks: Sequence[Task], is_held_out: Callable[[Task], bool]) -> TaskSplit:
    sides = TaskSplit([], [])
    for task in tasks:
        (sides.held_out if is_held_out(task) else sides.train).append(task)
    return sides


def overlap(tasks: Sequence[Task], held_out: Sequence[Task]) -> list[Task]:
    """The held-out tasks whose prompt is also in `tasks`."""
    held_out_keys = {prompt_key(task) for task in held_out}
    shared_keys = held_out_keys.intersection(prompt_key(task) for task in tasks)
    return [task for task in held_out if prompt_key(task) in shared_keys]


def prompt_key(task: Task) -> tuple[str, ...]:
    """A key that is the same for tasks that differ only in their ids, system prompts, case and spacing."""
    if task.extra.get(SPLIT_KEY) not in (None, ""):
        return (SPLIT_KEY, str(task.extra[SPLIT_KEY]))
    key = [repr(task.extra.get("state"))]
    for message in task.messages:
        if message["role"] != "system":
            words = message["content"].casefold().split()
            key.append(" ".join(words))
    return tuple(key)


# Ordering


def shuffled(tasks: Sequence[Task], seed: str) -> Iterator[Task]:
    """The tasks epoch after epoch, each epoch in its own order, stratified by the tool of the first right call.

    So a small batch mixes the tools as the whole file does, and one update does not undo the last.
    """
    by_tool: dict[str, list[Task]] = {}
    for task in tasks:
        tool = task.calls[0].name if task.calls else ""
        by_tool.setdefault(tool, []).append(task)

    for epoch in itertools.count():
        rng = random.Random(f"{seed}/{epoch}")
        # Each tool's tasks get evenly spaced positions in [0, 1), with some jitter.
        positioned = []
        for group in by_tool.values():
            for index, task in enumerate(rng.sample(group, len(group))):
                position = (index + rng.random()) / len(group)
                positioned.append((position, task))

        positioned.sort(key=lambda entry: entry[0])
        for _, task in positioned:
            yield task


def mixed(streams: Sequence[Iterator[Task]], weights: Sequence[float]) -> Iterator[Task]:
    """Interleaves endless streams by weight.

    Each task comes from the stream that is furthest behind its share, so every batch has about the right mix.
    """
    taken = [0] * len(streams)
    while True:
        furthest_behind = min(range(len(streams)), key=lambda index: (taken[index] + 0.5) / weights[index])
        taken[furthest_behind] += 1
        yield next(streams[furthest_behind])
