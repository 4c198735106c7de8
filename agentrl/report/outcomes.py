"""How a stored episode went: whether it succeeded, and which errors it met."""

from collections.abc import Collection, Iterable

from agentrl.episode import SUCCESS_TERM, Message
from agentrl.rollout.rewards.terms import CORRECT_REWARD, solves
from agentrl.runs.episodes import StoredEpisode
from agentrl.tools.results import reported_error


def paying_terms(episodes: Iterable[StoredEpisode]) -> set[str]:
    """The terms that paid any of them. Those have a weight, so where one is 0, it was not earned."""
    return {term for stored in episodes for term, value in stored.line["rewards"].items() if value}


def aid(stored: StoredEpisode) -> str:
    """The help that it had, or else empty."""
    if "hint" in stored.line:
        return "hinted"
    return "searched" if "searched" in stored.line else ""


def outcome(stored: StoredEpisode, paying: Collection[str] = ()) -> str:
    """Empty where there is no notion of success. An episode that had help counts in no score, so it has neither."""
    line = stored.line
    if aid(stored):
        return aid(stored)

    solved = line.get("success")
    if solved is None and ("calls" in line["task"] or "answers" in line["task"]):
        solved = _solves(stored, paying)
    return {True: "succeeded", False: "failed", None: ""}[solved]


def _solves(stored: StoredEpisode, paying: Collection[str]) -> bool | None:
    """Checking an answer again takes ten times as long as reading its episode, so its terms tell where they can."""
    task, rewards = stored.line["task"], stored.line["rewards"]
    has_one_answer = len(task.get("answers", ())) == 1 and "calls" not in task
    if rewards.get(SUCCESS_TERM) == 1 or (has_one_answer and rewards.get("answer") == CORRECT_REWARD):
        return True
    if any(term in paying and rewards.get(term) == 0 for term in (SUCCESS_TERM, "answer")):
        return False
    return solves(stored.episode)


def tool_error(message: Message) -> str | None:
    return reported_error(message["content"]) if message["role"] == "tool" else None
