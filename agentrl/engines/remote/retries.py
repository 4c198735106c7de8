"""The failures of a server that are worth another try, and the rule by which they get one."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from agentrl.errors import RunError

log = logging.getLogger(__name__)

T = TypeVar("T")

BASE_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 30.0
MAX_PAUSE_SECONDS = 10.0  # for a busy server that does not say how long to wait
RATE_WINDOW_SECONDS = 60.0  # providers count requests and tokens by the minute
PATIENCE_SECONDS = 2 * RATE_WINDOW_SECONDS


class TransientError(RunError):
    """A request failed, but another try may succeed."""

    tries = 1  # how many were made, once `RetryRule` has given up


class ServerUnreachable(TransientError):
    """The server is down, or has just been."""


class ServerTimeout(TransientError):
    """The server took a request, and did not answer in time."""


class ServerBusy(TransientError):
    """The server asks for fewer requests. `retry_after` is in seconds, if it says for how long."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class WrongWeights(ServerUnreachable):
    """The server lacks the current weights: it has restarted, or someone else has used it."""


def backoff_seconds(failures: int) -> float:
    """Exponential backoff: how long to wait after this many failed tries."""
    return min(BASE_DELAY_SECONDS * 2**failures, MAX_DELAY_SECONDS)


class RetryRule:
    """Tries requests again. Those to one server share a rule, so that its rate limit holds them all back.

    All of a request's waits for a busy server count as one retry. The server is waited for until it has served nothing
    for `PATIENCE_SECONDS`. From then on each request fails at once, or every episode would wait as long again.

    Args:
        retries: further tries after a failure.
        timeout: of one request. A Retry-After may be as long as this, or as `PATIENCE_SECONDS`.
        concurrency: the most tries in flight, if there is a limit.
    """

    def __init__(self, retries: int, timeout: float, concurrency: int | None = None) -> None:
        self._retries = retries
        self._longest_pause = max(timeout, PATIENCE_SECONDS)
        self._slots = asyncio.Semaphore(concurrency) if concurrency else contextlib.nullcontext()
        self._paused_until = -math.inf
        self._busy_since: float | None = None
        self._has_warned = False

    async def run(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """The result of the first try that succeeds. Raises the last try's error."""
        tries = 0
        failures = 0
        was_busy = False
        while True:
            tries += 1
            try:
                return await self._try(attempt)
            except TransientError as error:
                error.tries = tries
                log.debug("Try %d failed: %s", tries, error)
                if isinstance(error, ServerBusy):
                    was_busy = True
                else:
                    failures += 1
                if failures + was_busy > self._retries:
                    raise
                if isinstance(error, ServerBusy):
                    self._pause_or_raise(error)
                    continue
            await asyncio.sleep(backoff_seconds(failures))

    async def _try(self, attempt: Callable[[], Awaitable[T]]) -> T:
        async with self._slots:
            while (seconds := self._paused_until - monotonic()) > 0:
                await asyncio.sleep(seconds)
            result = await attempt()
        self._busy_since = None
        return result

    def _pause_or_raise(self, error: ServerBusy) -> None:
        if error.retry_after and error.retry_after > self._longest_pause:
            raise ServerBusy(f"{error}. It asks to wait {error.retry_after:.0f} seconds, which is over the time-out")

        now = monotonic()
        if self._busy_since is None or now > self._paused_until + RATE_WINDOW_SECONDS:
            self._busy_since = now
        busy_for = now - self._busy_since
        if busy_for > PATIENCE_SECONDS:
            raise error

        if not self._has_warned:
            self._has_warned = True
            log.warning("%s. Requests will wait whenever it is busy.", error)
        # To wait as long as it has been busy doubles the pause each time, however many requests were turned away.
        seconds = error.retry_after or min(max(busy_for, backoff_seconds(1)), MAX_PAUSE_SECONDS)
        self._paused_until = max(self._paused_until, now + seconds)
