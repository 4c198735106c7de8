"""The operations that all training is made of: forward, forward_backward and optim_step."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.algorithms.batch import Floats, Sample
from agentrl.algorithms.critic import Critic
from agentrl.algorithms.losses import Loss, LossInputs
from agentrl.algorithms.optimizer import Optimizer
from agentrl.config.settings import OptimSettings
from agentrl.model.device import local_part, upload
from agentrl.model.distributed.data_parallel import DataParallel
from agentrl.model.policy import Policy, Read, Row, Scores

# Running sums of metrics. They stay tensors until a pass ends, so that the host does not wait for the device.
MetricSums = defaultdict[str, Any]


@dataclass(frozen=True)
class Objective:
    """A loss, and how the policy must score the samples for it."""

    loss: Loss
    temperature: float = 1.0  # at which the log-probs are taken
    read: Read = "logprobs"  # "entropy" if the loss needs the entropy's gradient too
    bundle_size: int = 1  # so many consecutive samples always reach the loss together: 2 for DPO's pairs
    moe_aux_weight: float = 0.0  # of an MoE model's load-balancing loss
    trainer_ratio: bool = False  # whether the importance ratio is against the trainer's own log-probs


class PassResult(NamedTuple):
    """What `Learner.forward_backward` measured on its samples."""

    metrics: dict[str, float]  # weighted sums over the tokens, but for `entropy` and `tokens_computed`: plain sums
    logprobs: list[Tensor]  # for each sample, [scored tokens]
    entropy: list[Tensor]  # likewise


class Learner:
    """A policy with its optimizer and, for PPO, its critic. The trainer and the token-level API are both built on it.

    With several processes, each has a learner of its own. All that passes between them goes through `parallel`.
    """

    def __init__(
        self, policy: Policy, optim: OptimSettings, critic: Critic | None = None, parallel: DataParallel | None = None
    ) -> None:
        self.policy = policy
        self.critic = critic
        self.parallel = parallel or DataParallel()

        critic_groups = [critic.layers, critic.head] if critic else []
        self.optimizer = Optimizer(policy, optim, *critic_groups, parallel=self.parallel)

    @torch.no_grad()
    def forward(self, rows: Sequence[Row], temperature: float = 1.0, bundle_size: int = 1) -> list[Tensor]:
        """For each row, the log-probs of its scored tokens, without a gradient."""
        return self.policy.score_by_row(rows, lambda scores: scores.logprobs, temperature, bundle=bundle_size)

    def forward_backward(self, samples: Sequence[Sample], objective: Objective, frozen: bool = False) -> PassResult:
        """Accumulates the gradient of the weighted sum of the tokens' losses, one micro-batch at a time.

        A `frozen` policy is only measured, while its critic still learns.
        """
        sums: MetricSums = defaultdict(float, loss=0.0, kl=0.0, entropy=0.0)
        logprobs_by_index: dict[int, Tensor] = {}
        entropy_by_index: dict[int, Tensor] = {}
        rows = [sample.row for sample in samples]
        tokens_before = self.policy.tokens_computed

        with torch.set_grad_enabled(not frozen):
            scored = self.policy.score_micro_batches(rows, objective.temperature, objective.read, objective.bundle_size)
            for indices, scores in scored:
                micro_batch = [samples[index] for index in indices]
                loss = self._policy_loss(objective, micro_batch, scores, sums)

                with torch.enable_grad():  # a value head learns even on a frozen policy
                    if self.critic and not self.critic.separate:
                        loss = loss + self._value_loss(self.critic, micro_batch, scores.states, sums)
                    if loss.requires_grad:
                        self.optimizer.backward(loss)

                counts = _token_counts(micro_batch)
                logprobs_by_index.update(zip(indices, scores.logprobs.detach().split(counts), strict=True))
                entropy_by_index.update(zip(indices, scores.entropy.detach().split(counts), strict=True))
                sums["entropy"] += scores.entropy.detach().sum()
                del scores, loss  # their graph's small nodes would keep the next pass from reusing this one's memory

        if self.critic and self.critic.separate:
            self._separate_critic_backward(self.critic, samples, sums)

        sums["tokens_computed"] = self.policy.tokens_computed - tokens_before
        return PassResult(
            metrics={name: float(value) for name, value in sums.items()},
            logprobs=[logprobs_by_index[index] for index in range(len(samples))],
            entropy=[entropy_by_index[index] for index in range(len(samples))],
        )

    def optim_step(self, *learning_rates: float) -> float | None:
        """Applies the accumulated gradients. Returns their norm, or None if it was not finite and nothing changed.

        The first rate is the policy's. With a critic, those of its layers and of its head follow.
        """
        self.parallel.sum_gradients(list(self.optimizer.parameters.values()))
        self.policy.mark_updated()
        return self.optimizer.step(*learning_rates)

    def snapshot(self, values: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """A copy of the trained weights, or of stored `values` for them. A whole model's is kept on the CPU."""
        snapshot = {}
        for name, parameter in self.policy.parameters.items():
            value = self.parallel.shard_like(values[name], parameter) if values else parameter
            snapshot[name] = value.detach().clone()
            if not self.policy.lora.rank:
                self.parallel.move(snapshot[name], "cpu")
        return snapshot

    def scale_change(self, snapshot: Mapping[str, Tensor], factor: float) -> None:
        """Multiplies the change of the policy's weights since the snapshot."""
        self.policy.scale_change(snapshot, factor)
        self.policy.mark_updated()

    # The losses of one micro-batch. Each is a scalar, and adds its metrics to `sums`.

    def _policy_loss(self, objective: Objective, samples: Sequence[Sample], scores: Scores, sums: MetricSums) -> Tensor:
        token_losses, metrics = objective.loss(self._loss_inputs(samples, scores, objective.trainer_ratio))
        loss = self._weighted_sum(samples, token_losses, metrics, sums)

        if objective.moe_aux_weight and scores.balance is not None:
            row_weights = self._concatenate([sample.row_weight] for sample in samples)  # [rows]
            balance_loss = (scores.balance * row_weights).sum()
            loss = loss + objective.moe_aux_weight * balance_loss
            sums["moe_aux"] += balance_loss.detach()

        sums["loss"] += loss.detach()
        return loss

    def _value_loss(self, critic: Critic, samples: Sequence[Sample], states: Tensor, sums: MetricSums) -> Tensor:
        estimates = [sample.value_estimate for sample in samples if sample.value_estimate]
        old_values = self._concatenate(estimate.values for estimate in estimates)
        returns = self._concatenate(estimate.returns for estimate in estimates)

        token_losses, metrics = critic.loss(states, old_values, returns)
        return self._weighted_sum(samples, token_losses, metrics, sums)

    def _separate_critic_backward(self, critic: Critic, samples: Sequence[Sample], sums: MetricSums) -> None:
        """A critic with a model of its own needs a pass of its own."""
        rows = [sample.row for sample in samples]
        for indices, scores in critic.backbone.score_micro_batches(rows, read="states"):
            micro_batch = [samples[index] for index in indices]
            self.optimizer.backward(self._value_loss(critic, micro_batch, scores.states, sums))

    def _loss_inputs(self, samples: Sequence[Sample], scores: Scores, trainer_ratio: bool) -> LossInputs:
        reference_logprobs = [sample.reference_logprobs for sample in samples if sample.reference_logprobs is not None]
        episode_numbers = np.repeat(np.arange(len(samples)), _token_counts(samples))
        return LossInputs(
            logprobs=scores.logprobs,
            sampler_logprobs=self._concatenate(sample.sampler_logprobs for sample in samples),
            advantages=self._concatenate(sample.advantages for sample in samples),
            reference_logprobs=self._concatenate(reference_logprobs) if reference_logprobs else None,
            entropy=scores.entropy,
            episodes=upload(episode_numbers, self.policy.device),
            trainer_logprobs=self._trainer_logprobs(samples, scores) if trainer_ratio else None,
        )

    def _trainer_logprobs(self, samples: Sequence[Sample], scores: Scores) -> Tensor:
        stored = [sample.trainer_logprobs for sample in samples if sample.trainer_logprobs is not None]
        if stored:
            return self._concatenate(stored)
        return scores.logprobs.detach()  # in a step's first update, the weights have not changed yet

    def _weighted_sum(
        self, samples: Sequence[Sample], token_losses: Tensor, metrics: Mapping[str, Tensor], sums: MetricSums
    ) -> Tensor:
        weights = self._concatenate(sample.weights for sample in samples)  # [tokens]
        for name, values in metrics.items():
            sums[name] += (weights * values.detach()).sum()
        return (weights * token_losses).sum()

    def _concatenate(self, values_by_sample: Iterable[Floats]) -> Tensor:
        """One flat fp32 tensor on the policy's device."""
        return upload(np.concatenate(list(values_by_sample)), self.policy.device, np.float32)

    # Checkpoints

    def state(self) -> dict[str, Tensor]:
        """All that training needs in order to go on, beside the policy's saved weights."""
        extra_weights = {name: value.detach() for name, value in self._extra_weights().items()}
        return self.optimizer.state() | extra_weights | self.policy.gather_full().unsaved_adapters()

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `state` gave. Weights that are not in it stay as they are."""
        self.optimizer.restore(state)
        for name, weight in self._extra_weights().items():
            stored = self.parallel.shard_like(state.get(name, weight), weight)
            local_part(weight).copy_(local_part(stored))

    def _extra_weights(self) -> dict[str, Tensor]:
        """The weights that are not the policy's, by their names in a checkpoint."""
        if self.critic:
            return self.critic.layers | self.critic.head
        return {}


def _token_counts(samples: Sequence[Sample]) -> list[int]:
    return [len(sample.weights) for sample in samples]
