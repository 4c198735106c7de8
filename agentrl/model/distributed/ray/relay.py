"""The actor between the user's command and the workers. Output and exits go one way, the job and signals the other."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Literal, NamedTuple

from agentrl.errors import InputError, RankLost, RunError
from agentrl.model.distributed.ray.job import Job

POLL_SECONDS = 0.2  # between the calls of each worker, and of the user's command
GRACE_SECONDS = 30.0  # for the other ranks to end by themselves once one has failed, as under torchrun
# A rank stops at SIGHUP as at the other signals, but never takes it for a second request, to stop without saving.
# That matters where a scheduler signals the ranks as well as the user's command.
SIGHUP = 1
SIGKILL = 9
SIGNALLED = 128  # a rank that a signal has stopped exits with this plus the signal's number


class Line(NamedTuple):
    rank: int
    stream: Literal["stdout", "stderr"]
    text: str  # with its newline


@dataclass(frozen=True)
class RankExit:
    rank: int
    status: int  # negative if a signal killed the process
    error: InputError | RunError | None = None

    @property
    def was_killed(self) -> bool:
        return self.status < 0 or self.status > SIGNALLED

    @property
    def own_error(self) -> InputError | RunError | None:
        """Why the rank failed, unless it was killed or only followed another."""
        if self.error:
            return None if isinstance(self.error, RankLost) else self.error
        if not self.status or self.was_killed:
            return None
        return RunError(f"rank {self.rank} exited with status {self.status}. Its output is above.")


@dataclass(frozen=True)
class Progress:
    """Where the job stands."""

    lines: list[Line]  # since the last call
    restarts: int
    has_running_ranks: bool
    exits: list[RankExit]  # since the last start, in the order in which they came


class Relay:
    """Ray Train starts all workers again after it has lost one. This actor lives through that."""

    def __init__(self) -> None:
        self._job: Job | None = None
        self._lines: list[Line] = []
        self._is_stopping = False
        self._starts = 0
        self._running: set[int] = set()
        self._exits: list[RankExit] = []
        self._failed_at: float | None = None

    def submit(self, job: Job) -> None:
        """Not part of the constructor, whose arguments Ray keeps in its database: the job holds the user's keys."""
        self._job = job

    def progress(self, is_stopping: bool) -> Progress:
        """For the user's command, which also tells whether a signal has asked it to stop."""
        self._is_stopping = is_stopping
        lines = self._lines
        self._lines = []
        return Progress(lines, max(0, self._starts - 1), bool(self._running), self._exits)

    def begin(self) -> None:
        """The first worker calls this before any joins."""
        self._starts += 1
        self._running = set()
        self._exits = []
        self._failed_at = None

    def join(self, rank: int) -> Job | None:
        """What the rank is to run, or None if the user has asked to stop."""
        assert self._job
        if self._is_stopping:
            return None
        self._running.add(rank)
        if self._starts == 1:
            return self._job
        return dataclasses.replace(self._job, recipe=self._job.recipe | {"resume": True})

    def exchange(self, lines: list[Line]) -> int:
        """Takes a rank's output. Returns the number of the signal that is due to the rank, or 0."""
        self._lines += lines
        if self._failed_at is not None and time.monotonic() - self._failed_at > GRACE_SECONDS:
            return SIGKILL  # it may be waiting for a rank that never joined
        return SIGHUP if self._is_stopping else 0

    def leave(self, ended: RankExit) -> bool:
        """Takes note of a rank's end. Returns whether the run should start again: an error would only come back."""
        self._running.discard(ended.rank)
        self._exits.append(ended)
        if ended.status and self._failed_at is None:
            self._failed_at = time.monotonic()
        has_failure = any(other.own_error for other in self._exits)
        return ended.was_killed and not has_failure and not self._is_stopping


def cause_of_failure(exits: list[RankExit]) -> InputError | RunError | None:
    """The one error to tell the user of, or None if no rank failed. Most ranks only follow another."""
    for ended in exits:
        if ended.own_error:
            return ended.own_error
    return next((ended.error for ended in exits if ended.error), None)
