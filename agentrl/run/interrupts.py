"""SIGINT and SIGTERM unwind the program from wherever it is, but for blocks that must not be left half done."""

import contextlib
import logging
import os
import signal
from collections.abc import Iterator

_received: list[int] = []
_holding: list[None] = []


def _leave() -> None:
    logging.getLogger("asyncio").disabled = True  # it would report each episode that this cuts short
    raise SystemExit(128 + _received[0])


def _handle(number: int, frame: object) -> None:
    _received.append(number)
    if not _holding or len(_received) > 1:
        _leave()
    os.write(2, b"Stopping once this step is saved. Send the signal again to stop now.\n")  # print is not re-entrant


def install() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _handle)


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
