"""Turns a batch of episodes into updates of the policy. Recipes differ only in the loss and in the advantages."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.algorithms.advantages import Advantages, EpisodeAdvantages, estimate_advantages
from agentrl.algorithms.batch import (
    Batch,
    EpisodeSamples,
    Sample,
    branch_advantages,
    count_distinct,
    deal_minibatches,
    episode_row,
    group_samples,
    has_advantage,
    imitated_episodes,
    make_samples,
    mean_turn_advantages,
    split_branches,
    with_token_weights,
)
from agentrl.algorithms.critic import Critic, explained_variance, token_rewards
from agentrl.algorithms.distillation import TeacherScores
from agentrl.algorithms.imitation import Solved
from agentrl.algorithms.learner import Learner, Objective
from agentrl.algorithms.losses import Loss
from agentrl.algorithms.optimizer import schedule
from agentrl.algorithms.probe import Probe, ProbeRow, mark_probe
from agentrl.algorithms.step_size import SETTLING_STEPS, Fit, StepSize
from agentrl.chat.masks import Grammars
from agentrl.config.settings import AUTO, LossSettings, OptimSettings
from agentrl.episode import Episode, Groups, Json
from agentrl.model.device import download
from agentrl.model.distributed.data_parallel import DataParallel
from agentrl.model.policy import Policy
from agentrl.model.tree.trie import count_distinct_tokens

HELD_OUT_METRICS = ("loss", "margin", "accuracy", "likelier")
# Demonstrations are known to be right, so a policy that is far from them may move further than in RL: by this share of
# their negative log-likelihood.
SFT_TARGET_SHARE = 0.5


class Update(NamedTuple):
    """The result of one step."""

    metrics: Json
    advantages: Advantages  # those that were learned from, which with a critic only the step itself finds


class MinibatchResult(NamedTuple):
    """What a pass over one minibatch measured."""

    metrics: dict[str, float]
    logprob_gaps: np.ndarray  # |log π − log π_old| of the tokens that the step's first weights sampled: ideally 0
    probe: list[ProbeRow]  # this process's rows of it


class Trainer(Learner):
    """Trains a policy on batches of episodes. One step is:

        advantages = trainer.estimate_advantages(groups)
        batch = trainer.prepare(groups, advantages)  # the reference's log-probs, the critic's values, the minibatches
        metrics = trainer.learn(batch, step)         # an update for each minibatch, in each epoch

    `update` is the last two in one call. The reference, for a KL penalty or for DPO, is the policy as it stands
    when the trainer is made.
    """

    def __init__(
        self,
        policy: Policy,
        loss: Loss,
        settings: LossSettings,
        optim: OptimSettings,
        steps: int,
        temperature: float,
        critic: Critic | None = None,
        parallel: DataParallel | None = None,
        solved: Solved = attrgetter("success"),
        grammars: Grammars | None = None,
    ) -> None:
        """`steps` is the length of the learning-rate schedule, and `temperature` that of the sampling.

        `grammars` are those of the policy's tokenizer, for episodes that were sampled under one.
        """
        super().__init__(policy, optim, critic, parallel)
        self._settings = settings
        self._optim = optim
        self._steps = steps
        self._solved = solved
        self._grammars = grammars
        self.step_size = StepSize() if optim.lr == AUTO else None

        self.reference = policy.snapshot() if settings.beta else {}
        self.paired = settings.name == "dpo"  # each group is then a chosen and a rejected episode

        needs_entropy = bool(settings.entropy) or settings.is_custom
        self._objective = Objective(
            loss,
            temperature,
            read="entropy" if needs_entropy else "logprobs",
            bundle_size=2 if self.paired else 1,
            moe_aux_weight=_moe_aux_weight(policy, settings),
            trainer_ratio=_takes_ratio_against_trainer(policy, settings),
        )

        # Each of these can have a gradient even where every advantage is 0.
        self._learns_without_advantage = bool(
            self.reference or critic or self._objective.moe_aux_weight or needs_entropy
        )

    def estimate_advantages(self, groups: Groups) -> Advantages | None:
        """The advantage of each turn. None with a critic, whose advantages come from its own pass in `prepare`."""
        if self.critic:
            return None
        # Only once, since a user's function may fail or draw random numbers.
        return self.parallel.call_on_lead(lambda: estimate_advantages(groups, self._settings, self._solved))

    def prepare(
        self,
        groups: Groups,
        advantages: EpisodeAdvantages | None,
        whole: bool = False,
        teacher: TeacherScores | None = None,
    ) -> Batch:
        """Measures all that must be known before the first update, and splits the groups into minibatches.

        With a critic, `advantages` is None, and GAE gives them. With `whole`, there is a single minibatch.
        """
        branches = split_branches(groups)
        samples = make_samples(branches, branch_advantages(groups, advantages) if advantages else None, self._grammars)
        metrics: Json = {}
        samples = self._with_own_logprobs(branches, samples, every_one=bool(self.critic or teacher))
        if self.reference:
            samples = self._with_reference_logprobs(branches, samples)
        if self.critic:
            samples, metrics = self._with_gae_advantages(self.critic, branches, samples)
        if teacher:
            samples = teacher.add_to(samples)
            metrics |= teacher.metrics

        sample_groups = group_samples(samples, groups)
        learned = imitated_episodes(sample_groups) if self._settings.advantage == "best" else sample_groups
        if whole:
            num_minibatches = 1
        else:
            groups_per_minibatch = self._optim.minibatch or len(learned)
            num_minibatches = math.ceil(len(learned) / groups_per_minibatch)

        weighted = [self._weigh(share) for share in deal_minibatches(learned, num_minibatches)]
        probe_interval = None
        if self._optim.target_kl and not whole:
            probe_interval = mark_probe(weighted, self._optim.epochs, () if self._settings.offline else branches)
        minibatches = [self._shard(minibatch) for minibatch in weighted]

        has_later_updates = num_minibatches * self._optim.epochs > 1 and not whole
        if self._objective.trainer_ratio and has_later_updates:
            minibatches = [self._with_trainer_logprobs(minibatch) for minibatch in minibatches]

        return Batch(groups, minibatches, mean_turn_advantages(groups, sample_groups), metrics, probe_interval)

    def learn(self, batch: Batch, step: int) -> Json:
        """Runs all updates of one step, and returns their metrics. Steps count from 1."""
        # While a critic warms up, the policy is frozen, and its schedule has not begun.
        critic_warmup = self.critic.settings.warmup if self.critic else 0
        frozen = step <= critic_warmup
        share = 0.0 if frozen else schedule(step - critic_warmup, self._steps - critic_warmup, self._optim)
        if self.step_size:
            share *= self.step_size.caution
        peak_lr = self.step_size.rate if self.step_size else float(self._optim.lr)

        learning_rates = [share * peak_lr]
        if self.critic:
            learning_rates += [peak_lr, self.critic.settings.lr]  # of its layers, and of its head

        is_probed = not frozen and self._is_probe_due(step, batch.probe_interval)
        start = self.snapshot() if self.step_size and is_probed else {}
        results = []
        grad_norms = []
        for _ in range(self._optim.epochs):
            for minibatch in batch.minibatches:
                results.append(self._run_minibatch(minibatch, frozen, policy_version=step - 1))
                grad_norms.append(self.optim_step(*learning_rates))

        lr = learning_rates[0]
        update_kl = None
        if is_probed:
            probe = Probe(self, results[0].probe, self._objective.temperature)
            update_kl, scale = self._size_step(probe, start, share, has_gradient=any(grad_norms))
            lr *= scale

        tokens_flat = self._optim.epochs * _count_flat_tokens(batch.groups)
        return _step_metrics(results, grad_norms, tokens_flat) | {"update_kl": update_kl, "lr": lr} | batch.metrics

    def update(
        self, groups: Groups, advantages: EpisodeAdvantages | None, step: int, teacher: TeacherScores | None = None
    ) -> Update:
        """`prepare`, then `learn`."""
        batch = self.prepare(groups, advantages, teacher=teacher)
        return Update(self.learn(batch, step), batch.advantages)

    def measure(self, groups: Groups, advantages: EpisodeAdvantages) -> dict[str, float]:
        """The mean loss on held-out episodes, with DPO's metrics if there are any. The policy does not change."""
        batch = self.prepare(groups, advantages, whole=True)
        metrics = self._run_minibatch(batch.minibatches[0], frozen=True).metrics
        return {name: metrics[name] for name in HELD_OUT_METRICS if name in metrics}

    def offload(self, parts: Sequence[str]) -> None:
        """Keeps Adam's moments and the reference's weights on the CPU, if they are among the `parts`."""
        self.optimizer.offload = "optimizer" in parts
        if "reference" in parts:
            for weight in self.reference.values():
                self.parallel.move(weight, "cpu")

    # Preparing a batch

    def _with_own_logprobs(self, groups: Groups, samples: Sequence[Sample], every_one: bool) -> list[Sample]:
        """An aided episode is learned as if the policy had sampled it by itself, and so with a ratio of 1."""
        episodes = [episode for group in groups for episode in group]
        places = [
            place
            for place, (episode, sample) in enumerate(zip(episodes, samples, strict=True))
            if episode.is_aided and (every_one or any(sample.advantages))
        ]
        rescored = list(samples)
        if places:
            logprobs = self._score_episodes([[episodes[place]] for place in places], self._logprobs)
            for place, own in zip(places, logprobs, strict=True):
                rescored[place] = replace(samples[place], sampler_logprobs=own)
        return rescored

    def _logprobs(self, episodes: Sequence[Episode]) -> list[Tensor]:
        rows = [episode_row(episode, self._grammars) for episode in episodes]
        return self.forward(rows, self._objective.temperature, self._objective.bundle_size)

    def _with_reference_logprobs(self, groups: Groups, samples: Sequence[Sample]) -> list[Sample]:
        def score(episodes: Sequence[Episode]) -> list[Tensor]:
            with self.policy.swap_weights(self.reference):
                return self._logprobs(episodes)

        pairs = zip(samples, self._score_episodes(groups, score), strict=True)
        return [replace(sample, reference_logprobs=logprobs) for sample, logprobs in pairs]

    def _with_trainer_logprobs(self, minibatch: Sequence[Sample]) -> list[Sample]:
        """The minibatch is scored in the micro-batches of its update, so that both passes round alike."""
        logprobs = download(self.forward([sample.row for sample in minibatch], self._objective.temperature))
        return [replace(sample, trainer_logprobs=own) for sample, own in zip(minibatch, logprobs, strict=True)]

    def _with_gae_advantages(
        self, critic: Critic, groups: Groups, samples: Sequence[Sample]
    ) -> tuple[list[Sample], Json]:
        """The samples, with the critic's values and advantages, and the metrics of that estimate."""
        metrics: Json = {}
        rewards = [token_rewards(episode) for group in groups for episode in group]

        if self.reference:
            # The KL penalty of RLHF (InstructGPT, Ouyang et al. 2022): reward − β · log(π_old / π_ref)
            beta = self._settings.beta if self._settings.kl == "reward" else 0.0
            episode_kls = []
            for index, sample in enumerate(samples):
                log_ratio = np.array(sample.sampler_logprobs) - np.array(sample.reference_logprobs)
                rewards[index] = rewards[index] - beta * log_ratio
                episode_kls.append(log_ratio.sum())
            metrics["kl_episode"] = fmean(episode_kls)

        values = self._score_episodes(groups, critic.predict_values)
        estimates = critic.estimate(values, rewards)
        metrics["explained_variance"] = explained_variance(estimates)

        estimated = []
        for sample, estimate in zip(samples, estimates, strict=True):
            estimated.append(replace(sample, advantages=estimate.advantages, value_estimate=estimate))
        return estimated, metrics

    def _score_episodes(self, groups: Groups, score: Callable[[list[Episode]], list[Tensor]]) -> list[np.ndarray]:
        """What `score` gives for each episode, group after group."""
        costs = []
        for group in groups:
            costs.append(count_distinct_tokens([episode.ids for episode in group]))
        return self.parallel.map_groups(groups, costs, lambda episodes: download(score(episodes)))

    def _weigh(self, sample_groups: Sequence[Sequence[EpisodeSamples]]) -> list[list[Sample]]:
        """The groups of one update, weighted so that the sum of their samples' losses is the mean over them."""
        average = "groups" if self.paired else self._settings.average
        weighted_groups = with_token_weights(sample_groups, average)

        if not self._learns_without_advantage:
            # A group with no advantage adds exactly nothing to the gradient, so it need not be computed.
            # If that is true of all, one stays, to measure the log-prob gap on.
            weighted_groups = [group for group in weighted_groups if has_advantage(group)] or weighted_groups[:1]
        return weighted_groups

    def _shard(self, weighted_groups: Sequence[Sequence[Sample]]) -> list[Sample]:
        """This process's samples of one update."""
        costs = [count_distinct(group) for group in weighted_groups]
        samples = self.parallel.shard_groups(weighted_groups, costs)

        num_rows = sum(len(group) for group in weighted_groups)
        return [replace(sample, row_weight=1 / num_rows) for sample in samples]

    # Learning from it

    def _run_minibatch(self, samples: Sequence[Sample], frozen: bool, policy_version: int = 0) -> MinibatchResult:
        """Accumulates the minibatch's gradient. The log-prob gaps are those of the samples of `policy_version`."""
        result = self.forward_backward(samples, self._objective, frozen)

        num_tokens = sum(len(logprobs) for logprobs in result.logprobs)
        metrics = self.parallel.sum_metrics(result.metrics | {"tokens": num_tokens})
        metrics["entropy"] /= max(metrics.pop("tokens"), 1)

        gaps = [np.zeros(0)]  # so that there is an fp64 array even without samples
        probe = []
        arrays = download([*result.logprobs, *result.entropy])
        for sample, logprobs, entropy in zip(samples, arrays[: len(samples)], arrays[len(samples) :], strict=True):
            if sample.policy_version == policy_version:
                sampler_logprobs = np.array(sample.sampler_logprobs, np.float32)
                gaps.append(np.abs(logprobs - sampler_logprobs))
            if sample.is_probe:
                probe.append(ProbeRow(sample.row, logprobs, entropy))
        return MinibatchResult(metrics, self.parallel.concatenate(np.concatenate(gaps)), probe)

    # The size of the step

    def _is_probe_due(self, step: int, interval: int | None) -> bool:
        is_settled = self.step_size.is_settled if self.step_size else step > SETTLING_STEPS
        return interval is not None and (not is_settled or step % interval == 0)

    def _size_step(self, probe: Probe, start: Mapping[str, Tensor], share: float, has_gradient: bool) -> Fit:
        """Measures how far the policy has moved since `start`. With a rate of auto, holds that to the target."""
        target = self._optim.target_kl
        if not self.step_size or not target or not share:
            return Fit(probe.kl(), 1.0)
        if self._settings.name == "sft":
            target = max(target, SFT_TARGET_SHARE * probe.surprise())
        return self.step_size.fit(target * share**2, probe.kl, partial(self.scale_change, start), has_gradient)

    # Checkpoints

    def state(self) -> dict[str, Tensor]:
        return super().state() | (self.step_size.state() if self.step_size else {})

    def restore(self, state: Mapping[str, Tensor]) -> None:
        super().restore(state)
        if self.step_size:
            self.step_size.restore(state)

    def _extra_weights(self) -> dict[str, Tensor]:
        reference = {f"reference/{name}": weight for name, weight in self.reference.items()}
        return super()._extra_weights() | reference


