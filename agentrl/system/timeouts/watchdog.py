"""Notices when a user's code holds the event loop, for instance with `time.sleep` in an `async def`.

No timer of the loop can fire then, so a thread keeps watch. It names the line in a warning, and at the call's time
limit it breaks in with a signal.
"""

import contextlib
import functools
import logging
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType

from agentrl.errors import user_place_in_stack
from agentrl.system.timeouts.faults import Aborted

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
SHORT_SECONDS = 0.05  # a stretch that is shorter than this is ordinary work
WARN_AFTER_POLLS = 5  # that find the same line blocking, in one long stretch or in several
FORGET_AFTER_SECONDS = 5.0  # so that rare pauses, such as the garbage collector's, never add up to a warning

# Programs hardly use this signal, and it does nothing where no handler is installed. Windows has none like it.
BREAK_SIGNAL = getattr(signal, "SIGURG", None)


@dataclass(frozen=True)
class Watch:
    """The terms on which a call is watched."""

    what: str  # such as "step()"
    timeout: float
    may_block: bool


@dataclass(frozen=True)
class Stretch:
    """A user's code as it runs on the event loop, from one `await` to the next."""

    watch: Watch
    thread_id: int
    began: float

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began


@dataclass
class _Sightings:
    polls: int = 0
    last_at: float = 0.0


_stretches: dict[int, Stretch] = {}  # by the thread that runs the loop


def current_stretch() -> Stretch | None:
    """The user's code that this thread is running, if any."""
    return _stretches.get(threading.get_ident())


@contextlib.contextmanager
def watching(watch: Watch) -> Iterator[None]:
    """For a block that runs a user's code on the event loop. Past the time limit, `Aborted` is raised in it."""
    thread_id = threading.get_ident()
    _start_watchdog()
    if thread_id == threading.main_thread().ident:
        _install_handler()

    _stretches[thread_id] = Stretch(watch, thread_id, time.monotonic())
    try:
        yield
    finally:
        _stretches.pop(thread_id, None)


@functools.cache
def _start_watchdog() -> None:
    threading.Thread(target=_keep_watch, name="agentrl-watchdog", daemon=True).start()


@functools.cache
def _install_handler() -> None:
    if BREAK_SIGNAL:
        signal.signal(BREAK_SIGNAL, _break_in)


def _break_in(number: int, frame: FrameType | None) -> None:
    stretch = current_stretch()
    if stretch and stretch.seconds > stretch.watch.timeout:
        raise Aborted


def _keep_watch() -> None:
    sightings: dict[str, _Sightings] = {}  # by line
    while True:
        time.sleep(POLL_SECONDS)
        for stretch in list(_stretches.values()):
            if stretch.seconds > SHORT_SECONDS and not stretch.watch.may_block:
                _count_sighting(stretch, sightings)
            is_on_main_thread = stretch.thread_id == threading.main_thread().ident
            is_overdue = stretch.seconds > stretch.watch.timeout
            if sys.platform != "win32" and is_overdue and is_on_main_thread and BREAK_SIGNAL:
                signal.pthread_kill(stretch.thread_id, BREAK_SIGNAL)


def _count_sighting(stretch: Stretch, sightings: dict[str, _Sightings]) -> None:
    """Warns once of each line."""
    place = user_place_in_stack(sys._current_frames().get(stretch.thread_id))
    seen = sightings.setdefault(place, _Sightings())
    if not place or seen.polls == WARN_AFTER_POLLS:
        return

    now = time.monotonic()
    if now - seen.last_at > FORGET_AFTER_SECONDS:
        seen.polls = 0
    seen.polls += 1
    seen.last_at = now
    if seen.polls == WARN_AFTER_POLLS:
        log.warning(
            "%s blocks the event loop at %s, so every other episode waits. Await that work, as with "
            "asyncio.to_thread, or make it a plain def, which runs in a thread.",
            stretch.watch.what,
            place,
        )
