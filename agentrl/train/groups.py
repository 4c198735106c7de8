"""The rollouts of each task: `group` of them, or more while none has solved it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentrl.algorithms.imitation import without_flukes
from agentrl.config.config import Config
from agentrl.episode import Episode, Task
from agentrl.errors import Failure
from agentrl.train.curriculum import is_unsolved
from agentrl.train.rollout_workers import RolloutWorkers

GROWTH = 4  # of a group in each round. Every round waits for its slowest episode, so there are few.


@dataclass(frozen=True)
class PlayedGroup:
    """One task's rollouts, in the order of their seeds."""

    outcomes: list[Episode | Failure]

    def episodes(self, first: int | None = None) -> list[Episode]:
        """Those that no failure dropped, among all or among the `first` so many."""
        return [outcome for outcome in self.outcomes[:first] if isinstance(outcome, Episode)]


def lacks_success(config: Config, group: Sequence[Episode]) -> bool:
    """Whether every rollout has failed, but for flukes."""
    return is_unsolved(without_flukes(group, config.loss.max_surprise), config.curriculum)


async def sample_groups(
    config: Config, workers: RolloutWorkers, tasks: Mapping[int, Task], seed: str
) -> list[PlayedGroup]:
    """A group for each task, by slot. One without a success grows, as in Reinforce-Ada (Xiong et al. 2025)."""
    size = config.group
    max_size = config.curriculum.max_group or size
    played = await workers.play(tasks, range(size), seed, keep_cache=size < max_size)
    groups = {slot: PlayedGroup(played[slot]) for slot in tasks}

    while size < max_size:
        unsolved = {slot: tasks[slot] for slot in tasks if lacks_success(config, groups[slot].episodes())}
        if not unsolved:
            break
        members = range(size, min(GROWTH * size, max_size))
        size = members.stop
        played = await workers.play(unsolved, members, seed, keep_cache=True)
        groups |= {slot: PlayedGroup(groups[slot].outcomes + played[slot]) for slot in unsolved}
    workers.engine.idle()
    return list(groups.values())
