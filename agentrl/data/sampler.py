"""Draws the tasks of each step from an endless, seeded order."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from agentrl.episode import Task
from agentrl.errors import RunError


@dataclass(frozen=True)
class SamplerState:
    """A place in the order of tasks. A checkpoint keeps it."""

    drawn: int = 0  # tasks taken from the order, retired ones included
    retired: frozenset[tuple[str, str]] = frozenset()  # (environment, id) of the tasks that are not drawn again
    carried: tuple[tuple[str, str], ...] = ()  # likewise, of those that are drawn but whose rollouts are still going on

    def retiring(self, tasks: Sequence[Task]) -> "SamplerState":
        return replace(self, retired=self.retired | {(task.env, task.id) for task in tasks})

    def carrying(self, tasks: Sequence[Task]) -> "SamplerState":
        return replace(self, carried=tuple((task.env, task.id) for task in tasks))


class TaskSampler:
    """Hands out tasks from `order`, which goes through `count` tasks again and again."""

    def __init__(self, order: Iterator[Task], count: int) -> None:
        self._order = order
        self._count = count
        self._drawn = 0

    def draw(self, size: int, state: SamplerState) -> tuple[list[Task], SamplerState]:
        """The next `size` tasks after `state` that are not retired, and the state after them. It only moves forward.

        A resumed run has lost the rollouts of its carried tasks, so its first draw has those too.
        """
        if len(state.retired) >= self._count:
            raise RunError("every task is solved and retired. Add tasks, or set --curriculum.retire null.")
        carried = self._skip_to(state)

        tasks: list[Task] = []
        while len(tasks) < size:
            task = self._next()
            if (task.env, task.id) not in state.retired:
                tasks.append(task)
        return carried + tasks, SamplerState(self._drawn, state.retired)

    def _skip_to(self, state: SamplerState) -> list[Task]:
        """Passes over what a resumed run has seen, and returns the carried tasks among it."""
        skipped = {}
        while self._drawn < state.drawn:
            task = self._next()
            skipped[task.env, task.id] = task
        return [skipped[key] for key in state.carried if key in skipped]

    def _next(self) -> Task:
        self._drawn += 1
        return next(self._order)
