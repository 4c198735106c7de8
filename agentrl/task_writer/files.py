"""The two files of tasks. Each row is on disk as soon as it has passed its checks."""

import dataclasses
import itertools
import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from agentrl.data.native import task_to_row
from agentrl.data.tasks import prompt_key, read_tasks
from agentrl.episode import Call, Task
from agentrl.errors import InputError
from agentrl.system.files import strict_json
from agentrl.system.files.atomic import write_lines

MARK_KEY = "model_written"


class TaskFiles:
    """Raises InputError if a file exists, unless it is to `resume` them. A file is made with its first row."""

    def __init__(self, out: Path, held_out_share: float, resume: bool) -> None:
        if out.is_dir():
            raise InputError(f"out: {out} is a folder. Name a file, such as {out / 'tasks.jsonl'}.")
        self.train = out
        self.held_out = out.with_name(f"{out.stem}.heldout{out.suffix}")
        self.tasks = {path: _read_existing(path, resume) for path in (self.train, self.held_out)}
        folder = next(parent for parent in out.absolute().parents if parent.exists())
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise InputError(f"out: cannot write in {folder}")

        self._share = held_out_share
        self._sides: dict[Hashable, Path] = {}  # by `_goal`
        self._seen: set[Hashable] = set()
        self._ids = {task.id for task in self.all()}
        self._numbers = itertools.count(1)
        for path, tasks in self.tasks.items():
            for task in tasks:
                self._note(task, path)
            if tasks:  # an editor may have saved it in another encoding, or without the last line's end
                write_lines(path, map(task_to_row, tasks))

    def __len__(self) -> int:
        return sum(map(len, self.tasks.values()))

    def all(self) -> list[Task]:
        return [*self.tasks[self.train], *self.tasks[self.held_out]]

    def has_solution(self, calls: Sequence[Call], answers: Sequence[str]) -> bool:
        return _solution(calls, answers) in self._seen

    def repeats(self, task: Task) -> bool:
        return prompt_key(task) in self._seen or self.has_solution(task.calls or (), task.answers)

    def add(self, task: Task) -> None:
        """Gives it an id. Tasks that end in the same call and answer share a side, or one would teach the other."""
        is_behind = len(self.tasks[self.held_out]) + 1 <= self._share * (len(self) + 1)
        path = self._sides.get(_goal(task), self.held_out if is_behind else self.train)
        name = next(name for number in self._numbers if (name := f"task-{number}") not in self._ids)
        task = dataclasses.replace(task, id=name)

        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            file.write(f"{strict_json.dumps(task_to_row(task))}\n".encode(errors="replace"))
        self.tasks[path].append(task)
        self._note(task, path)

    def remove(self, stale: Sequence[Task]) -> None:
        ids = {task.id for task in stale}
        for path, tasks in self.tasks.items():
            if any(task.id in ids for task in tasks):
                tasks[:] = [task for task in tasks if task.id not in ids]
                write_lines(path, map(task_to_row, tasks))

    def _note(self, task: Task, path: Path) -> None:
        self._seen |= {prompt_key(task), _solution(task.calls or (), task.answers)}
        self._sides.setdefault(_goal(task), path)


def _read_existing(path: Path, resume: bool) -> list[Task]:
    if path.exists() and not resume:
        raise InputError(f"out: {path} exists. Pass --resume to add to it, or name another file.")
    if not path.exists() or not path.stat().st_size:
        return []
    tasks = read_tasks(path)
    if not any(task.extra.get(MARK_KEY) for task in tasks):
        raise InputError(f"out: agentrl tasks did not write {path}, so it can't add to it")
    return tasks


def _solution(calls: Sequence[Call], answers: Sequence[str]) -> Hashable:
    return strict_json.frozen([[[call.name, call.arguments] for call in calls], list(answers)])


def _goal(task: Task) -> Hashable:
    return _solution((task.calls or ())[-1:], task.answers)
