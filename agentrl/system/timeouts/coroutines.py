"""Runs a user's coroutine one stretch at a time, so that it can be watched, and given up."""

import asyncio
import contextlib
import inspect
import weakref
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from agentrl.errors import Interrupted, user_place, user_place_in_traceback
from agentrl.system.cleanup import at_cleanup
from agentrl.system.timeouts.faults import Aborted, CallExited, CallTimeout
from agentrl.system.timeouts.watchdog import Watch, current_stretch, run_watched

_watched_loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()


class WatchedCoroutine:
    """Awaiting it awaits the coroutine. `sys.exit` in it raises `CallExited`, and blocking too long `CallTimeout`."""

    def __init__(self, coroutine: Coroutine[Any, Any, Any], watch: Watch) -> None:
        self._coroutine = coroutine
        self._watch = watch
        self._given_up = False

    def place(self) -> str:
        """The line of the user's code at which it waits."""
        lines = []
        awaited: Any = self._coroutine
        while inspect.iscoroutine(awaited) and awaited.cr_frame:
            lines.append((awaited.cr_frame, awaited.cr_frame.f_lineno))
            awaited = awaited.cr_await
        return user_place(lines)

    def give_up(self) -> None:
        """For a coroutine that ignores cancellation: the next one ends the wait without asking it."""
        self._given_up = True

    def __await__(self) -> Generator[Any, Any, Any]:
        resume: Callable[[Any], Any] = self._coroutine.send
        value: Any = None
        while True:
            try:
                awaited = self._run_stretch(resume, value)
            except StopIteration as finished:
                return finished.value

            try:
                value = yield awaited
                resume = self._coroutine.send
            except BaseException as error:
                if self._given_up:
                    with contextlib.suppress(Exception):
                        run_watched(self._watch, self._coroutine.close)
                    raise
                value = error
                resume = self._coroutine.throw

    def _run_stretch(self, resume: Callable[[Any], Any], value: Any) -> Any:
        try:
            return run_watched(self._watch, resume, value)
        except Interrupted:
            raise
        except SystemExit as error:
            place = user_place_in_traceback(error)
            raise CallExited(f"{self._watch.what} called sys.exit({error.code!r}) at {place}.") from error
        except Aborted as error:
            raise CallTimeout(self._watch.what, self._watch.timeout, user_place_in_traceback(error)) from None


def watch_users_tasks(loop: asyncio.AbstractEventLoop) -> None:
    """Has the tasks that users' code starts watched too. asyncio lets `sys.exit` in any task end the whole loop."""
    if loop.get_task_factory() is None:
        loop.set_task_factory(_make_task)
        _watched_loops.add(loop)


@at_cleanup
def _release_loops() -> None:
    """A notebook's loop, for one, lives on after the run."""
    while _watched_loops:
        with contextlib.suppress(KeyError):  # the last one has just been collected
            loop = _watched_loops.pop()
            if loop.get_task_factory() is _make_task:
                loop.set_task_factory(None)


def _make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    stretch = current_stretch()
    if stretch is None:
        return asyncio.Task(coroutine, loop=loop, **options)

    async def watched() -> Any:
        return await WatchedCoroutine(coroutine, stretch.watch)

    task = asyncio.Task(watched(), loop=loop, **options)
    task.add_done_callback(lambda _: coroutine.close())  # it never starts if the task is cancelled at once
    return task
