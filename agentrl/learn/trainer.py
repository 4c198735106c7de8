"""Turns a batch of episodes into updates of the policy. RL and the warm start differ only in the loss."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from agentrl.episode import Episode
from agentrl.learn.advantages import token_weights
from agentrl.learn.device import upload
from agentrl.learn.losses import Loss, LossInputs
from agentrl.learn.optimizer import Optimizer, learning_rate
from agentrl.learn.policy import Policy, Row
from agentrl.settings import LossSettings, OptimSettings

Credit = Sequence[Sequence[float | Sequence[float]]]  # by group and episode: its advantage, or one for each turn


@dataclass(frozen=True)
class Sample:
    """An episode, as the update sees it."""

    row: Row
    sampler_logprobs: Sequence[float]
    advantages: Sequence[float]  # one per sampled token
    weight: float  # of each of its tokens in the mean loss
    reference_logprobs: Tensor | None = None


def _by_token(episode: Episode, advantage: float | Sequence[float]) -> list[float]:
    by_turn = advantage if isinstance(advantage, Sequence) else [advantage] * len(episode.turns)
    return [value for turn, value in zip(episode.turns, by_turn, strict=True) for _ in turn.output_ids]


class Trainer:
    def __init__(
        self, policy: Policy, loss: Loss, settings: LossSettings, optim: OptimSettings, steps: int, temperature: float
    ) -> None:
        """The policy as it stands now becomes the reference."""
        self.policy, self.optimizer = policy, Optimizer(policy, optim)
        self.reference = policy.snapshot() if settings.beta else {}
        self._loss, self._average, self._optim = loss, settings.average, optim
        self._steps, self._temperature = steps, temperature
        own_aux = getattr(policy.config, "router_aux_loss_coef", 0.0)
        self._aux = (own_aux if settings.moe_aux is None else settings.moe_aux) if policy.experts_per_token else 0.0

    def update(self, groups: Sequence[Sequence[Episode]], advantages: Credit, step: int) -> dict[str, Any]:
        """All of a step's updates. Returns their metrics."""
        count = math.ceil(len(groups) / (self._optim.minibatch or len(groups)))
        minibatches = [self._samples(groups[i::count], advantages[i::count]) for i in range(count)]
        lr = learning_rate(step, self._steps, self._optim)
        results, norms = [], []
        for samples in minibatches * self._optim.epochs:
            results.append(self.accumulate(samples))
            norms.append(self.optimizer.step(lr) if samples else 0.0)
        metrics: dict[str, Any] = {name: fmean(result.get(name, 0.0) for result in results) for name in results[0]}
        metrics["tokens_computed"] = int(sum(result["tokens_computed"] for result in results))
        metrics["tokens_flat"] = self._optim.epochs * sum(len(e.ids) - 1 for group in groups for e in group)
        # Only the first update runs on the weights that sampled.
        metrics |= {name: results[0][name] for name in ("logprob_gap", "logprob_gap_mean")}
        applied = [norm for norm in norms if norm is not None]
        return metrics | {"grad_norm": max(applied, default=None), "skipped_updates": norms.count(None), "lr": lr}

    def _samples(self, groups: Sequence[Sequence[Episode]], advantages: Credit) -> list[Sample]:
        weights = token_weights([[len(episode.positions) for episode in group] for group in groups], self._average)
        by_group = [
            [
                Sample(Row(e.ids, e.positions), e.logprobs, _by_token(e, a), w)
                for e, a, w in zip(*group, strict=True)
                if w
            ]
            for group in zip(groups, advantages, weights, strict=True)
        ]
        if not self.reference and not self._aux:
            # A group without a signal adds exactly nothing to the gradient. One stays, to measure the gap on.
            by_group = [group for group in by_group if any(any(s.advantages) for s in group)] or by_group[:1]
        samples = [sample for group in by_group for sample in group]
        return self._with_reference(samples) if self.reference else samples

    def _with_reference(self, samples: list[Sample]) -> list[Sample]:
        with self.policy.wearing(self.reference):
            for part, scores in self.policy.passes([sample.row for sample in samples], self._temperature):
                logprobs = scores.logprobs.split([len(samples[i].row.positions) for i in part])
                for i, values in zip(part, logprobs, strict=True):
                    samples[i] = dataclasses.replace(samples[i], reference_logprobs=values)
        return samples

    def accumulate(self, samples: Sequence[Sample]) -> dict[str, float]:
        """Add up the gradient of the mean loss, one micro-batch at a time."""
        totals: defaultdict[str, Any] = defaultdict(float, loss=0.0, kl=0.0)
        gaps, entropies, before = [], [], self.policy.tokens_computed
        for indices, scores in self.policy.passes([sample.row for sample in samples], self._temperature):
            part = [samples[i] for i in indices]
            reference = [sample.reference_logprobs for sample in part if sample.reference_logprobs is not None]
            inputs = LossInputs(
                scores.logprobs,
                self._join([sample.sampler_logprobs for sample in part]),
                self._join([sample.advantages for sample in part]),
                torch.cat(reference) if reference else None,
            )
            weights = self._join([[sample.weight] * len(sample.row.positions) for sample in part])
            per_token, metrics = self._loss(inputs)
            loss = (weights * per_token).sum()
            if self._aux and scores.balance is not None:
                balance = scores.balance.sum() / len(samples)
                loss = loss + self._aux * balance
                totals["moe_aux"] += balance.detach()
            self.optimizer.backward(loss)
            totals["loss"] += loss.detach()
            for name, values in metrics.items():
                totals[name] += (weights * values.detach()).sum()
            gaps.append((inputs.logprobs.detach() - inputs.sampler_logprobs).abs())
            entropies.append(scores.entropy)
        gap, entropy = (torch.cat(parts or [torch.zeros(1)]) for parts in (gaps, entropies))
        totals.update(logprob_gap=gap.max(), logprob_gap_mean=gap.mean(), entropy=entropy.mean())
        totals["tokens_computed"] = self.policy.tokens_computed - before
        return {name: float(value) for name, value in totals.items()}

    def _join(self, rows: Sequence[Sequence[float]]) -> Tensor:
        return upload([value for row in rows for value in row], self.policy.device, "float32")

    def state(self) -> dict[str, Tensor]:
        """All that training needs beside the weights."""
        reference = {f"reference/{name}": value for name, value in self.reference.items()}
        return self.optimizer.state() | reference | self.policy.unsaved()

    def restore(self, checkpoint: Path) -> None:
        state = load_file(checkpoint / "trainer" / "state.safetensors")
        self.optimizer.restore(state)
        for name, value in self.reference.items():
            value.copy_(state.get(f"reference/{name}", value))
