"""What happens when the machinery fails an episode: it is tried again, then dropped, and the user is told."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from agentrl.episode import Task
from agentrl.errors import Failure, InputError, RunError, brief, user_traceback
from agentrl.system.timeouts.faults import CallFault, CallTimeout

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_NAMED_TASKS = 5


def describe(error: Exception) -> str:
    """One line. Our own errors are written as such."""
    return str(error) if isinstance(error, RunError | InputError | CallFault) else brief(error)


def as_failure(task: Task, error: Exception) -> Failure:
    if isinstance(error, RunError | InputError):  # its message says all
        return Failure(task.id, describe(error), "")
    from_other_process = error.traceback if isinstance(error, CallFault) else ""
    return Failure(task.id, describe(error), from_other_process or user_traceback(error))


async def with_retry(task: Task, play: Callable[[], Awaitable[T]]) -> T | Failure:
    """What `play` gives at its first or second try, or why it failed."""
    try:
        return await play()
    except (RunError, CallTimeout) as error:  # an engine has made its own tries, and a hang has cost enough time
        return as_failure(task, error)
    except Exception:
        pass

    try:
        return await play()
    except Exception as error:
        return as_failure(task, error)


def name_tasks(task_ids: Sequence[str]) -> str:
    """Such as "task a", or "7 tasks (a, b, c, d, e, ...)"."""
    if len(task_ids) == 1:
        return f"task {task_ids[0]}"
    names = list(task_ids[:MAX_NAMED_TASKS])
    if len(task_ids) > MAX_NAMED_TASKS:
        names.append("...")
    return f"{len(task_ids)} tasks ({', '.join(names)})"


class DropLog:
    """Tells the user of dropped episodes, batch by batch, and shows the run's first traceback."""

    def __init__(self) -> None:
        self._has_shown_traceback = False

    def report(self, failures: Sequence[Failure], total: int, things: str = "episodes") -> None:
        """Warns of the `failures` among `total` episodes. Raises RunError if they are the majority."""
        for failure in failures:
            if failure.traceback and not self._has_shown_traceback:
                self._has_shown_traceback = True
                log.warning("The first failure, on task %s:\n%s", failure.task_id, failure.traceback)

        if 2 * len(failures) > total:
            raise RunError(f"{len(failures)} of {total} {things} failed: {failures[0]}")
        if failures:
            log.warning("Dropped %d of %d %s: %s", len(failures), total, things, failures[0])
