"""Notices when a user's code holds the event loop, for instance with `time.sleep` in an `async def`.

No timer of the loop can fire then, so a thread keeps watch. It names the line in a warning, and at the call's time
limit it breaks in. On the main thread it does so with a signal, which also ends a system call such as a sleep. On any
other, a call into C has to return first.
"""

import logging
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from agentrl.errors import user_place_in_stack
from agentrl.system.cleanup import at_cleanup
from agentrl.system.timeouts.faults import Aborted
from agentrl.system.timeouts.threads import abort_thread
from agentrl.system.timeouts.ticks import TICKS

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


@dataclass
class Stretch:
    """A user's code as it runs on the event loop, from one `await` to the next."""

    watch: Watch
    thread_id: int
    began: float
    watched_seconds: float = 0.0  # without the time for which the whole process stood still

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def is_overdue(self) -> bool:
        return self.watched_seconds > self.watch.timeout

    @property
    def takes_signals(self) -> bool:
        return BREAK_SIGNAL is not None and self.thread_id == threading.main_thread().ident


@dataclass
class _Sightings:
    polls: int = 0
    last_at: float = 0.0


_stretches: dict[int, Stretch] = {}  # by the thread that runs the loop
_breaking_in = threading.Lock()  # held from finding a stretch overdue until it has been told


def current_stretch() -> Stretch | None:
    """The user's code that this thread is running, if any."""
    return _stretches.get(threading.get_ident())


def run_watched(watch: Watch, function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs one stretch of a user's code. Past the time limit, `Aborted` is raised in it."""
    _watchdog.start()
    stretch = Stretch(watch, threading.get_ident(), time.monotonic())
    if BREAK_SIGNAL and stretch.takes_signals:
        previous_handler = signal.signal(BREAK_SIGNAL, _on_signal)

    # No context manager, since `Aborted` could strike in its exit and leave the stretch listed.
    try:
        _stretches[stretch.thread_id] = stretch
        return function(*arguments)
    finally:
        _stretches.pop(stretch.thread_id, None)
        if BREAK_SIGNAL and stretch.takes_signals:
            signal.signal(BREAK_SIGNAL, previous_handler or signal.SIG_DFL)
        with _breaking_in:  # an `Aborted` that is under way strikes here, and not later in the event loop
            pass


def _on_signal(number: int, frame: FrameType | None) -> None:
    stretch = current_stretch()
    if stretch and stretch.is_overdue:
        raise Aborted


class _Watchdog:
    """The thread that keeps watch, from the first stretch until the next cleanup."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._lock:
            if self._thread is None:
                self._stopping.clear()
                self._thread = threading.Thread(target=self._keep_watch, name="agentrl-watchdog", daemon=True)
                self._thread.start()

    def stop(self) -> None:
        with self._lock:
            thread, self._thread = self._thread, None
            if thread:
                self._stopping.set()
                thread.join()

    def _keep_watch(self) -> None:
        sightings: dict[str, _Sightings] = {}  # by line
        polled_at = time.monotonic()
        while not self._stopping.wait(POLL_SECONDS):
            previous_poll, polled_at = polled_at, time.monotonic()
            for stretch in list(_stretches.values()):
                tick = max(stretch.watch.timeout / TICKS, POLL_SECONDS)
                stretch.watched_seconds += min(polled_at - previous_poll, stretch.seconds, tick)
                if stretch.seconds > SHORT_SECONDS and not stretch.watch.may_block:
                    _count_sighting(stretch, sightings)
                if stretch.is_overdue:
                    _break_in(stretch)


_watchdog = _Watchdog()
at_cleanup(_watchdog.stop)


def _break_in(stretch: Stretch) -> None:
    with _breaking_in:
        if _stretches.get(stretch.thread_id) is not stretch:
            return
        if sys.platform != "win32" and stretch.takes_signals:
            signal.pthread_kill(stretch.thread_id, signal.SIGURG)
        else:
            abort_thread(stretch.thread_id)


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
