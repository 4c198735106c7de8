"""Ends the threads and processes that start on first use and that all runs in this process share."""

import atexit
import contextlib
import threading
from collections.abc import Callable, Iterator

_lock = threading.Lock()
_open_blocks = 0
_stops: list[Callable[[], None]] = []


def at_cleanup(stop: Callable[[], None]) -> Callable[[], None]:
    """Has `stop` called at every cleanup, on any thread. What it stops must start again on its next use."""
    _stops.append(stop)
    return stop


@contextlib.contextmanager
def cleaning_up() -> Iterator[None]:
    """For a run. Blocks may nest, and overlap on several threads: the last one to end cleans up."""
    global _open_blocks
    with _lock:
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if not _open_blocks:
                _clean_up()


@atexit.register
def _clean_up() -> None:
    with contextlib.ExitStack() as stack:  # so that a second Ctrl-C skips only one of them
        for stop in _stops:
            stack.callback(stop)
