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
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from agentrl.errors import Interrupted

ECHO_SECONDS = 1.0  # `timeout` and the like signal the process and then its group, which is still one request
LOOP_SECONDS = 0.5  # for a running event loop to take the signal between its tasks
STDERR = 2
STOPPING_NOTICE = "Stopping once this step is saved. Send the signal again to stop now.\n"
SIGHUP = getattr(signal, "SIGHUP", None)  # Windows has none


@dataclass
class _StopRequest:
    signal_number: int = 0  # of the first signal
    received_at: float = 0.0
    exiting: bool = False
    is_overdue: bool = False  # the next signal is our own reminder
    open_holds: int = 0


_request = _StopRequest()


def install() -> None:
    """From here on, SIGINT, SIGTERM and SIGHUP raise `Interrupted`, a SystemExit, in the main thread."""
    _request.exiting = False
    signal.signal(signal.SIGINT, _handle)
    signal.signal(signal.SIGTERM, _handle)
    if SIGHUP and signal.getsignal(SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(SIGHUP, _handle)


def ending() -> None:
    """The command is over, so a first signal has nothing left to unwind but Python's own exit."""
    _request.exiting = True


@contextlib.contextmanager
def held() -> Iterator[None]:
    """A first signal takes effect only at the end of the block."""
    _request.open_holds += 1
    try:
        yield
    finally:
        _request.open_holds -= 1
    if _request.signal_number and not _request.open_holds:
        _exit()


def requested() -> int:
    """The number of the signal that has asked to stop, or 0."""
    return _request.signal_number


def _handle(number: int, frame: FrameType | None) -> None:
    if number == SIGHUP and _terminal_is_gone():
        os.dup2(os.open(os.devnull, os.O_WRONLY), STDERR)  # or the next write to it would raise

    if _request.is_overdue:
        _request.is_overdue = False
        if not _in_event_loop(frame):
            _exit_once()
        return

    if _request.signal_number:
        is_echo = time.monotonic() - _request.received_at <= ECHO_SECONDS
        if number != SIGHUP and not is_echo:
            _exit()
        return

    _request.signal_number = number
    _request.received_at = time.monotonic()
    if _request.open_holds:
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
    _thread.start_new_thread(_remind_if_blocked, (number,))  # `threading` takes locks, which a handler must not


def _remind_if_blocked(number: int) -> None:
    """If the loop is held up, as by a long forward pass, the signal strikes wherever the main thread is."""
    time.sleep(LOOP_SECONDS)
    if _request.exiting:
        return
    _request.is_overdue = True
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
    if not _request.exiting and not _request.open_holds:  # the end of a hold exits by itself
        _exit()


def _exit() -> None:
    _request.exiting = True
    logging.getLogger("asyncio").disabled = True  # it would report each episode that this cuts short
    raise Interrupted(128 + _request.signal_number)
