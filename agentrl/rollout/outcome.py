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
from agentrl.rollout.rewards.terms import PENALTIES, solves

NO_RESULT_MARGIN = 0.5


def is_known(episode: Episode) -> bool:
    """Whether anything tells how well it did."""
    return solves(episode) is not None or (episode.graded and bool(episode.rewards))


def was_still_working(episode: Episode, turns: int) -> bool:
    """Whether an agent left the model in the middle of its work, as when its own loop has run out.

    The last reply was cut off, or took the last of several `turns`, or calls a tool whose earlier calls were answered.
    A tool's first call shows nothing, since it may be the one that hands in the answer.
    """
    if episode.stop is not StopReason.DONE or 1 < turns <= len(episode.all_turns):
        return True
    answered = {call.name for reply in episode.replies[:-1] for call in reply.calls}
    return any(call.name in answered for call in episode.replies[-1].calls)


def settled(
    groups: Sequence[Sequence[Episode | Failure]], agent_turns: int | None = None
) -> list[list[Episode | Failure]]:
    """A whole scored batch, in which each episode that a limit left without a result has its reward and its verdict.

    Those follow from the rest of the batch, since the scale of a user's reward, and whether an agent has a notion of
    success, show only in the episodes that finished. `agent_turns` is the limit of turns, if an agent has played.
    """
    by_env: dict[str, list[Episode]] = defaultdict(list)
    for outcome in itertools.chain.from_iterable(groups):
        if isinstance(outcome, Episode):
            by_env[outcome.task.env].append(outcome)

    in_order = {}
    for env, episodes in by_env.items():
        if agent_turns:
            episodes = _with_unfinished_marked(episodes, agent_turns)
        with_result = [episode for episode in episodes if not episode.lacks_result]
        in_order[env] = iter([_settle(episode, with_result) for episode in episodes])
    return [[next(in_order[each.task.env]) if isinstance(each, Episode) else each for each in row] for row in groups]


def _with_unfinished_marked(episodes: Sequence[Episode], turns: int) -> list[Episode]:
    """An agent that ends by itself at a limit returns None or 0. What that means shows in its other episodes."""
    gives_results = any(map(_has_agents_result, episodes))
    pays_below_0 = any(each.stop is StopReason.DONE and each.rewards.get(AGENT_TERM, 0) < 0 for each in episodes)

    def lacks_result(episode: Episode) -> bool:
        if episode.lacks_result or solves(episode) or not was_still_working(episode, turns):
            return False
        if not _has_agents_result(episode):  # one that never returns anything leaves the grading to other terms
            return gives_results or not is_known(episode)
        # Any reward but 0 is partial credit, and so is any for a reply that may have been final.
        has_credit = any(value for term, value in episode.rewards.items() if term not in PENALTIES)
        may_be_final = episode.stop is StopReason.DONE and not episode.replies[-1].calls
        return pays_below_0 and not has_credit and not may_be_final

    return [
        dataclasses.replace(each, rewards=each.rewards | {NO_RESULT: 0.0}, graded=False) if lacks_result(each) else each
        for each in episodes
    ]


def _has_agents_result(episode: Episode) -> bool:
    return AGENT_TERM in episode.rewards or episode.success is not None or episode.final_answer is not None


def _settle(episode: Episode, others: Sequence[Episode]) -> Episode:
    is_cut_off = episode.lacks_result or (episode.stop is not StopReason.DONE and AGENT_TERM in episode.rewards)
    if not is_cut_off:
        return episode
    if episode.success is None and (not others or any(other.success is not None for other in others)):
        episode = dataclasses.replace(episode, success=False)

    # Where every episode takes all its turns, as in a game without an end, that is no failing.
    all_ran_out = bool(others) and all(each.stop is StopReason.TURNS for each in (episode, *others))
    last_place = min([0.0, *(other.reward for other in others)]) - NO_RESULT_MARGIN
    if not episode.lacks_result or all_ran_out or episode.reward <= last_place:
        return episode
    penalty = episode.rewards[NO_RESULT] + last_place - episode.reward
    return dataclasses.replace(episode, rewards=episode.rewards | {NO_RESULT: penalty}, reward=last_place)
