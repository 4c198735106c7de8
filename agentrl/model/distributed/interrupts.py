"""Signals to stop. One unwinds the program from wherever it is, except in blocks that must not be left half done."""

import _thread
import asyncio
import contextlib
import inspect
import logging
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from agentrl.errors import Interrupted
from agentrl.system.timeouts.ticks import ticks

T = TypeVar("T")

ECHO_SECONDS = 1.0  # `timeout` and the like signal the process and then its group, which is still one request
LOOP_SECONDS = 0.5  # for a running event loop to take the signal between its tasks
STDERR = 2
STOPPING_NOTICE = "Stopping once this step is saved. Send the signal again to stop now.\n"
SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none


@dataclass
class StopRequest:
    """Whether the work of one thread has been asked to stop, and how far that has come."""

    signal_number: int = 0  # of the first signal
    received_at: float = 0.0
    exiting: bool = False
    is_overdue: bool = False  # the next signal is our own reminder
    open_holds: int = 0
    loop: asyncio.AbstractEventLoop | None = None  # the latest that `run` has made

    def make(self, signal_number: int) -> None:
        """Asks from another thread, since signals reach only the main one. The work stops between its tasks."""
        self.signal_number = signal_number
        if self.loop:
            with contextlib.suppress(RuntimeError):  # the loop has ended
                self.loop.call_soon_threadsafe(_exit_once)


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.request = StopRequest()


_this_thread = _ThisThread()


def heed(request: StopRequest) -> None:
    """This thread's work stops when another thread makes the request."""
    _this_thread.request = request


def run(work: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, in a loop that a `StopRequest` can reach."""

    async def stoppable() -> T:
        request = _this_thread.request
        request.loop = asyncio.get_running_loop()
        if request.signal_number:
            work.close()
            _exit()
        return await work

    return asyncio.run(stoppable())


def install() -> None:
    """From here on, SIGINT, SIGTERM and SIGHUP raise `Interrupted`, a SystemExit, in the main thread."""
    _this_thread.request.exiting = False
    signal.signal(signal.SIGINT, _handle)
    signal.signal(signal.SIGTERM, _handle)
    if SIGHUP and signal.getsignal(SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(SIGHUP, _handle)


def ending() -> None:
    """The command is over, so a first signal has nothing left to unwind but Python's own exit."""
    _this_thread.request.exiting = True


@contextlib.contextmanager
def held() -> Iterator[None]:
    """A first signal takes effect only at the end of the block."""
    request = _this_thread.request
    request.open_holds += 1
    try:
        yield
    finally:
        request.open_holds -= 1
    if request.signal_number and not request.open_holds:
        _exit()


def requested() -> int:
    """The number of the signal that has asked to stop, or 0."""
    return _this_thread.request.signal_number


def _handle(number: int, frame: FrameType | None) -> None:
    request = _this_thread.request
    if number == SIGHUP and _terminal_is_gone():
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR)  # or the next write to it would raise

    if request.is_overdue:
        request.is_overdue = False
        if not _in_event_loop(frame):
            _exit_once()
        return

    if request.signal_number:
        is_echo = time.monotonic() - request.received_at <= ECHO_SECONDS
        if number != SIGHUP and not is_echo:
            _exit()
        return

    request.signal_number = number
    request.received_at = time.monotonic()
    if request.open_holds:
        # Not print, which is not re-entrant.
        os.write(STDERR, STOPPING_NOTICE.encode())
        return
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        _exit_once()
        return
    # Between tasks, the exception cuts no clean-up short, such as an environment's `close`.
    loop.call_soon_threadsafe(_exit_once)
    _thread.start_new_thread(_remind_if_blocked, (request, number))  # `threading` takes locks, which a handler must not


def _remind_if_blocked(request: StopRequest, number: int) -> None:
    """If the loop is held up, as by a long forward pass, the signal strikes wherever the main thread is."""
    for tick in ticks(LOOP_SECONDS):
        time.sleep(tick)
    if request.exiting:
        return
    request.is_overdue = True
    if sys.platform == "win32":
        _thread.interrupt_main(signal.Signals(number))
    else:
        signal.pthread_kill(threading.main_thread().ident or 0, number)  # this also ends a blocking system call


def _terminal_is_gone() -> bool:
    return not os.isatty(STDERR) and stat.S_ISCHR(os.fstat(STDERR).st_mode)


def _in_event_loop(frame: FrameType | None) -> bool:
    """Whether asyncio's own code is running. An exception there can lose a task, for which it then waits forever."""
    while frame:
        if frame.f_globals.get("__name__", "").startswith("asyncio."):
            return True
        if frame.f_code.co_flags & inspect.CO_COROUTINE:
            return False
        frame = frame.f_back
    return False


def _exit_once() -> None:
    request = _this_thread.request
    if not request.exiting and not request.open_holds:  # the end of a hold exits by itself
        _exit()


def _exit() -> None:
    request = _this_thread.request
    request.exiting = True
    logging.getLogger("asyncio").disabled = True  # it would report each episode that this cuts short
    raise Interrupted(128 + request.signal_number)
