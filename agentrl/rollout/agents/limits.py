"""Tells an agent that fails because the model ran into a limit from one that has crashed."""

import re

from agentrl.episode import Episode, StopReason
from agentrl.rollout.outcome import was_still_working

# As the Agents SDK, LangGraph, Pydantic AI, smolagents and loops of one's own put it.
_NAMES_A_LIMIT = re.compile(
    r"(max(imum)?|too many|out of)[\W_]*(number of )?(turn|step|iter|round)"
    r"|((?<!re)turn|step|iteration|round|recursion)s?[\W_]*(limit|budget)|(request|calls)_limit|LimitsExceeded",
    re.IGNORECASE,
)
_OUTAGE_OR_BUG = re.compile(
    r"connect|time.?out|timed out|unavailable|process ended|status -\d|\[Errno"
    r"|\b(OS|Memory|Name|UnboundLocal|Type|Key|Index|Attribute|Import|ModuleNotFound|ZeroDivision)Error",
    re.IGNORECASE,
)
_PLACE = re.compile(r"\([^()]*:\d+[^()]*\)$")  # in the user's code, whose file may have any name


def limit_behind(reason: str, episode: Episode, turns: int, is_last_try: bool) -> StopReason | None:
    """The limit that explains why the agent failed for this `reason`, though none of its requests was refused."""
    if episode.stop is StopReason.LENGTH:
        return StopReason.LENGTH
    reason = _PLACE.sub("", reason)
    if _OUTAGE_OR_BUG.search(reason):
        return None
    # An SDK whose own limit equals ours raises in place of sending the request that we would refuse.
    is_at_our_limit = bool(episode.replies[-1].calls) and len(episode.all_turns) >= turns
    if is_at_our_limit or _NAMES_A_LIMIT.search(reason) or (is_last_try and was_still_working(episode, turns)):
        return StopReason.TURNS
    return None
