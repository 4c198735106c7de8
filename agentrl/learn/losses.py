"""Objectives: pure functions with one value per sampled token. The trainer weighs and adds them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from agentrl.settings import LossSettings

MAX_LOG_RATIO = 20.0  # keeps exp finite, and with it the gradients


@dataclass(frozen=True)
class LossInputs:
    """One entry per sampled token. Prompts and observations are left out before any arithmetic, not masked after."""

    logprobs: Tensor
    sampler_logprobs: Tensor
    advantages: Tensor
    reference_logprobs: Tensor | None = None

    @property
    def ratio(self) -> Tensor:
        return (self.logprobs - self.sampler_logprobs).clamp(max=MAX_LOG_RATIO).exp()


Metrics = dict[str, Tensor]  # per token, like the loss
Loss = Callable[[LossInputs], tuple[Tensor, Metrics]]


def cispo(x: LossInputs, low: float = 0.0, high: float = 5.0) -> tuple[Tensor, Metrics]:
    """MiniMax-M1's loss. The weight is clipped, not the update, so every token keeps a gradient.

    The bounds are absolute values, where the paper gives offsets from 1.
    """
    ratio = x.ratio.detach()
    weight = ratio.clamp(low, high)
    return -weight * x.advantages * x.logprobs, {"clip_share": weight != ratio}


def grpo(x: LossInputs, epsilon_low: float = 0.2, epsilon_high: float = 0.2) -> tuple[Tensor, Metrics]:
    """PPO's clipped surrogate."""
    plain = x.ratio * x.advantages
    clipped = x.ratio.clamp(1 - epsilon_low, 1 + epsilon_high) * x.advantages
    return -torch.minimum(plain, clipped), {"clip_share": clipped < plain}


def cross_entropy(x: LossInputs) -> tuple[Tensor, Metrics]:
    return -x.logprobs, {}


def with_kl(x: LossInputs, loss: Loss, beta: float) -> tuple[Tensor, Metrics]:
    """Adds Schulman's k3 estimate of the KL to the reference."""
    assert x.reference_logprobs is not None
    value, metrics = loss(x)
    d = (x.reference_logprobs - x.logprobs).clamp(max=MAX_LOG_RATIO)
    kl = d.expm1() - d
    return value + beta * kl, {**metrics, "kl": kl}


def rl_loss(settings: LossSettings) -> Loss:
    loss: Loss = functools.partial(cispo, low=settings.ratio_min, high=settings.ratio_max)
    if settings.name == "grpo":
        loss = functools.partial(grpo, epsilon_low=settings.epsilon_low, epsilon_high=settings.epsilon_high)
    return functools.partial(with_kl, loss=loss, beta=settings.beta) if settings.beta else loss
