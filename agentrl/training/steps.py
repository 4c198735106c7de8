"""What the steps of all algorithms have in common: seeding, updating, recording, evaluating and saving."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeVar

from agentrl.algorithms.advantages import Advantages, EpisodeAdvantages
from agentrl.algorithms.distillation import Teacher
from agentrl.algorithms.respelling import Respelled, respell_groups
from agentrl.algorithms.trainer import Trainer, Update
from agentrl.config.config import Config
from agentrl.data.sampler import SamplerState
from agentrl.episode import Groups, Json
from agentrl.model.distributed.ranks import Ranks
from agentrl.runs import best
from agentrl.runs.checkpoints import Position
from agentrl.runs.monitor.recorder import Recorder
from agentrl.training.checkpointing import Checkpointer
from agentrl.training.evaluator import Evaluator
from agentrl.training.loading import EarlierBest
from agentrl.training.rollout_workers import RolloutWorkers
from agentrl.training.state import TrainState, seed_step

T = TypeVar("T")


@dataclass(frozen=True)
class Training:
    """One phase of a run. Every rank has one, and makes the same calls."""

    phase: Literal["warm_start", "train"]
    config: Config
    state: TrainState
    trainer: Trainer
    workers: RolloutWorkers
    checkpointer: Checkpointer
    ranks: Ranks
    recorder: Recorder | None  # only the lead rank has it
    evaluator: Evaluator | None = None
    teacher: Teacher | None = None

    def steps(self) -> Iterator[int]:
        """Begins each step that is left, for as long as evaluations show a gain."""
        for step in range(self.state.position.step + 1, self.config.steps + 1):
            if self._is_out_of_patience():
                return
            self._begin(self.phase, step)
            yield step

    def warm_steps(self, count: int) -> Iterator[int]:
        """Begins each step that is left of the warm start."""
        for step in range(self.state.position.warm_step + 1, count + 1):
            self._begin(self.phase, step)
            yield step

    def respell(self, groups: Groups, advantages: Advantages | None) -> Respelled:
        """The groups as they are taught. A critic and a teacher judge token by token, and so need what was sampled."""
        if not self.config.loss.respell or advantages is None or self.teacher:
            return Respelled(groups, {})
        runner = self.workers.runner
        return respell_groups(groups, advantages, runner.chat, runner.settings.max_tokens)

    async def update(self, step: int, groups: Groups, advantages: EpisodeAdvantages | None) -> Update:
        """Changes the weights. From here until `complete`, there is nothing to save, and so an interrupt waits."""
        teacher_scores = None
        if self.teacher:  # first, so that the last step can still be saved if its server fails
            teacher_scores = await self.workers.share_device(partial(self.teacher.score, groups))
        self.checkpointer.begin_update()
        return await self.workers.share_device(partial(self.trainer.update, groups, advantages, step, teacher_scores))

    def complete(
        self,
        step: int,
        metrics: Json,
        sampler_state: SamplerState,
        groups: Groups = (),
        advantages: Advantages | None = None,
    ) -> None:
        """Records the step. The run then stands after it, and at `sampler_state` in the data."""
        self._log(self.phase, step, metrics, groups, advantages)
        position = Position(0, step) if self.phase == "warm_start" else Position(step, self.state.position.warm_step)
        self.checkpointer.end_update(self.trainer, position, sampler_state)

    async def evaluate_and_save(self, step: int) -> None:
        """Evaluates when that is due. Saves when that is due, or when this is the best policy so far."""
        history = self.state.history
        if self.evaluator and self.evaluator.is_due(step) and not best.was_evaluated(history, step):
            self._begin("eval", step)
            evaluation = await self.evaluator.evaluate(step)
            self._log("eval", step, evaluation.metrics, evaluation.groups)

        is_best = best.best_step(history) == step
        self.save_if_due(is_notable=is_best or self._is_out_of_patience())
        if is_best:
            policy = self.trainer.policy.gather_full()
            self._on_lead(lambda recorder: recorder.save_best(step, policy))

    async def evaluate_again(self, earlier: EarlierBest, tasks_digest: str) -> None:
        """Measures the best model on the new held-out tasks, so that only one that beats it there takes its place."""
        assert self.evaluator
        self._begin("eval", earlier.step)
        current = self.trainer.snapshot()
        try:
            self.trainer.scale_change(self.trainer.snapshot(earlier.weights), 0.0)
            evaluation = await self.evaluator.evaluate(earlier.step)
        finally:
            self.trainer.scale_change(current, 0.0)
        earlier.weights.clear()  # they may be a whole model's
        self._log(best.AGAIN, earlier.step, evaluation.metrics | {"tasks": tasks_digest}, groups=())

    def save_if_due(self, is_notable: bool = False) -> None:
        if self.checkpointer.is_due(is_notable):
            self.checkpointer.save()

    def finish(self) -> None:
        """Saves the trained model, and marks the run as finished."""
        policy = self.trainer.policy.gather_full()
        self._on_lead(lambda recorder: recorder.finish(self.state.position.step, policy))

    def _begin(self, phase: str, step: int) -> None:
        seed_step(self.config.seed, phase, step)
        if self.recorder:
            self.recorder.begin(phase)

    def _log(self, phase: str, step: int, metrics: Json, groups: Groups, advantages: Advantages | None = None) -> None:
        line = self._on_lead(lambda recorder: recorder.log(phase, step, metrics, groups, advantages))
        self.state.history.append(line)

    def _is_out_of_patience(self) -> bool:
        return best.is_out_of_patience(self.state.history, self.config.eval.patience)

    def _on_lead(self, work: Callable[[Recorder], T]) -> T:
        """The lead rank does the work. Every rank waits for it, and gets its result or its error."""

        def on_lead() -> T:
            assert self.recorder
            return work(self.recorder)

        return self.ranks.call_on_lead(on_lead)