def _takes_ratio_against_trainer(policy: Policy, settings: LossSettings) -> bool:
    if settings.offline:
        return False
    if settings.ratio == "auto":  # a user's loss may correct for the sampler by itself
        return policy.dtype != torch.float32 and not settings.is_custom
    return settings.ratio == "trainer"


def _moe_aux_weight(policy: Policy, settings: LossSettings) -> float:
    """The weight of the load-balancing loss: 0 without experts, else that of the settings or else the model's own."""
    if not policy.experts_per_token:
        return 0.0
    if settings.moe_aux is not None:
        return settings.moe_aux
    return getattr(policy.config, "router_aux_loss_coef", 0.0)


def _count_flat_tokens(groups: Groups) -> int:
    """The tokens that one pass would compute if no prefix were shared. An episode's last token predicts nothing."""
    return sum(len(branch.ids) - 1 for group in split_branches(groups) for branch in group)


def _step_metrics(results: Sequence[MinibatchResult], grad_norms: Sequence[float | None], tokens_flat: int) -> Json:
    """The metrics of a step, from those of its updates. Most are the mean over the updates."""
    metrics: Json = {}
    for name in results[0].metrics:
        metrics[name] = fmean(result.metrics.get(name, 0.0) for result in results)
    metrics["tokens_computed"] = int(sum(result.metrics["tokens_computed"] for result in results))
    metrics["tokens_flat"] = tokens_flat

    # Only the first update runs on the weights that sampled.
    gaps = results[0].logprob_gaps
    metrics["logprob_gap"] = float(gaps.max()) if gaps.size else None
    metrics["logprob_gap_mean"] = float(gaps.mean()) if gaps.size else None

    applied_norms = [norm for norm in grad_norms if norm is not None]
    metrics["grad_norm"] = max(applied_norms, default=None)
    metrics["skipped_updates"] = len(grad_norms) - len(applied_norms)
    return metrics
