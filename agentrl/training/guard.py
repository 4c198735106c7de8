"""Keeps a run from sitting dead: after a collapse of its policy, or with nothing to learn from."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from agentrl.algorithms.trainer import Trainer
from agentrl.config.config import Config
from agentrl.episode import Json
from agentrl.errors import RunError
from agentrl.runs.monitor.health import NO_SUCCESS_ADVICE
from agentrl.training.batches import RolloutBatch

# A batch's level is its score on a scale from the worst, 0, to that of the tasks before it, 1.
GOOD_LEVEL = 0.75  # from here on, its weights are kept to go back to
POOR_LEVEL = 1 / 3  # a collapse is a row of batches below this,
MIN_POOR_TASKS = 12  # with so many tasks together,
MIN_T_STATISTIC = 4.0  # whose fall is far beyond chance, since it is tested at every step
MIN_USUAL_TASKS = 8
USUAL_TASKS = 128  # the latest so many are what a batch is compared with
MAX_ROLLBACKS = 3
CAUTION = 0.5  # each roll-back multiplies the steps' length by this
MAX_IDLE_TASKS = 96  # in a row without a success or any difference in reward,
MAX_IDLE_STEPS = 3  # and in so many steps at least


def _no_scores() -> np.ndarray:
    return np.zeros((0, 2))


@dataclass
class _Record:
    """What the guard has seen. Scores are [tasks, 2]: each task's mean reward, and its mean success or else NaN."""

    usual: np.ndarray = field(default_factory=_no_scores)  # of the latest batches, up to the poor ones
    poor: np.ndarray = field(default_factory=_no_scores)  # of the poor batches since
    lowest_reward: float = math.inf
    good_step: int = 0  # after which the kept weights stood
    rollbacks: int = 0
    rollback_step: int = 0  # of the latest
    idle_steps: int = 0
    retired: int = 0


