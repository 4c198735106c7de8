"""How an episode counts. Each ends in exactly one of four ways, and every score's denominator follows from that.

- A success or a failure, as `solves` says. Only these count in an accuracy.
- Without a notion of success, where `solves` gives None. It counts only by its reward.
- Dropped, since the machinery failed. It is a `Failure` and no `Episode`, and counts in no score.

Running into a limit is the model's doing, so it never drops an episode. What is unknown never becomes 0: an episode
that no term graded stays out of advantages and mean rewards (see `with_known_reward`).
"""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Sequence

from agentrl.config.settings import AGENT_TERM
from agentrl.episode import NO_RESULT, Episode, StopReason
from agentrl.errors import Failure
from agentrl.rollout.rewards.terms import solves

NO_RESULT_MARGIN = 0.5


def is_known(episode: Episode) -> bool:
    """Whether anything tells how well it did."""
    return solves(episode) is not None or (episode.graded and bool(episode.rewards))


def settled(groups: Sequence[Sequence[Episode | Failure]]) -> list[list[Episode | Failure]]:
    """A whole scored batch, in which each episode that a limit left without a result has its reward and its verdict.

    Those follow from the rest of the batch, since the scale of a user's reward, and whether an agent has a notion of
    success, show only in the episodes that finished.
    """
    with_result: dict[str, list[Episode]] = defaultdict(list)  # by environment
    for outcome in itertools.chain.from_iterable(groups):
        if isinstance(outcome, Episode) and not outcome.lacks_result:
            with_result[outcome.task.env].append(outcome)
    return [
        [_settle(each, with_result[each.task.env]) if isinstance(each, Episode) else each for each in group]
        for group in groups
    ]


def _settle(episode: Episode, others: Sequence[Episode]) -> Episode:
    is_cut_off = episode.lacks_result or (episode.stop is not StopReason.DONE and AGENT_TERM in episode.rewards)
    if not is_cut_off:
        return episode
    if episode.success is None and (not others or any(other.success is not None for other in others)):
        episode = dataclasses.replace(episode, success=False)

    last_place = min([0.0, *(other.reward for other in others)]) - NO_RESULT_MARGIN
    if not episode.lacks_result or episode.reward <= last_place:
        return episode
    penalty = episode.rewards[NO_RESULT] + last_place - episode.reward
    return dataclasses.replace(episode, rewards=episode.rewards | {NO_RESULT: penalty}, reward=last_place)
