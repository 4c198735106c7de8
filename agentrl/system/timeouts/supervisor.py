"""Calls a user's functions, sync or async, under a time limit."""

import asyncio
import contextlib
import contextvars
import inspect
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentrl.errors import Interrupted
from agentrl.system.timeouts.coroutines import WatchedCoroutine, watch_users_tasks
from agentrl.system.timeouts.faults import Aborted, CallFault, CallTimeout
from agentrl.system.timeouts.threads import UserThread
from agentrl.system.timeouts.ticks import ticks
from agentrl.system.timeouts.watchdog import Watch

GRACE_SECONDS = 1.0  # for a call that was told to stop, to run its `finally` blocks


@dataclass
class _Call:
    what: str
    function: Callable[[], Any]
    in_thread: bool
    over: asyncio.Future[None] = field(default_factory=asyncio.Future)
    result: Any = None
    error: BaseException | None = None
    coroutine: WatchedCoroutine | None = None  # once it has begun
    thread_job: Future[Any] | None = None


class _SupervisedTask(asyncio.Task[None]):
    """A task that `asyncio.run` can't cancel as it shuts down, as after Ctrl-C. So it can still clean up."""

    def cancel(self, msg: Any = None) -> bool:
        return self.get_loop().is_running() and super().cancel(msg)


class Supervisor:
    """Makes calls of a user's code, one at a time, until `stop`.

    All async calls run in one task, and all sync calls in one thread. Many resources, such as an MCP session or a
    SQLite connection, must be used and closed where they were opened.
    """

    def __init__(self, timeout: float, may_block: bool = False) -> None:
        self.has_left_a_thread = False  # so that later sync calls run on another than the earlier ones
        self._timeout = timeout
        self._may_block = may_block  # the event loop, without a warning
        self._context = contextvars.copy_context()
        self._calls: asyncio.Queue[_Call | None] = asyncio.Queue()
        self._task: _SupervisedTask | None = None
        self._thread: UserThread | None = None
        self._latest: _Call | None = None

    async def call(
        self,
        what: str,
        function: Callable[..., Any],
        *arguments: Any,
        on_loop: bool = False,
        must_finish: bool = False,
        may_wait: bool = False,
    ) -> Any:
        """The function's result. Raises what it raises, or a `CallFault` if it hangs or exits.

        `what` names the call in messages. A sync function runs in the thread, unless it must stay `on_loop`. A call
        that `must_finish` goes on when the caller is cancelled. For one that `may_wait`, the time limit applies only
        to blocking the loop.
        """
        in_thread = not on_loop and not inspect.iscoroutinefunction(function)
        call = _Call(what, partial(function, *arguments), in_thread)
        self._latest = call
        self._submit(call)
        try:
            if may_wait:
                await asyncio.wait([call.over])
            await _wait(call.over, self._timeout, shielded=must_finish)
            if not call.over.done():
                raise CallTimeout(what, self._timeout, self.place())
        finally:
            if not call.over.done():
                await self._abort(call)

        if isinstance(call.error, Exception):
            raise call.error
        if call.error:  # such as a CancelledError of its own, which must not pass for ours
            raise CallFault(f"{what} raised {type(call.error).__name__}.") from call.error
        return call.result

    def place(self) -> str:
        """The line of the user's code at which the call under way stands."""
        call = self._latest
        if call is None or call.coroutine is None:
            return ""
        if self._thread and call.thread_job and not call.thread_job.done():
            return self._thread.place()
        return call.coroutine.place()

    def stop(self) -> None:
        """Lets the task and the thread end."""
        self._calls.put_nowait(None)
        self._retire_thread()

    def _submit(self, call: _Call) -> None:
        if self._task is None or self._task.done():  # a signal may have ended it
            loop = asyncio.get_running_loop()
            watch_users_tasks(loop)
            self._task = _SupervisedTask(self._serve(), loop=loop, context=self._context)
        self._calls.put_nowait(call)

    async def _serve(self) -> None:
        while True:
            with contextlib.suppress(asyncio.CancelledError):  # it came too late for the call that it was meant for
                call = await self._calls.get()
                if call is None:
                    return
                if not call.over.done():
                    await self._run(call)
            while self._task and self._task.uncancel():  # or asyncio.timeout would misjudge in later calls
                pass

    async def _run(self, call: _Call) -> None:
        call.coroutine = WatchedCoroutine(self._invoke(call), Watch(call.what, self._timeout, self._may_block))
        try:
            call.result = await call.coroutine
        except BaseException as error:
            call.error = error
            if isinstance(error, Interrupted | KeyboardInterrupt):
                raise
        finally:
            call.over.set_result(None)

    async def _invoke(self, call: _Call) -> Any:
        if call.in_thread:
            self._thread = self._thread or UserThread()
            call.thread_job = self._thread.submit(call.function)
            result = await asyncio.wrap_future(call.thread_job)
        else:
            result = call.function()
        if inspect.isawaitable(result):
            result = await result
        return result

    async def _abort(self, call: _Call) -> None:
        """Tells the call to stop. If it does not, leaves it behind, so that the next call can run."""
        if call.coroutine is None or self._task is None:
            call.over.set_result(None)  # it has not begun, and now never will
            return

        job = call.thread_job
        was_in_thread = job is not None and not job.done()
        if self._thread and was_in_thread:
            self._thread.interrupt()
        else:
            self._task.cancel()

        try:
            await _wait(call.over, min(GRACE_SECONDS, self._timeout), shielded=True)
        finally:
            if job and was_in_thread and not (job.done() and isinstance(job.exception(), Aborted)):
                self._retire_thread()  # it is stuck, or the interruption is still to strike it
                self.has_left_a_thread = True
            if not call.over.done():
                call.coroutine.give_up()
                self._task.cancel()

    def _retire_thread(self) -> None:
        if self._thread:
            self._thread.stop()
            self._thread = None


async def _wait(future: asyncio.Future[None], seconds: float, shielded: bool) -> None:
    """Waits for the future, at most `seconds`. If `shielded`, a cancellation takes effect only afterwards."""
    cancellation = None
    for tick in ticks(seconds):
        if future.done():
            break
        try:
            await asyncio.wait([future], timeout=tick)
        except asyncio.CancelledError as error:
            if not shielded:
                raise
            cancellation = error
    if cancellation:
        raise cancellation