class Guard:
    """Watches the batches' scores. Every rank has the same batches, and so decides alike."""

    def __init__(self, config: Config, trainer: Trainer) -> None:
        self._config = config
        self._trainer = trainer
        self._record = _Record()
        self._good_weights: dict[str, Tensor] = {}
        self._collapse: str | None = None  # what fell, in the step that is under way
        self._reason_to_stop: str | None = None

    def see(self, batch: RolloutBatch, step: int) -> None:
        """Call it before the step's update, while the policy is still the one that sampled."""
        record = self._record
        if self._config.teacher.reward_weight == 0:
            return  # the reward is not what is learned
        self._count_idle(batch)

        if step - 1 - batch.metrics["staleness_max"] < record.rollback_step:
            return  # weights that have been given up sampled it
        if len(batch.sampler_state.retired) > record.retired:  # the easy tasks are gone, so scores are bound to fall
            record.retired = len(batch.sampler_state.retired)
            self.forget_scores()

        scores = np.array(batch.task_scores, float).reshape(-1, 2)
        level = self._level(scores)
        if level < POOR_LEVEL:
            record.poor = np.concatenate([record.poor, scores])
            self._collapse = self._describe_collapse()
            return

        record.usual = np.concatenate([record.usual, record.poor, scores])[-max(USUAL_TASKS, len(scores)) :]
        record.poor = _no_scores()
        record.lowest_reward = min(record.lowest_reward, record.usual[:, 0].min())
        if level >= GOOD_LEVEL and self._trainer.step_size:
            self._good_weights = self._trainer.snapshot()
            record.good_step = step - 1

    def recover(self, step: int) -> Json:
        """Call it after the step's update. After a collapse it goes back, and the metrics say to which step."""
        if self._collapse is None:
            return {}
        fall, self._collapse = self._collapse, None
        record = self._record
        step_size = self._trainer.step_size
        record.poor = _no_scores()

        if not step_size or not self._good_weights:
            self._stop(f"the policy has collapsed: {fall}. Start again with --optim.lr auto, or with a lower rate.")
            return {}

        self._trainer.scale_change(self._good_weights, 0.0)
        self._trainer.optimizer.forget()
        step_size.caution *= CAUTION
        record.rollbacks += 1
        record.rollback_step = step
        if record.rollbacks > MAX_ROLLBACKS:
            self._stop(
                f"the policy has collapsed {record.rollbacks} times, though with ever smaller steps: {fall}. Its "
                f"weights are back at step {record.good_step}. Either the reward pays for something else than success, "
                "or the tools or the environment have begun to fail. Read the last episodes with agentrl replay."
            )
        return {"rolled_back_to": record.good_step}

    def stop_if_dead(self) -> None:
        """Raises RunError if going on would be of no use."""
        if self._reason_to_stop:
            raise RunError(self._reason_to_stop)

    def forget_scores(self) -> None:
        """For when the tasks or the rewards have changed, so that a fall would say nothing of the policy."""
        self._record.usual = self._record.poor = _no_scores()
        self._record.lowest_reward = math.inf

    def _stop(self, reason: str) -> None:
        self._reason_to_stop = reason
        self._record = _Record()  # whoever resumes the run has been told, and gets a fresh try

    def _count_idle(self, batch: RolloutBatch) -> None:
        record = self._record
        config = self._config
        is_idle = batch.is_barren and not config.teacher.model and not config.loss.is_custom
        record.idle_steps = record.idle_steps + 1 if is_idle else 0
        is_collapsing = len(record.poor) > 0 and bool(self._good_weights)
        if record.idle_steps >= max(MAX_IDLE_STEPS, MAX_IDLE_TASKS / config.batch) and not is_collapsing:
            self._stop(f"nothing has succeeded in {record.idle_steps} steps, or been learned. {NO_SUCCESS_ADVICE}")

    def _column(self) -> int:
        """Success where there has been any, since a reward may fall little as it goes. Otherwise the reward."""
        return 1 if self._record.usual[:, 1].sum() > 0 else 0

    def _level(self, scores: np.ndarray) -> float:
        record = self._record
        if len(record.usual) < MIN_USUAL_TASKS:
            return 1.0
        column = self._column()
        worst = 0.0 if column else record.lowest_reward
        usual, now = record.usual[:, column].mean(), scores[:, column].mean()
        if math.isclose(usual, worst):
            return 0.0 if now < worst and not math.isclose(now, worst) else 1.0
        return 1.0 if math.isnan(now) else (now - worst) / (usual - worst)

    def _describe_collapse(self) -> str | None:
        column = self._column()
        usual, poor = self._record.usual[:, column], self._record.poor[:, column]
        if len(poor) < MIN_POOR_TASKS or _t_statistic(usual.tolist(), poor.tolist()) < MIN_T_STATISTIC:
            return None
        return f"its {('reward', 'success')[column]} has fallen from {usual.mean():.2f} to {poor.mean():.2f}"

    # Checkpoints

    def state(self) -> dict[str, Tensor]:
        record = {name: torch.tensor(value, dtype=torch.float64) for name, value in vars(self._record).items()}
        weights = {f"good/{name}": weight for name, weight in self._good_weights.items()}
        return {f"guard/{name}": value for name, value in record.items()} | weights

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `state` gave. Without that, it starts afresh."""
        for name in vars(self._record):
            if f"guard/{name}" in state:
                stored, kind = state[f"guard/{name}"], type(getattr(self._record, name))
                setattr(self._record, name, stored.numpy() if kind is np.ndarray else kind(stored.item()))
        weights = {name.removeprefix("good/"): value for name, value in state.items() if name.startswith("good/")}
        if weights:
            self._good_weights = self._trainer.snapshot(weights)


def _t_statistic(first: Sequence[float], second: Sequence[float]) -> float:
    """Student's, for how far the first sample's mean is above the second's."""
    first_mean, second_mean = fmean(first), fmean(second)
    squares = sum((value - first_mean) ** 2 for value in first) + sum((value - second_mean) ** 2 for value in second)
    variance = squares / (len(first) + len(second) - 2) * (1 / len(first) + 1 / len(second))
    return (first_mean - second_mean) / math.sqrt(variance) if variance else math.inf
