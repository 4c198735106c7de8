"""Where rollouts run. This is the one place in which sampling knows about ranks.

With the local engine, every rank plays its share of the tasks. With servers, the lead rank plays them all.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TypeVar

import torch

from agentrl.config.config import Config
from agentrl.engines.engine import Engine
from agentrl.engines.local.engine import LocalEngine
from agentrl.episode import Episode, Groups, Task
from agentrl.model.distributed.ranks import Ranks
from agentrl.rollout.runner import PlayedGroups, RolloutRunner
from agentrl.rollout.sources import Aid

T = TypeVar("T")


class RolloutWorkers:
    """The runner and the engine of every rank, used as one."""

    def __init__(
        self, config: Config, runner: RolloutRunner, engine: Engine, device: torch.device, ranks: Ranks
    ) -> None:
        self.engine = engine
        self.stopped_waiting = False  # whether any rank's local engine has, for slow tools
        self.runner = runner
        self._device = device
        self._ranks = ranks
        self._lead_samples_alone = config.engine != "local"
        self._servers_share_the_device = bool(config.servers and config.servers.take_turns)
        self._plays_during_updates = config.rollout.partial > 0 or (config.rollout.staleness > 0 and engine.remote)

    async def run(self, sampling: Callable[[], Awaitable[T]]) -> T:
        """Runs code that uses the engine, on the ranks that sample. Every rank gets its result."""
        if self._lead_samples_alone:
            return await self._ranks.run_on_lead(sampling)
        with self._ranks.failing_together():
            return await sampling()

    async def sample(
        self, tasks: Sequence[Task], group_size: int, seed: str, greedy: bool = False
    ) -> list[list[Episode]]:
        """A scored group of episodes for each task. Call it within `run`."""
        return self.without_failures(await self.play(dict(enumerate(tasks)), range(group_size), seed, greedy))

    async def play(
        self,
        tasks: Mapping[int, Task],
        members: range,
        seed: str,
        greedy: bool = False,
        keep_cache: bool = False,
        aids: Mapping[int, Aid] | None = None,
    ) -> PlayedGroups:
        """The outcomes for some slots of a batch, and some members of each group. Call it within `run`."""

        async def play_slots(slots: Sequence[int]) -> tuple[PlayedGroups, bool]:
            own_tasks = {slot: tasks[slot] for slot in slots}
            played = await self.runner.play_groups(self.engine, own_tasks, members, seed, greedy, keep_cache, aids)
            return played, isinstance(self.engine, LocalEngine) and self.engine.stopped_waiting

        slots = list(tasks)
        if self._lead_samples_alone:
            played, _ = await play_slots(slots)
            return played
        parts = await self._ranks.run_on_all(lambda: play_slots(slots[self._ranks.rank :: self._ranks.world_size]))
        self.stopped_waiting = any(stopped for _, stopped in parts)
        return {slot: outcomes for part, _ in parts for slot, outcomes in part.items()}

    def without_failures(self, played: PlayedGroups) -> list[list[Episode]]:
        """The groups in their slots' order. Warns of what went wrong, and raises if most episodes were dropped."""
        return self.runner.without_failures(played)

    async def demonstrate(self, task_groups: Sequence[Sequence[Task]], history: bool = True) -> Groups:
        """The recorded episode of each task, grouped as the tasks are."""
        return await self._ranks.run_on_lead(lambda: self.runner.demonstrate_groups(task_groups, history))

    async def share_device(self, update: Callable[[], T]) -> T:
        """Runs the trainer's update: in the GPU memory that the servers give up for it, or while episodes go on."""

        def run() -> T:
            # Each thread has its own current device.
            with torch.cuda.device(self._device if self._device.type == "cuda" else -1):
                result = update()
                if self._servers_share_the_device:
                    torch.cuda.empty_cache()
                return result

        if self._servers_share_the_device:
            self.engine.release_memory()
            self._ranks.barrier()
        if self._plays_during_updates:
            return await asyncio.to_thread(run)
        return run()
