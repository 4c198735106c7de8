"""`loss.advantage best`: the policy imitates the best rollout of each group, as in RAFT (Dong et al. 2023).

Group-relative advantages follow the gradient of a task's chance of success, which vanishes as that chance does. So a
policy that has settled on one action stays there. A success has, on average, the gradient of the chance's logarithm:
every task that was solved, however rarely, pulls as hard as a demonstration would.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from agentrl.episode import Episode, Groups, comparable

Solved = Callable[[Episode], bool | None]  # whether an episode solved its task. None if that can't be told.

SUCCESS_ADVANTAGE = 1.0

# Where success is unknown, as shares of the range of the batch's rewards:
NEAR_TOP = 0.1  # a reward this near the highest counts as a success
CLEAR_LEAD = 0.25  # a rollout that leads its group by this much is worth learning from


def _logprob(episode: Episode) -> float:
    return sum(sum(turn.logprobs) for turn in episode.all_turns)


class Ranking:
    """Finds each group's best rollout, and how much there is to learn from it, against the rest of the batch."""

    def __init__(self, groups: Groups, solved: Solved, max_surprise: float | None = None) -> None:
        self._solved = solved
        self._max_surprise = max_surprise
        rewards = defaultdict(list)
        for group in map(comparable, groups):
            is_graded = any(episode.graded for episode in group)
            for episode in group:
                rewards[self._scale_of(episode, is_graded)].append(episode.reward)
        self._ranges = {scale: (min(values), max(values)) for scale, values in rewards.items()}

    def best(self, group: Sequence[Episode]) -> Episode:
        """The rollout with the highest reward. Of equals a success, then one without an aid, then the likeliest."""
        return max(
            self._without_flukes(group),
            key=lambda episode: (episode.reward, self._is_success(episode), not episode.is_aided, _logprob(episode)),
        )

    def advantages(self, group: Sequence[Episode]) -> list[float]:
        """0, but for the best rollout. That has 1 if it is a success, and otherwise its lead."""
        best = self.best(group)
        advantage = SUCCESS_ADVANTAGE if self._is_success(best) else self._lead(best, group)
        return [advantage if episode is best else 0.0 for episode in group]

    def lacks_success(self, group: Sequence[Episode]) -> bool:
        """Whether every rollout has failed. Where success is unknown, whether none stands out."""
        group = comparable(group)
        if not group or any(self._is_success(episode) for episode in self._without_flukes(group)):
            return False
        best = self.best(group)
        if self._solved(best) is not None:
            return True
        if not best.graded:
            return best.lacks_result
        # An open-ended task among others that have a criterion has no success to find.
        return (best.task.env, True, True) not in self._ranges and self._lead(best, group) < CLEAR_LEAD

    def _scale_of(self, episode: Episode, is_graded: bool) -> tuple[str, bool, bool]:
        """Each environment has its own scale of rewards, and so have its tasks without a criterion or a grade."""
        return episode.task.env, self._solved(episode) is not None, is_graded

    def _is_success(self, episode: Episode) -> bool:
        solved = self._solved(episode)
        if solved is not None or not episode.graded:
            return bool(solved)
        lowest, highest = self._ranges[self._scale_of(episode, True)]
        return episode.reward > highest - NEAR_TOP * (highest - lowest)

    def _lead(self, best: Episode, group: Sequence[Episode]) -> float:
        """Over the mean reward of the group's others, as a share of the batch's range."""
        gaps = [best.reward - episode.reward for episode in group if episode is not best]
        lowest, highest = self._ranges[self._scale_of(best, any(episode.graded for episode in group))]
        return min(max(fmean(gaps), 0.0) / (highest - lowest), 1.0) if gaps and highest > lowest else 0.0

    def _without_flukes(self, group: Sequence[Episode]) -> Sequence[Episode]:
        """The episodes within `max_surprise` nats of the likeliest one.

        A far less likely success has mostly stumbled on the answer, and would have the largest gradient of all.
        """
        if self._max_surprise is None:
            return group
        least = max(map(_logprob, group)) - self._max_surprise
        return [episode for episode in group if _logprob(episode) >= least]
