"""What the server holds for each client, and when it lets go. Only the event loop's thread comes here."""

import time
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path

from agentrl.api.policy import LoraPolicy
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.service.settings import Limits
from agentrl.service.worker import Refused


@dataclass
class Adapter:
    """Filled in by the worker, before the jobs that use it."""

    made: Future[Json]
    policy: LoraPolicy | None = None

    def ready(self) -> LoraPolicy:
        if not self.policy:
            raise InputError("this model could not be created")
        return self.policy

    def failed(self) -> bool:
        return self.made.done() and not self.policy


@dataclass
class Weights:
    """A sampling client's."""

    folder: Path | None  # None: the base model
    path: str | None = None


@dataclass
class Session:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    seen: float = field(default_factory=time.monotonic)
    adapters: dict[str, Adapter] = field(default_factory=dict)
    samplers: dict[str, Weights] = field(default_factory=dict)  # the longest unused first
    applied: dict[Hashable, str] = field(default_factory=dict)  # request ids, which outlive their results


@dataclass
class _Result:
    session: Session
    future: Future[Json]
    finished: float | None = None


class Sessions:
    def __init__(self, limits: Limits, free: Callable[[Weights], None]) -> None:
        self._limits, self._free = limits, free
        self._sessions: dict[str, Session] = {}
        self._results: dict[str, _Result] = {}

    def open(self) -> Session:
        if len(self._sessions) >= self._limits.sessions:
            raise InputError(f"the server has {len(self._sessions)} clients. See --limits.sessions.")
        session = Session()
        return self._sessions.setdefault(session.id, session)

    def of(self, name: str) -> Session:
        """By its own id, or that of one of its models or samplers."""
        if not (session := self._sessions.get(name.partition(":")[0])):
            raise Refused(404, "the session is unknown: it was idle, or the server restarted. Start a new client.")
        session.seen = time.monotonic()
        return session

    def adapter(self, name: str) -> Adapter:
        if name not in (adapters := self.of(name).adapters):
            raise Refused(404, "the model is unknown")
        return adapters[name]

    def require_room(self) -> None:
        count = sum(not a.failed() for session in self._sessions.values() for a in session.adapters.values())
        if count >= self._limits.adapters:
            raise InputError(
                f"the server holds {count} adapters. Those of idle clients go in time. See --limits.adapters."
            )

    def sampler(self, name: str) -> Weights:
        if name not in (samplers := self.of(name).samplers):
            raise Refused(404, "the sampling client is unknown, or gave way to newer ones. See --limits.samplers.")
        return samplers.setdefault(name, samplers.pop(name))

    def add_sampler(self, name: str, weights: Weights) -> None:
        samplers = self.of(name).samplers
        if name in samplers or len(samplers) >= self._limits.samplers:
            self._free(samplers.pop(name if name in samplers else next(iter(samplers))))
        samplers[name] = weights

    def once(self, name: str, key: Hashable | None, start: Callable[[], Future[Json]], lasting: bool = True) -> str:
        """The request's id. One that is sent again is not started again: if `lasting`, not even once it is freed."""
        session = self.of(name)
        if key is not None and (name, key) in session.applied:
            return session.applied[name, key]
        request = uuid.uuid4().hex if lasting or key is None else f"{name}:{key}"
        if request not in self._results:
            self._results[request] = _Result(session, start())
        if lasting and key is not None:
            session.applied[name, key] = request
        return request

    def result(self, request: str) -> Future[Json]:
        if not (result := self._results.get(request)):
            raise Refused(404, "the request is unknown: its result was freed, or the server restarted")
        result.session.seen = time.monotonic()
        return result.future

    def close(self, session: Session) -> None:
        for weights in self._sessions.pop(session.id).samplers.values():
            self._free(weights)
        session.adapters.clear()

    def sweep(self) -> None:
        now = time.monotonic()
        for request, result in list(self._results.items()):
            if not result.future.done():
                result.session.seen = now
            elif result.finished is None:
                result.finished = now
            elif now - result.finished > self._limits.result_seconds:
                del self._results[request]
        for session in list(self._sessions.values()):
            if now - session.seen > self._limits.idle_seconds:
                self.close(session)
