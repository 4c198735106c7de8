"""Evaluation on held-out tasks during a run."""

import logging
from dataclasses import dataclass, field

from agentrl.algorithms.trainer import Trainer
from agentrl.config.config import Config
from agentrl.episode import Groups, Json, Task
from agentrl.rollout.failures import name_tasks
from agentrl.training.demonstrations import load_demonstrations
from agentrl.training.evaluation.report import held_out_metrics
from agentrl.training.rollout_workers import RolloutWorkers
from agentrl.training.state import falls_due

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    groups: Groups  # one greedy episode for each task, or none where it was dropped
    metrics: Json


@dataclass(frozen=True)
class Evaluator:
    """Measures the trainer's policy: it plays `tasks` greedily, and takes its loss on `recorded_tasks`."""

    config: Config
    trainer: Trainer
    workers: RolloutWorkers
    tasks: list[Task]
    recorded_tasks: list[Task]
    _ever_played: set[int] = field(default_factory=set)  # the places in `tasks` of those that gave an episode

    def is_due(self, step: int) -> bool:
        if not self.tasks and not self.recorded_tasks:
            return False
        return falls_due(step, self.config.eval.every, self.config.steps)

    async def evaluate(self, step: int) -> Evaluation:
        groups = await self._play(step)
        self._warn_of_tasks_never_played(groups)
        metrics = held_out_metrics(groups)
        if self.recorded_tasks:
            batch = await load_demonstrations(self.workers, self.recorded_tasks, self.trainer.paired)
            metrics["rows"] = len(self.tasks or self.recorded_tasks)
            metrics |= self.trainer.measure(batch.groups, batch.advantages)
        return Evaluation(groups, metrics)

    def _warn_of_tasks_never_played(self, groups: Groups) -> None:
        """If those are the hard ones, accuracy looks too good."""
        self._ever_played.update(index for index, group in enumerate(groups) if group)
        never_played = [task.id for index, task in enumerate(self.tasks) if index not in self._ever_played]
        if never_played:
            log.warning("Always dropped so far, and left out of the held-out accuracy: %s.", name_tasks(never_played))

    async def _play(self, step: int) -> Groups:
        if not self.tasks:
            return []
        policy = self.trainer.policy.gather_full()

        async def sample() -> Groups:
            await self.workers.engine.update_weights(policy, version=step)
            return await self.workers.sample(self.tasks, group_size=1, seed="eval", greedy=True)

        return await self.workers.run(sample)
