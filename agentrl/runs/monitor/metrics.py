"""The metrics that are computed from a step's episodes."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from agentrl.episode import Episode, Json, StopReason, comparable, with_known_reward
from agentrl.rollout.rewards.terms import solves
from agentrl.rollout.tool_errors import tool_error_rate

_CLIP_TOLERANCE = 1e-6  # a reward this near the sum of its terms was only rounded
_SAMPLING_METRICS = ("reward", "logprob_gap", "logprob_gap_mean")
_NOT_IN_WARM_START = ("kl", "entropy")


def has_signal(group: Sequence[Episode]) -> bool:
    """Whether the group's rewards differ. If they are all equal, every group-relative advantage is zero."""
    return len({episode.reward for episode in comparable(group)}) > 1


def mean_reward(episodes: Sequence[Episode]) -> float | None:
    """None if no episode's reward is known."""
    known = with_known_reward(episodes)
    return fmean(episode.reward for episode in known) if known else None


def term_means(episodes: Sequence[Episode]) -> Json:
    """The mean of each reward term, as `reward/TERM`.

    Over the episodes of the mean reward. A term that does not apply to one adds nothing, so the terms add up to that.
    """
    episodes = comparable(episodes)
    terms: set[str] = set()
    for episode in episodes:
        terms.update(episode.rewards)

    means = {}
    for term in sorted(terms):
        means[f"reward/{term}"] = fmean(episode.rewards.get(term, 0.0) for episode in episodes)
    return means


def success_metrics(episodes: Sequence[Episode]) -> Json:
    """`success`: the share of successes among the episodes that have a notion of it. Empty if none has."""
    known = [solved for solved in map(solves, episodes) if solved is not None]
    return {"success": fmean(known)} if known else {}


def reward_metrics(episodes: Sequence[Episode]) -> Json:
    """How well the episodes did: in all, by reward term and by environment."""
    return {
        "reward": mean_reward(episodes),
        **success_metrics(episodes),
        **term_means(episodes),
        **_metrics_by_env(episodes),
    }


def episode_metrics(groups: Sequence[Sequence[Episode]], started: int) -> Json:
    """The metrics of sampled groups. `started` counts their episodes with those that a failure dropped."""
    episodes = _flatten(groups)
    return {
        **reward_metrics(episodes),
        "episodes": len(episodes),
        "dropped": started - len(episodes),
        "tool_error_rate": tool_error_rate(episodes),
        "unfinished": _unfinished_share(episodes),
        "clipped": fmean(_was_clipped(episode) for episode in episodes),
        "equal_reward_groups": fmean(not has_signal(group) for group in groups),
        "identical_groups": fmean(_are_identical(group) for group in groups),
        "turns": fmean(len(episode.all_turns) for episode in episodes),
        "branches": fmean(len(episode.branches) for episode in episodes),
        "tokens_sampled": sum(len(turn.output_ids) for episode in episodes for turn in episode.all_turns),
    }


def aid_metrics(groups: Sequence[Sequence[Episode]]) -> Json:
    """The shares of the groups that used a hint and a search, and how the episodes with a hint did, if known."""
    metrics = {
        "hinted": fmean(any(episode.hint for episode in group) for group in groups),
        "searched": fmean(any(episode.searched for episode in group) for group in groups),
    }
    hinted = success_metrics([episode for episode in _flatten(groups) if episode.hint])
    return metrics | {f"hinted_{name}": value for name, value in hinted.items()}


def recorded_metrics(groups: Sequence[Sequence[Episode]], update: Json, phase: str) -> Json:
    """The metrics of a step on recorded replies (SFT, DPO or the warm start), given those of its `update`.

    Such a step has no rewards and no sampler. A `train` line keeps their keys, as null.
    """
    metrics = {name: value for name, value in update.items() if name not in _SAMPLING_METRICS}
    metrics["cut"] = _unfinished_share(_flatten(groups))
    if phase == "train":
        return dict.fromkeys(_SAMPLING_METRICS) | metrics
    return {name: value for name, value in metrics.items() if name not in _NOT_IN_WARM_START}


def staleness_metrics(groups: Sequence[Sequence[Episode]], step: int) -> Json:
    """By how many steps the sampling weights lag behind those that `step` updates: the mean by token, and the most."""
    current_version = step - 1
    lags = []
    token_counts = []
    for episode in _flatten(groups):
        for turn in episode.all_turns:
            lags.append(current_version - turn.policy_version)
            token_counts.append(len(turn.output_ids))
    return {"staleness": fmean(lags, weights=token_counts), "staleness_max": max(lags)}


def _flatten(groups: Sequence[Sequence[Episode]]) -> list[Episode]:
    return list(itertools.chain.from_iterable(groups))


def _metrics_by_env(episodes: Sequence[Episode]) -> Json:
    """Each environment's mean reward and number of episodes. Only those of a mix have names."""
    by_env = defaultdict(list)
    for episode in episodes:
        if episode.task.env:
            by_env[episode.task.env].append(episode)

    envs = sorted(by_env)
    mean_rewards = {f"env/{env}/reward": mean_reward(by_env[env]) for env in envs}
    counts = {f"env/{env}/episodes": len(by_env[env]) for env in envs}
    return mean_rewards | counts


def _unfinished_share(episodes: Sequence[Episode]) -> float:
    return fmean(episode.stop is not StopReason.DONE for episode in episodes)


def _are_identical(group: Sequence[Episode]) -> bool:
    """Whether all rollouts sampled the same tokens."""
    return len({tuple(turn.output_ids for turn in episode.all_turns) for episode in group}) == 1


def _was_clipped(episode: Episode) -> bool:
    unclipped = math.fsum(episode.rewards.values())
    return abs(unclipped - episode.reward) > _CLIP_TOLERANCE
