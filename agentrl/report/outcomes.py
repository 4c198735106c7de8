"""How a stored episode went: whether it succeeded, what stopped it, and which errors it met."""

import re

from agentrl.episode import Json, Message, StopReason
from agentrl.rollout.rewards.terms import solves
from agentrl.rollout.tool_errors import error_in
from agentrl.runs.episodes import StoredEpisode

# An agent runs its own tools, and each SDK words their errors in its own way.
_WORDED_ERROR = re.compile(
    r"(?:<tool_use_error>|(?i:error)\b(?::| executing)|[\w.]*(?:Error|Exception):|An error occurred).*"
)
_TRACEBACK = "Traceback (most recent call last):"


def outcome(stored: StoredEpisode) -> str:
    """Empty where there is no notion of success. An episode that had help counts in no score, so it has neither."""
    line = stored.line
    if "hint" in line or "searched" in line:
        return "hinted" if "hint" in line else "searched"

    solved = line.get("success")
    if solved is None and ("calls" in line["task"] or "answers" in line["task"]):
        solved = solves(stored.episode)
    return {True: "succeeded", False: "failed", None: ""}[solved]


def branch_stop(branch: Json) -> str:
    """The last branch is stored with its episode's stop reason, which may hide that its own reply was cut off."""
    is_cut_off = branch["turns"][-1]["finish"] == "length"
    return StopReason.LENGTH.value if is_cut_off and branch["stop"] == StopReason.DONE else branch["stop"]


def reported_error(message: Message) -> str | None:
    """The error with which a tool's result begins, if it does."""
    if message["role"] != "tool":
        return None
    content = message["content"]
    if content.startswith(_TRACEBACK):
        return content.rstrip().rpartition("\n")[2]
    worded = _WORDED_ERROR.match(content)
    return worded[0] if worded else error_in(content)
