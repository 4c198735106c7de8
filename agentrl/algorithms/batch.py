"""Episodes in the form that the learner takes: rows of tokens, with numbers for each token that is scored."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np

from agentrl.algorithms.advantages import Advantages, EpisodeAdvantages, token_weights
from agentrl.algorithms.critic import ValueEstimate
from agentrl.algorithms.imitation import SUCCESS_ADVANTAGE
from agentrl.chat.masks import Grammars, Mask
from agentrl.episode import Episode, Groups, Json
from agentrl.model.policy import Row
from agentrl.model.tree.trie import count_distinct_tokens

Floats = Sequence[float] | np.ndarray


@dataclass(frozen=True)
class Sample:
    """One row to learn from. Each `Floats` has a value for each of the row's scored tokens."""

    row: Row
    weights: Floats  # the loss is the sum of each token's loss times its weight
    sampler_logprobs: Floats
    advantages: Floats
    reference_logprobs: Floats | None = None
    trainer_logprobs: Floats | None = None  # before the step's updates. Left out if there is only one.
    value_estimate: ValueEstimate | None = None  # the critic's, before the step's updates
    row_weight: float = 0.0  # for a loss that has one value for each row: an MoE model's load balancing
    policy_version: int | None = 0  # of the oldest weights that sampled it. None for an aided episode.
    is_find: bool = False  # whether it is a success that took a search
    is_probe: bool = False  # whether it is scored again after the step, to tell how far that moved the policy


@dataclass(frozen=True)
class Batch:
    """All that stays fixed while the updates of one step run."""

    groups: Groups
    minibatches: list[list[Sample]]  # one for each update, with the samples that this process learns from
    advantages: Advantages  # for the record. Where they differ from token to token, a turn has their mean.
    metrics: Json  # what was measured in preparing it
    probe_interval: int | None  # the probe is worth its cost at every so many steps. None if there is none.


def split_branches(groups: Groups) -> Groups:
    """The groups with each branch in the place of an episode, since each is one row. It has its episode's reward
    and aid."""
    split = []
    for group in groups:
        rows = []
        for episode in group:
            rows += [
                replace(branch, reward=episode.reward, hint=episode.hint, searched=episode.searched)
                for branch in episode.earlier_branches
            ]
            rows.append(episode)
        split.append(rows)
    return split


def branch_advantages(groups: Groups, advantages: EpisodeAdvantages) -> EpisodeAdvantages:
    """The advantages for `split_branches(groups)`. An earlier branch has that of its episode's first turn."""
    split = []
    for group, group_advantages in zip(groups, advantages, strict=True):
        rows: list[float | Sequence[float]] = []
        for episode, advantage in zip(group, group_advantages, strict=True):
            first = advantage[0] if isinstance(advantage, Sequence) else advantage
            rows += [first] * len(episode.earlier_branches) + [advantage]
        split.append(rows)
    return split


def episode_row(episode: Episode, grammars: Grammars | None) -> Row:
    """Its sampled tokens, each among those that its grammar allowed. Only a process that scores it finds those."""
    if not any(turn.grammar for turn in episode.turns):
        return Row(episode.ids, episode.positions)
    assert grammars, "an episode with a grammar needs the policy's tokenizer"

    @functools.cache
    def masks() -> list[Mask]:
        found: list[Mask] = []
        for turn in episode.turns:
            ids = turn.output_ids
            found += grammars.compile(turn.grammar).masks(ids) if turn.grammar else [None] * len(ids)
        return found

    return Row(episode.ids, episode.positions, masks=masks)


def make_samples(
    groups: Groups, advantages: EpisodeAdvantages | None, grammars: Grammars | None = None
) -> list[Sample]:
    """A sample for each episode, group after group, without weights as yet. Without `advantages`, they are all 0."""
    episodes = list(itertools.chain.from_iterable(groups))
    episode_advantages: list[float | Sequence[float]] = [0.0] * len(episodes)
    if advantages:
        episode_advantages = list(itertools.chain.from_iterable(advantages))

    samples = []
    for episode, advantage in zip(episodes, episode_advantages, strict=True):
        advantages_by_token = _token_advantages(episode, advantage)
        sample = Sample(
            row=episode_row(episode, grammars),
            weights=(),
            is_find=episode.searched and SUCCESS_ADVANTAGE in advantages_by_token,
            sampler_logprobs=episode.logprobs,
            advantages=advantages_by_token,
            policy_version=None if episode.is_aided else episode.turns[0].policy_version,
        )
        samples.append(sample)
    return samples


