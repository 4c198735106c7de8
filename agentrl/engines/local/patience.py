"""Decides when tools are too slow to wait for.

A run repeats bit for bit only while its batches don't depend on timing, and for that sampling must wait for the tools.
A busy machine makes any tool slow by the clock, and must not end that. So waiting counts only while the run's processes
and threads sleep, or by the CPU time that its other processes get.
"""

import contextlib
import threading
from typing import NamedTuple

import psutil

POLLS_PER_LOOK = 40  # counted and not timed, since a loop that is blocked or starved is not idle
PATIENCE_SECONDS = 2.0
FORGIVEN_SHARE = 0.1  # of the time spent sampling
COMPUTING_WEIGHT = 0.2  # less than sleep, since even quick tools compute for seconds as their processes start


class Patience:
    """Adds up the time that sampling loses to tools. A wait of less than two looks costs nothing."""

    def __init__(self, poll_seconds: float) -> None:
        self._look_seconds = POLLS_PER_LOOK * poll_seconds
        self._lost_seconds = 0.0
        self._polls = 0
        self._last_look: _Activity | None = None

    @property
    def is_used_up(self) -> bool:
        """Whether waiting has cost too much."""
        return self._lost_seconds > PATIENCE_SECONDS

    def waited(self) -> None:
        """Notes one more poll at which there was something to sample, and an episode was still away."""
        self._polls += 1
        if self._polls % POLLS_PER_LOOK:
            return
        before, now = self._last_look, _look()
        self._last_look = now
        if before is None:
            return
        if before.wants_cpu or now.wants_cpu:
            computed = min(max(now.cpu_seconds - before.cpu_seconds, 0.0), self._look_seconds)
            self._lost_seconds += COMPUTING_WEIGHT * computed
        else:
            self._lost_seconds += self._look_seconds

    def sampled(self, seconds: float) -> None:
        """Notes a decode step, which ends the wait."""
        self._lost_seconds = max(self._lost_seconds - FORGIVEN_SHARE * seconds, 0.0)
        self._polls = 0
        self._last_look = None


class _Activity(NamedTuple):
    wants_cpu: bool  # whether any child process or other thread runs, or waits for a core or a disk
    cpu_seconds: float  # of all child processes so far


def _look() -> _Activity:
    own = psutil.Process()
    times = own.cpu_times()
    cpu_seconds = times.children_user + times.children_system  # of those that have ended
    threads = [thread.native_id for thread in threading.enumerate() if thread is not threading.current_thread()]
    for child in own.children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has just ended
            cpu_seconds += sum(child.cpu_times()[:4])
            threads += [thread.id for thread in child.threads()]
    # Only Linux tells a thread that sleeps from one that waits for a core.
    return _Activity(psutil.LINUX and any(map(_wants_cpu, filter(None, threads))), cpu_seconds)


def _wants_cpu(thread_id: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(thread_id).status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
    return False
