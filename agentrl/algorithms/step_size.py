"""`optim.lr auto`: a trust region on each step, as in TRPO (Schulman et al. 2015), around Adam's direction.

A step takes its updates at the rate that suited the step before. A few of its rows are then scored again, which tells
how far the policy has moved. Adam's direction does not depend on its rate, so scaling the weights' change is as good as
having taken another rate.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

FIRST_RATE = 2e-6  # small for any model. The first step is then stretched to its target.
MAX_RATE = 0.02  # large for any model
MAX_OVERSTEP = 3.0  # times the target. A step that moves further is cut back.
FIRST_STEP_TOLERANCE = 1.5  # the first step's move is fitted to within this factor of the target
MAX_RESCALINGS = 12  # of one step
MAX_RESCALING = 8.0  # the largest factor of one, up or down
MAX_GROWTH = 2.0  # of the rate, from one measurement to the next
# A policy with nothing left to learn hardly moves at any rate, until a large one breaks it. So the rate stays below
# this many times the first.
MAX_RISE = 8.0
SETTLING_STEPS = 3  # measurements in a row that the rate must get about right
EPISODE_TOKENS = 100  # a longer episode counts for so many of its tokens, or their rounding errors would add up
_EDGE = 1e-7  # fp32 can't tell a probability from 1 any nearer


def episode_kl(old_logprobs: np.ndarray, new_logprobs: np.ndarray, entropy: np.ndarray) -> float:
    """How far the policy has moved on an episode, in nats: an estimate of its KL divergence from the tokens alone.

        KL = Σ n · (p · log(p / q) + (1 − p) · log((1 − p) / (1 − q)))

    p and q are a token's probability before and after, and the bracket is the divergence of the choice between that
    token and all others. Where the policy's `entropy` H says that many tokens are as likely, the token stands for
    n = min(exp H, 1 / p) − 1 of them. n is at least 1, so learning a rare token counts for no more than it moves.
    """
    log_p, log_q = (np.minimum(values.astype(np.float64), -_EDGE) for values in (old_logprobs, new_logprobs))
    other_p, other_q = -np.expm1(log_p), -np.expm1(log_q)
    choice = np.exp(log_p) * (log_p - log_q) + other_p * np.log(other_p / other_q)
    return per_episode(choice * np.maximum(np.expm1(np.minimum(entropy, -log_p)), 1))


def per_episode(by_token: np.ndarray) -> float:
    """The sum over an episode's tokens, or over EPISODE_TOKENS of a longer one."""
    return float(by_token.sum()) * EPISODE_TOKENS / max(len(by_token), EPISODE_TOKENS)


class Fit(NamedTuple):
    """What became of a step."""

    kl: float  # how far it has moved the policy, in the end
    scale: float  # the factor on the change of the weights


@dataclass
class StepSize:
    """The learning rate, and what it has learned from the steps so far."""

    rate: float = FIRST_RATE  # before the schedule's decay
    max_rate: float = 0.0  # 0 until a first step has been fitted
    caution: float = 1.0  # a factor on the steps' length, which a collapse lowers
    steady_steps: int = 0  # measurements in a row that asked for no large change

    @property
    def is_settled(self) -> bool:
        return self.steady_steps >= SETTLING_STEPS

    def fit(
        self, target: float, measure: Callable[[], float], rescale: Callable[[float], None], has_gradient: bool = True
    ) -> Fit:
        """Holds the step that was just taken to the `target`, and sets the rate of the next.

        `measure` says how far the policy has moved, and `rescale` multiplies the change of its weights. A step
        without a gradient has only Adam's momentum, and so is no reason for a higher rate.
        """
        is_first = has_gradient and not self.max_rate
        least, most = 0.0, MAX_OVERSTEP * target
        if is_first:
            least, most = target / FIRST_STEP_TOLERANCE, target * FIRST_STEP_TOLERANCE

        kl = measure()
        scale = 1.0
        too_short, too_long = 0.0, math.inf  # the nearest scales that were tried on either side
        for _ in range(MAX_RESCALINGS):
            if least <= kl <= most or (kl < least and scale >= MAX_RATE / self.rate):
                break
            if kl < least:
                too_short = scale
            else:
                too_long = scale
            next_scale = min(scale * _correction(kl, target), MAX_RATE / self.rate)
            if not too_short < next_scale < too_long:
                next_scale = math.sqrt(too_short * too_long)
            rescale(next_scale / scale)
            scale = next_scale
            kl = measure()

        if is_first:
            self.rate *= scale
            self.max_rate = min(MAX_RISE * self.rate, MAX_RATE)
        elif self.max_rate and (has_gradient or scale < 1):
            self._adapt(scale, _correction(kl, target))
        return Fit(kl, scale)

    def _adapt(self, scale: float, correction: float) -> None:
        # A few rows give a noisy measure, so the rate goes only half of the way, on a log scale.
        change = min(math.sqrt(scale * correction), MAX_GROWTH, self.max_rate / self.rate)
        self.rate *= change
        is_steady = scale == 1 and change < MAX_GROWTH
        self.steady_steps = self.steady_steps + 1 if is_steady else 0

    def state(self) -> dict[str, Tensor]:
        return {f"step_size/{name}": torch.tensor(value, dtype=torch.float64) for name, value in asdict(self).items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `state` gave. A checkpoint of a run at a fixed rate has none of it."""
        for name in asdict(self):
            if f"step_size/{name}" in state:
                setattr(self, name, type(getattr(self, name))(state[f"step_size/{name}"].item()))


def _correction(kl: float, target: float) -> float:
    """The factor on a step that would meet the target. A small step's KL grows with the square of its length."""
    if not math.isfinite(kl):
        return 1 / MAX_RESCALING
    factor = math.sqrt(target / kl) if kl > 0 else math.inf
    return min(max(factor, 1 / MAX_RESCALING), MAX_RESCALING)
