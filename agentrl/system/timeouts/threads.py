"""A thread for a user's sync code."""

import contextlib
import contextvars
import ctypes
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from agentrl.errors import user_place_in_stack
from agentrl.system.timeouts.faults import Aborted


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
        """Raises `Aborted` in the thread, as soon as it runs Python again. A call into C can't be stopped."""
        thread_id = ctypes.c_ulong(self._thread.ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Aborted))

    def stop(self) -> None:
        """Lets the thread end after the calls that it has."""
        self._jobs.put(None)

    def _serve(self) -> None:
        with contextlib.suppress(Aborted):  # it may arrive just after the call that it was meant for
            for job in iter(self._jobs.get, None):
                job()
