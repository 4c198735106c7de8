"""A signal to stop unwinds the program from wherever it is, but for blocks that must not be left half done."""

import contextlib
import logging
import os
import signal
import stat
from collections.abc import Iterator

_received: list[int] = []
_holding: list[None] = []


def _leave() -> None:
    logging.getLogger("asyncio").disabled = True  # it would report each episode that this cuts short
    raise SystemExit(128 + _received[0])


def _handle(number: int, frame: object) -> None:
    _received.append(number)
    if number == signal.SIGHUP and not os.isatty(2) and stat.S_ISCHR(os.fstat(2).st_mode):
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # the terminal is gone, and a write to it would raise
    if not _holding or (len(_received) > 1 and number != signal.SIGHUP):
        _leave()
    os.write(2, b"Stopping once this step is saved. Send the signal again to stop now.\n")  # print is not re-entrant


def install() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _handle)


@contextlib.contextmanager
def held() -> Iterator[None]:
    """A first signal takes effect only at the end of the block."""
    _holding.append(None)
    try:
        yield
    finally:
        _holding.pop()
    if _received and not _holding:
        _leave()
