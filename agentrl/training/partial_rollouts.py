"""Partial rollouts, after Kimi k1.5 (2025): a step goes on without its slowest groups, and a later step takes them.

No group is ever cut short or given up, so slow episodes keep their share of what is trained on.
"""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.config.config import Config
from agentrl.episode import Task
from agentrl.training.groups import PlayedGroup, sample_groups
from agentrl.training.rollout_workers import RolloutWorkers


@dataclass(frozen=True)
class _OpenGroup:
    task: Task
    step: int  # at which it began
    sampling: asyncio.Task[list[PlayedGroup]]


class PartialRollouts:
    """The groups that have begun, and that no step has taken yet."""

    def __init__(self, config: Config, workers: RolloutWorkers) -> None:
        self._config = config
        self._workers = workers
        self._open: list[_OpenGroup] = []

    @property
    def carried_tasks(self) -> list[Task]:
        """The tasks of the groups that are left for later steps."""
        return [group.task for group in self._open]

    async def sample(self, tasks: Sequence[Task], seed: str, step: int) -> list[PlayedGroup]:
        """Starts a group for each task. Once the step may go on, returns all that are complete, the oldest first."""
        for slot, task in enumerate(tasks):
            sampling = asyncio.create_task(sample_groups(self._config, self._workers, {slot: task}, seed))
            self._open.append(_OpenGroup(task, step, sampling))

        max_left = math.floor(self._config.rollout.partial * len(tasks))
        while self._must_wait(step, max_left):
            running = [group.sampling for group in self._open if not group.sampling.done()]
            await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
        await self._workers.engine.pause()

        complete = [group for group in self._open if group.sampling.done()]
        self._open = [group for group in self._open if not group.sampling.done()]
        return [played for group in complete for played in group.sampling.result()]

    def samplings(self) -> list[asyncio.Task[list[PlayedGroup]]]:
        """What must be cancelled if the run ends early."""
        return [group.sampling for group in self._open]

    def _must_wait(self, step: int, max_left: int) -> bool:
        ages = [step - group.step for group in self._open if not group.sampling.done()]
        if step == self._config.steps:
            return bool(ages)
        return ages.count(0) > max_left or self._config.rollout.staleness in ages
