"""Draws the tasks of each step from an endless, seeded order."""

import functools
import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentrl.data.native import task_to_row
from agentrl.episode import Json, Task
from agentrl.errors import RunError

_DIGEST_CHARS = 16

ContentKey = tuple[str, str]  # a task's environment, and a digest of its row


def content_key(task: Task) -> ContentKey:
    """What a task is, wherever it stands in whichever file. An id that is a number may be only the row's."""
    row = task_to_row(task)
    if task.id.isdigit():
        del row["id"]
    return task.env, hashlib.sha256(json.dumps(row, sort_keys=True).encode()).hexdigest()[:_DIGEST_CHARS]


@dataclass(frozen=True)
class SamplerState:
    """A place in the order of tasks. A checkpoint keeps it."""

    drawn: int = 0  # tasks taken from the order, retired ones included
    retired: frozenset[ContentKey] = frozenset()  # the tasks that are not drawn again
    carried: tuple[ContentKey, ...] = ()  # those that are drawn, but whose rollouts are still going on

    def to_json(self) -> Json:
        return {"drawn": self.drawn, "retired": sorted(self.retired), "carried": self.carried}

    @classmethod
    def from_json(cls, fields: Json) -> "SamplerState":
        retired, carried = ([(env, key) for env, key in fields[name]] for name in ("retired", "carried"))
        return cls(fields["drawn"], frozenset(retired), tuple(carried))

    def retiring(self, tasks: Sequence[Task]) -> "SamplerState":
        return replace(self, retired=self.retired | set(map(content_key, tasks)))

    def carrying(self, tasks: Sequence[Task]) -> "SamplerState":
        return replace(self, carried=tuple(map(content_key, tasks)))


class TaskSampler:
    """Hands out tasks from `order`, which goes through the `tasks` again and again."""

    def __init__(self, order: Iterator[Task], tasks: Sequence[Task]) -> None:
        self._order = order
        self._tasks = tasks
        self._drawn = 0

    def draw(self, size: int, state: SamplerState) -> tuple[list[Task], SamplerState]:
        """The next `size` tasks after `state` that are not retired, and the state after them. It only moves forward.

        A resumed run has lost the rollouts of its carried tasks, so its first draw has those too.
        """
        if state.retired and self._all_keys <= state.retired:
            raise RunError("every task is solved and retired. Add tasks, or set --curriculum.retire null.")
        carried = self._skip_to(state)

        tasks: list[Task] = []
        while len(tasks) < size:
            task = self._next()
            if not state.retired or content_key(task) not in state.retired:
                tasks.append(task)
        return carried + tasks, SamplerState(self._drawn, state.retired)

    @functools.cached_property
    def _all_keys(self) -> frozenset[ContentKey]:
        return frozenset(map(content_key, self._tasks))

    def _skip_to(self, state: SamplerState) -> list[Task]:
        """Passes over what a resumed run has seen, and returns the carried tasks among it."""
        skipped = {}
        while self._drawn < state.drawn:
            task = self._next()
            if state.carried:
                skipped[content_key(task)] = task
        return [skipped[key] for key in state.carried if key in skipped]

    def _next(self) -> Task:
        self._drawn += 1
        return next(self._order)
