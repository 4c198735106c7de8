"""The losses: pure functions that give a loss for each sampled token. The learner weights these and adds them up.

In the formulas, π is the policy's probability of a token, π_old that of the weights that sampled it, and π_ref that of
the reference. A is the token's advantage, r = π / π_old is its importance ratio, and sg stops the gradient.

In half precision a sampler's log-probs differ from the trainer's by rounding alone, and by as much as GSPO's whole clip
range. There π_old is the trainer's own probability before the step's updates: see `with_sampler_correction`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.config.settings import LossSettings
from agentrl.errors import RunError, brief
from agentrl.system.files.modules import load_function

MAX_LOG_RATIO = 20.0  # keeps exp finite, and with it the gradients
TIE_MARGIN = 1e-3  # a smaller margin between the sides of a DPO pair is rounding error


@dataclass(frozen=True)
class LossInputs:
    """What a loss function gets. Every tensor has the shape [tokens], with one entry for each sampled token.

    There is no mask: the tokens of prompts and observations are left out before any arithmetic.
    A loss returns a tensor of the same shape, and may add metrics of that shape too:

        def reinforce(inputs: LossInputs):
            return -inputs.advantages * inputs.logprobs, {"ratio": inputs.ratio}
    """

    logprobs: Tensor  # log π, with a gradient
    sampler_logprobs: Tensor  # as the engine reported them
    advantages: Tensor
    reference_logprobs: Tensor | None  # log π_ref. None at a beta of 0.
    entropy: Tensor  # of the policy's distribution at the token
    episodes: Tensor  # the token's episode, counted from 0 in each call. An episode is never split between calls.
    trainer_logprobs: Tensor | None = None  # before the step's first update. None if the ratio is against the sampler.

    @property
    def old_logprobs(self) -> Tensor:
        """log π_old."""
        return self.sampler_logprobs if self.trainer_logprobs is None else self.trainer_logprobs

    @property
    def ratio(self) -> Tensor:
        """The importance ratio r = π / π_old, with a gradient."""
        log_ratio = self.logprobs - self.old_logprobs
        return log_ratio.clamp(max=MAX_LOG_RATIO).exp()

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode. [tokens] -> [tokens]"""
        return _segment_sum(values, self.episodes)


class LossOutput(NamedTuple):
    """What a loss function returns. A plain pair does as well."""

    loss: Tensor  # [tokens]
    metrics: dict[str, Tensor]  # each [tokens], and averaged as the loss is


Loss = Callable[[LossInputs], tuple[Tensor, dict[str, Tensor]]]


def make_loss(settings: LossSettings) -> Loss:
    """The loss that the settings name, with their KL penalty and entropy bonus."""
    if settings.name == "dpo":
        return partial(dpo, beta=settings.beta)

    loss = partial(with_sampler_correction, loss_function=_named_loss(settings), cap=settings.correction_max)
    if settings.beta:
        # A KL penalty that is charged in the reward adds nothing to the loss, but the KL is still measured here.
        beta = settings.beta if settings.kl == "loss" else 0.0
        loss = partial(with_kl_penalty, loss_function=loss, beta=beta)
    if settings.entropy:
        loss = partial(with_entropy_bonus, loss_function=loss, weight=settings.entropy)
    return loss


def _named_loss(settings: LossSettings) -> Loss:
    low = 1 - settings.epsilon_low
    high = 1 + settings.epsilon_high

    if settings.name == "cispo":
        return partial(cispo, low=settings.ratio_min, high=settings.ratio_max)
    if settings.name in ("ppo", "grpo"):
        return partial(ppo, low=low, high=high)
    if settings.name == "gspo":
        return partial(gspo, low=low, high=high)
    if settings.name == "sft":
        return cross_entropy
    return partial(custom_loss, function=load_function(settings.name, "loss.name"))


# Policy gradients


def importance_sampling(inputs: LossInputs) -> LossOutput:
    """The policy gradient with importance sampling, and no clipping: loss = −r · A."""
    return LossOutput(-inputs.ratio * inputs.advantages, {})


def cispo(inputs: LossInputs, low: float = 0.0, high: float = 5.0) -> LossOutput:
    """CISPO (MiniMax-M1, 2025). It clips the importance weight and not the update, so every token keeps a gradient.

        weight = sg(clip(r, low, high))
        loss   = −weight · A · log π

    `low` and `high` are the bounds themselves, where the paper gives their offsets from 1.
    """
    ratio = inputs.ratio.detach()
    weight = ratio.clamp(low, high)
    loss = -weight * inputs.advantages * inputs.logprobs
    return LossOutput(loss, {"clip_share": weight != ratio})


def ppo(inputs: LossInputs, low: float = 0.8, high: float = 1.2) -> LossOutput:
    """PPO's clipped surrogate (Schulman et al. 2017).

        loss = −min(r · A, clip(r, low, high) · A)

    GRPO (DeepSeekMath, Shao et al. 2024) and DAPO (Yu et al. 2025) use the same loss, with group-relative advantages.
    """
    return _clipped_surrogate(inputs.ratio, inputs.advantages, low, high)