def _token_advantages(episode: Episode, advantage: float | Sequence[float]) -> list[float]:
    """Every sampled token has the advantage of its turn."""
    by_turn = advantage if isinstance(advantage, Sequence) else [advantage] * len(episode.turns)
    by_token = []
    for turn, turn_advantage in zip(episode.turns, by_turn, strict=True):
        by_token += [turn_advantage] * len(turn.output_ids)
    return by_token


EpisodeSamples = Sequence[Sample]  # one for each of an episode's branches


def group_samples(samples: Sequence[Sample], groups: Groups) -> list[list[EpisodeSamples]]:
    """The samples of `split_branches(groups)`, by group and episode."""
    remaining = iter(samples)
    sample_groups: list[list[EpisodeSamples]] = []
    for group in groups:
        sample_groups.append([list(itertools.islice(remaining, len(episode.branches))) for episode in group])
    return sample_groups


def with_token_weights(sample_groups: Sequence[Sequence[EpisodeSamples]], average: str) -> list[list[Sample]]:
    """Each group's samples, with weights that make the weighted sum of their losses a mean.

    An episode counts once, however many branches it has. One with no token is left out.
    """
    lengths = []
    for group in sample_groups:
        lengths.append([sum(len(sample.row.positions) for sample in samples) for samples in group])

    weighted_groups = []
    for group, weights in zip(sample_groups, token_weights(lengths, average), strict=True):
        weighted = []
        for samples, weight in zip(group, weights, strict=True):
            if weight:
                weighted += [replace(sample, weights=[weight] * len(sample.row.positions)) for sample in samples]
        weighted_groups.append(weighted)
    return weighted_groups


def has_advantage(group: Sequence[Sample]) -> bool:
    """Whether any token of the group has an advantage other than 0."""
    return any(any(sample.advantages) for sample in group)


def imitated_episodes(sample_groups: Sequence[Sequence[EpisodeSamples]]) -> list[list[EpisodeSamples]]:
    """Only the episodes that have an advantage, so that a large group weighs no more than a small one.

    If there is none, one stays, to measure the log-prob gap on.
    """
    imitated = [[samples for samples in group if has_advantage(samples)] for group in sample_groups]
    return [group for group in imitated if group] or [[sample_groups[0][0]]]


def deal_minibatches(
    sample_groups: Sequence[Sequence[EpisodeSamples]], num_minibatches: int
) -> list[list[Sequence[EpisodeSamples]]]:
    """The groups of each update. What a search has found is in all of them.

    It is dear to find, and one update among several lifts its chance too little for it to be found again soon.
    """
    minibatches = []
    for number in range(num_minibatches):
        others = [group for place, group in enumerate(sample_groups) if place % num_minibatches != number]
        finds = [group for group in others if any(samples[-1].is_find for samples in group)]
        minibatches.append([*sample_groups[number::num_minibatches], *finds])
    return minibatches


def count_distinct(samples: Iterable[Sample]) -> int:
    """The tokens of the samples' tree."""
    return count_distinct_tokens([sample.row.ids for sample in samples])


def mean_turn_advantages(groups: Groups, sample_groups: Sequence[Sequence[EpisodeSamples]]) -> Advantages:
    """For each turn of each episode, the mean advantage of its tokens."""
    advantages = []
    for episodes, group in zip(groups, sample_groups, strict=True):
        pairs = zip(episodes, group, strict=True)
        advantages.append([_mean_by_turn(episode, samples[-1].advantages) for episode, samples in pairs])
    return advantages


def _mean_by_turn(episode: Episode, by_token: Floats) -> list[float]:
    remaining = iter(by_token)
    means = []
    for turn in episode.turns:
        values = [float(value) for value in itertools.islice(remaining, len(turn.output_ids))]
        if not values:
            means.append(0.0)
        elif len(set(values)) == 1:
            means.append(values[0])  # exactly, where their mean might be off by rounding
        else:
            means.append(fmean(values))
    return means
