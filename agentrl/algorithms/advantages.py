"""Advantages without a critic, and each token's weight in the mean loss.

Both are fixed before a batch is split into micro-batches or over devices, so no such split changes the update.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import fmean, stdev
from typing import Any

import numpy as np

from agentrl.algorithms.imitation import Ranking, Solved
from agentrl.config.settings import LossSettings
from agentrl.episode import Episode, Groups, comparable
from agentrl.errors import RunError, brief
from agentrl.system.files.modules import load_function

STD_EPSILON = 1e-6  # added to a standard deviation before dividing by it
REWARD_DECIMALS = 12

Advantages = Sequence[Sequence[Sequence[float]]]  # [group][episode][turn]
EpisodeAdvantages = Sequence[Sequence[float | Sequence[float]]]  # [group][episode]: one number, or one for each turn


def estimate_advantages(groups: Groups, settings: LossSettings, solved: Solved = attrgetter("success")) -> Advantages:
    """The advantage of each turn of each episode: relative to its group, for imitation, or from the user's function.

    An episode whose reward can't be compared with its group's has none, and changes no other's.
    """
    compared = [comparable(group) for group in groups]
    advantages = []
    for group, members, values in zip(groups, compared, _estimate(compared, settings, solved), strict=True):
        own, kept = iter(values), set(map(id, members))
        advantages.append([next(own) if id(episode) in kept else [0.0] * len(episode.turns) for episode in group])
    return advantages


def _estimate(groups: Groups, settings: LossSettings, solved: Solved) -> Advantages:
    if settings.advantage == "best":
        ranking = Ranking(groups, solved, settings.max_surprise)
        return _for_every_turn(groups, [ranking.advantages(group) for group in groups])
    if settings.advantage not in (None, "group"):
        function = load_function(str(settings.advantage), "loss.advantage")
        return _custom_advantages(groups, function)
    if settings.credit == "turn":
        return _turn_advantages(groups, settings.scale)
    return _for_every_turn(groups, _advantages_at_turn(groups, 0, settings.scale))


def group_advantages(rewards: Sequence[Sequence[float]], scale: str = "group") -> list[list[float]]:
    """Group-relative advantages, as in GRPO (DeepSeekMath, Shao et al. 2024). Takes and gives [group][episode].

        A = (reward − mean(the group's rewards)) / std

    `scale` says whose sample standard deviation that is: the "group"'s, the "batch"'s, or "none" for 1.
    """
    batch_rewards = [reward for group in rewards for reward in group]
    batch_std = stdev(batch_rewards) if len(batch_rewards) > 1 else 0.0

    advantages = []
    for group in rewards:
        # Equal rewards get exactly 0. Subtracting their mean could leave a rounding error that passes for a signal.
        if len(set(group)) <= 1:
            advantages.append([0.0] * len(group))
            continue

        mean = fmean(group)
        if scale == "group":
            divisor = stdev(group) + STD_EPSILON
        elif scale == "batch":
            divisor = batch_std + STD_EPSILON
        else:
            divisor = 1.0
        advantages.append([(reward - mean) / divisor for reward in group])
    return advantages


def _for_every_turn(groups: Groups, by_episode: Sequence[Sequence[float]]) -> Advantages:
    """Every turn has the advantage of its episode."""
    advantages = []
    for group, group_values in zip(groups, by_episode, strict=True):
        pairs = zip(group, group_values, strict=True)
        advantages.append([[advantage] * len(episode.turns) for episode, advantage in pairs])
    return advantages


def _turn_advantages(groups: Groups, scale: str) -> Advantages:
    """A turn's advantage compares its reward-to-go with that of the group's other episodes at the same turn."""
    max_turns = max(len(episode.turns) for group in groups for episode in group)
    at_turn = [_advantages_at_turn(groups, turn, scale) for turn in range(max_turns)]  # [turn][group][episode]

    advantages = []
    for group_index, group in enumerate(groups):
        by_episode = []
        for episode_index, episode in enumerate(group):
            by_episode.append([at_turn[turn][group_index][episode_index] for turn in range(len(episode.turns))])
        advantages.append(by_episode)
    return advantages


def _advantages_at_turn(groups: Groups, turn: int, scale: str) -> list[list[float]]:
    rewards = []
    for group in groups:
        rewards.append([_reward_to_go(episode, turn) for episode in group])
    return group_advantages(rewards, scale)


def _reward_to_go(episode: Episode, turn: int) -> float:
    """The episode's reward, without what the turns before `turn` earned."""
    if turn == 0:
        return episode.reward
    earned = sum(sum(rewards.values()) for rewards in episode.turn_rewards[:turn])
    # Rounded, so that the subtraction's error does not pass for a signal.
    return round(episode.reward - earned, REWARD_DECIMALS)


def _custom_advantages(groups: Groups, function: Callable[..., Any]) -> Advantages:
    """Calls the user's advantage function, and checks what it returns."""
    try:
        returned = []
        for group_values in function(groups):
            returned.append(list(group_values) if isinstance(group_values, Iterable) else [])
        if [len(group_values) for group_values in returned] != [len(group) for group in groups]:
            raise ValueError("it must return a list for each group, with an advantage for each episode")

        advantages = []
        for group, group_values in zip(groups, returned, strict=True):
            pairs = zip(group, group_values, strict=True)
            advantages.append([_checked_by_turn(value, len(episode.turns)) for episode, value in pairs])
    except Exception as error:
        raise RunError(f"the advantage function failed: {brief(error)}") from error
    return advantages


def _checked_by_turn(advantage: Any, num_turns: int) -> list[float]:
    """What the user's function gave for one episode, as a number for each turn."""
    if np.ndim(advantage) == 0:
        advantage = [advantage] * num_turns
    by_turn = [float(value) for value in advantage]
    if len(by_turn) != num_turns or not all(math.isfinite(value) for value in by_turn):
        raise ValueError("an episode's advantage is a finite number, or a list with one for each turn")
    return by_turn


def token_weights(lengths: Sequence[Sequence[int]], average: str = "tokens") -> list[list[float]]:
    """For each episode, the weight that each of its sampled tokens has in the mean loss.

    `lengths` counts the sampled tokens, as [group][episode]. `average` says what counts equally: all "tokens" (DAPO),
    all "episodes" (GRPO), or all "groups" (ScaleRL). An episode or a group without a sampled token does not count.
    """
    num_tokens = sum(sum(group) for group in lengths)
    num_episodes = sum(length > 0 for group in lengths for length in group)
    num_groups = sum(any(group) for group in lengths)

    def weight(length: int, group_length: int) -> float:
        if length == 0:
            return 0.0
        if average == "episodes":
            return 1 / (num_episodes * length)
        if average == "groups":
            return 1 / (num_groups * group_length)
        return 1 / num_tokens

    weights = []
    for group in lengths:
        group_length = sum(group)
        weights.append([weight(length, group_length) for length in group])
    return weights