def gspo(inputs: LossInputs, low: float, high: float) -> LossOutput:
    """GSPO (Group Sequence Policy Optimization, Zheng et al. 2025): PPO's loss on the ratio of a whole episode.

        s    = exp(mean of log r over the episode)
        s_t  = sg(s) · π / sg(π)
        loss = −min(s_t · A, clip(s_t, low, high) · A)

    This is the paper's token form, GSPO-token, which allows each turn an advantage of its own.
    """
    log_ratio = inputs.logprobs.detach() - inputs.old_logprobs
    episode_length = inputs.episode_sum(torch.ones_like(inputs.logprobs))
    episode_log_ratio = (inputs.episode_sum(log_ratio) / episode_length).clamp(max=MAX_LOG_RATIO)

    gradient_only = inputs.logprobs - inputs.logprobs.detach()  # log(π / sg(π)): 0, with the gradient of log π
    ratio = (episode_log_ratio + gradient_only).exp()
    return _clipped_surrogate(ratio, inputs.advantages, low, high)


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, low: float, high: float) -> LossOutput:
    unclipped = ratio * advantages
    clipped = ratio.clamp(low, high) * advantages
    loss = -torch.minimum(unclipped, clipped)
    return LossOutput(loss, {"clip_share": clipped < unclipped})


# Learning from recorded replies


def cross_entropy(inputs: LossInputs) -> LossOutput:
    """The loss of supervised fine-tuning: loss = −log π."""
    return LossOutput(-inputs.logprobs, {})


def dpo(inputs: LossInputs, beta: float) -> LossOutput:
    """DPO (Direct Preference Optimization, Rafailov et al. 2023).

        margin = log(π(chosen) / π_ref(chosen)) − log(π(rejected) / π_ref(rejected))
        loss   = −log σ(β · margin)

    Episodes come in pairs: the chosen one has the advantage 1, and the rejected one −1. Each token has its pair's loss.
    """
    assert inputs.reference_logprobs is not None
    pairs = inputs.episodes // 2
    signs = inputs.advantages

    log_ratio = inputs.logprobs - inputs.reference_logprobs
    margin = _segment_sum(signs * log_ratio, pairs)
    loss = -F.logsigmoid(beta * margin)

    logprob_margin = _segment_sum(signs * inputs.logprobs, pairs)  # without the reference
    metrics = {"margin": margin, "accuracy": _chosen_wins(margin), "likelier": _chosen_wins(logprob_margin)}
    return LossOutput(loss, metrics)


def _chosen_wins(margin: Tensor) -> Tensor:
    """1 for a win, 0 for a defeat, and 0.5 for a tie."""
    decided = margin.abs() > TIE_MARGIN
    return 0.5 + 0.5 * margin.sign() * decided


# Terms that are added to another loss


def with_sampler_correction(inputs: LossInputs, loss_function: Loss, cap: float) -> LossOutput:
    """Truncated importance sampling (TIS, Yao et al. 2025), where π_old is the trainer's and not the sampler's.

        loss = min(π_old / π_sampler, cap) · loss

    The ratio then measures only the updates. The weight makes up for the sampler's rounding and its older weights.
    """
    loss, metrics = loss_function(inputs)
    if inputs.trainer_logprobs is None:
        return LossOutput(loss, metrics)

    weight = (inputs.trainer_logprobs - inputs.sampler_logprobs).exp()
    return LossOutput(weight.clamp(max=cap) * loss, metrics | {"correction_clip_share": weight > cap})


def with_kl_penalty(inputs: LossInputs, loss_function: Loss, beta: float) -> LossOutput:
    """Adds β times the k3 estimate of KL(π ‖ π_ref) (Approximating KL Divergence, Schulman 2020), as GRPO does.

        k3 = π_ref / π − 1 − log(π_ref / π)

    It is never negative, and it is 0 where the policy equals the reference.
    """
    assert inputs.reference_logprobs is not None
    loss, metrics = loss_function(inputs)

    log_ratio = (inputs.reference_logprobs - inputs.logprobs).clamp(max=MAX_LOG_RATIO)
    kl = log_ratio.expm1() - log_ratio
    return LossOutput(loss + beta * kl, metrics | {"kl": kl})


def with_entropy_bonus(inputs: LossInputs, loss_function: Loss, weight: float) -> LossOutput:
    """Subtracts `weight` times the entropy, as PPO does."""
    loss, metrics = loss_function(inputs)
    bonus = weight * inputs.entropy
    return LossOutput(loss - bonus, metrics | {"entropy_bonus": bonus})


# The user's own loss


def custom_loss(inputs: LossInputs, function: Callable[[LossInputs], Any]) -> LossOutput:
    """Calls the user's function, which returns a loss with or without metrics, and checks what it returns."""
    try:
        result = function(inputs)
        if not isinstance(result, tuple):
            result = (result, {})
        loss, metrics = result

        # A mean in place of a value for each token would broadcast, and silently train on something else.
        for name, values in {"the loss": loss, **metrics}.items():
            if not isinstance(values, Tensor) or values.shape != inputs.logprobs.shape:
                raise ValueError(f"{name} must be a tensor with one value for each token, like logprobs")
        if inputs.logprobs.requires_grad and not loss.requires_grad:
            raise ValueError("the loss has no gradient")
    except Exception as error:
        raise RunError(f"the loss function failed: {brief(error)}") from error
    return LossOutput(loss, {f"loss/{name}": values for name, values in metrics.items()})


def _segment_sum(values: Tensor, segments: Tensor) -> Tensor:
    """For each token, the sum of `values` over all tokens with its segment number. [tokens] -> [tokens]"""
    sums = torch.zeros_like(values).index_add(0, segments, values)
    return sums.index_select(0, segments)
