"""Exchanges between the ranks of a run. Every rank runs the same loop; rank 0, the lead, also writes the results."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from agentrl.errors import InputError, RunError

T = TypeVar("T")
R = TypeVar("R")


def balanced(costs: Sequence[int], count: int) -> list[list[int]]:
    """Splits the items' indices into `count` parts of about equal cost: the costliest goes to the lightest part."""
    parts: list[list[int]] = [[] for _ in range(count)]
    loads = [0] * count
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        lightest = loads.index(min(loads))
        parts[lightest].append(index)
        loads[lightest] += costs[index]
    return [sorted(part) for part in parts]


@dataclass
class Ranks:
    """This process among those of a run. By default it is the only one, and nothing is exchanged.

    The methods are collective: all ranks must call them, in the same order.
    """

    rank: int = 0
    world_size: int = 1
    shared_error: BaseException | None = None  # raised by all ranks at the same point, so they can still save together

    @property
    def is_lead(self) -> bool:
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            import torch.distributed as dist

            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any) -> Any:
        """The lead's value."""
        values = [value]
        if self.world_size > 1:
            import torch.distributed as dist

            dist.broadcast_object_list(values, 0)
        return values[0]

    def barrier(self) -> None:
        """Waits until every rank is here."""
        self.all_gather(None)

    def shard(self, costs: Sequence[int]) -> list[int]:
        """The indices of the items that fall to this rank."""
        return balanced(costs, self.world_size)[self.rank]

    def map_sharded(self, items: Sequence[T], costs: Sequence[int], work: Callable[[list[T]], Sequence[R]]) -> list[R]:
        """Each rank works on its shard of the items. Every rank gets all results, in the items' order."""
        indices = self.shard(costs)
        local_results = work([items[index] for index in indices])
        results: dict[int, R] = {}
        for part in self.all_gather(dict(zip(indices, local_results, strict=True))):
            results.update(part)
        return [results[index] for index in range(len(items))]

    def call_on_lead(self, work: Callable[[], T]) -> T:
        """The lead alone does the work. Every rank gets its result, or raises its error."""
        outcome: Any = None
        if self.is_lead:
            try:
                outcome = work()
            except (InputError, RunError) as error:
                outcome = self._sendable(error)
        return self._result_of(self.broadcast(outcome))

    async def run_on_lead(self, work: Callable[[], Awaitable[T]]) -> T:
        """`call_on_lead` for async work."""
        outcome = None
        if self.is_lead:
            outcome = await self._outcome_of(work)
        return self._result_of(self.broadcast(outcome))

    async def run_on_all(self, work: Callable[[], Awaitable[T]]) -> list[T]:
        """Every rank's result, by rank. If one rank fails, all raise its error."""
        outcomes = self.all_gather(await self._outcome_of(work))
        return [self._result_of(outcome) for outcome in outcomes]

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Marks a block that fails on all ranks or on none."""
        try:
            yield
        except RunError as error:
            self.shared_error = error
            raise

    async def _outcome_of(self, work: Callable[[], Awaitable[Any]]) -> Any:
        try:
            return await work()
        except (InputError, RunError) as error:
            return self._sendable(error)

    def _sendable(self, error: InputError | RunError) -> InputError | RunError:
        """A subclass, or the error's cause, may not survive pickling."""
        if self.world_size == 1:
            return error
        if isinstance(error, InputError):
            return InputError(str(error))
        return RunError(str(error))

    def _result_of(self, outcome: Any) -> Any:
        if isinstance(outcome, InputError | RunError):
            self.shared_error = outcome
            raise outcome
        return outcome
