"""How often tools answer with an error. The model learns from those like from any result, so the user must know."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from agentrl.episode import Episode, reply_places
from agentrl.tools.results import error_in
from agentrl.tools.schemas import call_error

log = logging.getLogger(__name__)

MIN_CALLS = 4  # on which a tool is judged
MIN_TASKS = 3  # if it has worked before, since the episodes of one task often all give it the same bad argument
MAX_ERROR_SHARE = 0.9


class ToolResult(NamedTuple):
    task_id: str
    tool: str
    error: str | None


def tool_results(episodes: Iterable[Episode]) -> Iterator[ToolResult]:
    """One for each call that reached its tool. One that is malformed or breaks the schema is the model's fault."""
    for episode in (branch for whole in episodes for branch in whole.branches):
        for reply, place in zip(episode.replies, reply_places(episode), strict=True):
            for call, message in zip(reply.calls, episode.messages[place + 1 :], strict=False):
                if message["role"] != "tool":
                    break
                error = error_in(message["content"])
                if error is None or not call_error(call, episode.tools):
                    yield ToolResult(episode.task.id, call.name, error)


def tool_error_rate(episodes: Iterable[Episode]) -> float:
    """The share of those calls that were answered with an error, or 0 if there were none."""
    errors = [result.error is not None for result in tool_results(episodes)]
    return sum(errors) / max(len(errors), 1)


class ToolWatch:
    """Warns once of each tool that fails on nearly all of its recent calls."""

    def __init__(self) -> None:
        self._recent: dict[str, Counter[str | None]] = {}  # by tool: how often each error came, and None
        self._recent_tasks: dict[str, set[str]] = {}  # by tool: those in which it was called
        self._have_worked: set[str] = set()
        self._warned: set[str] = set()

    def see(self, episodes: Iterable[Episode]) -> None:
        for result in tool_results(episodes):
            self._recent.setdefault(result.tool, Counter())[result.error] += 1
            self._recent_tasks.setdefault(result.tool, set()).add(result.task_id)

        for tool, counts in list(self._recent.items()):
            calls = counts.total()
            if calls < MIN_CALLS or (tool in self._have_worked and len(self._recent_tasks[tool]) < MIN_TASKS):
                continue
            del self._recent[tool], self._recent_tasks[tool]
            if counts[None]:
                self._have_worked.add(tool)
            failed = calls - counts[None]
            if failed > MAX_ERROR_SHARE * calls and tool not in self._warned:
                self._warned.add(tool)
                del counts[None]
                [(error, _)] = counts.most_common(1)
                log.warning("The tool %s failed on %d of %d calls. Its commonest error: %s", tool, failed, calls, error)
