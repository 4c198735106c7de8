"""Batches of recorded replies, for SFT, DPO and the warm start."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.data.pairs import pair_sides
from agentrl.episode import Groups, Task
from agentrl.training.rollout_workers import RolloutWorkers


@dataclass(frozen=True)
class Demonstrations:
    """A group for each task: its one demonstration, or its chosen and its rejected reply."""

    groups: Groups
    advantages: list[list[float]]  # by group and episode: 1 for a reply to learn, -1 for a rejected one


async def load_demonstrations(workers: RolloutWorkers, tasks: Sequence[Task], paired: bool) -> Demonstrations:
    """Plays the tasks' recorded replies through the chat template, so that they get the tokens of sampled ones."""
    if paired:
        groups = await workers.demonstrate([pair_sides(task) for task in tasks], history=False)
        return Demonstrations(groups, [[1.0, -1.0]] * len(groups))
    groups = await workers.demonstrate([[task] for task in tasks])
    return Demonstrations(groups, [[1.0]] * len(groups))
