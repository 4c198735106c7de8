"""A thread for a user's sync code."""

import contextlib
import contextvars
import ctypes
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from agentrl.errors import user_place_in_stack
from agentrl.system.cleanup import at_cleanup
from agentrl.system.timeouts.faults import Aborted
from agentrl.system.timeouts.ticks import ticks

JOIN_SECONDS = 1.0  # for all stopped threads to end. One that is stuck in a call into C can't be ended.

_stopped: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_stopped_lock = threading.Lock()


class UserThread:
    """Runs functions one after another, always on the same thread, as a SQLite connection demands.

    It is a daemon, unlike an executor's threads, so that one which hangs can't keep the program from ending.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="agentrl-user-code", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        """Queues a call, which sees the caller's context variables."""
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        context = contextvars.copy_context()

        def job() -> None:
            try:
                future.set_result(context.run(function))
            except StopIteration as error:  # asyncio's futures refuse to carry it
                future.set_exception(RuntimeError(repr(error)).with_traceback(error.__traceback__))
            except BaseException as error:
                future.set_exception(error)

        self._jobs.put(job)
        return future

    def place(self) -> str:
        """The line of the user's code that the thread has come to."""
        return user_place_in_stack(sys._current_frames().get(self._thread.ident or 0))

    def interrupt(self) -> None:
        """Raises `Aborted` in the call under way."""
        abort_thread(self._thread.ident or 0)

    def stop(self) -> None:
        """Lets the thread end after the calls that it has."""
        self._jobs.put(None)
        with _stopped_lock:
            _stopped.add(self._thread)

    def _serve(self) -> None:
        with contextlib.suppress(Aborted):  # it may arrive just after the call that it was meant for
            for job in iter(self._jobs.get, None):
                job()


def abort_thread(thread_id: int) -> None:
    """Raises `Aborted` in the thread, as soon as it runs Python again. A call into C can't be stopped."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread_id), ctypes.py_object(Aborted))


@at_cleanup
def _join_stopped_threads() -> None:
    with _stopped_lock:
        threads = list(_stopped)
        _stopped.clear()
    for tick in ticks(JOIN_SECONDS):
        running = [thread for thread in threads if thread.is_alive()]
        for thread in running:
            thread.join(tick / len(running))
