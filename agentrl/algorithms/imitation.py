"""`loss.advantage best`: the policy imitates the best rollout of each group, as in RAFT (Dong et al. 2023).

Group-relative advantages only compare rollouts. Nothing in them holds up what a whole group does right, and a rare
success counts for little. Here every task that was solved, however rarely, pulls as hard as a demonstration would.
"""

from collections.abc import Sequence

from agentrl.episode import Episode, Groups


def _logprob(episode: Episode) -> float:
    return sum(sum(turn.logprobs) for turn in episode.all_turns)


def without_flukes(group: Sequence[Episode], max_surprise: float | None) -> list[Episode]:
    """The episodes within `max_surprise` nats of the likeliest one.

    A far less likely success has mostly stumbled on the answer, and would have the largest gradient of all.
    """
    if max_surprise is None or not group:
        return list(group)
    least = max(map(_logprob, group)) - max_surprise
    return [episode for episode in group if _logprob(episode) >= least]


def best_episode(group: Sequence[Episode], max_surprise: float | None = None) -> Episode | None:
    """The success with the highest reward, and of equals the likeliest.

    Where success is unknown, an episode counts as one if another has a lower reward.
    """

    def is_success(episode: Episode) -> bool:
        return episode.reward > lowest if episode.success is None else episode.success

    lowest = min((episode.reward for episode in group), default=0.0)
    successes = filter(is_success, without_flukes(group, max_surprise))
    return max(successes, key=lambda episode: (episode.reward, _logprob(episode)), default=None)


def imitation_advantages(groups: Groups, max_surprise: float | None) -> list[list[float]]:
    """0, but for each group's best episode. That has the group's size, so that it stands for the whole group."""
    advantages = []
    for group in groups:
        best = best_episode(group, max_surprise)
        advantages.append([float(len(group)) if episode is best else 0.0 for episode in group])
    return advantages
