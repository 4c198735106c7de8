"""What the server holds for each client, and when it lets go. Only the event loop's thread comes here.

A client has one session. The ids of its models (SESSION:train:N) and samplers (SESSION:sample:N) start with the
session's id.
"""

import time
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from agentrl.api.policy import LoraPolicy
from agentrl.api.tinker_server.errors import HttpError
from agentrl.api.tinker_server.settings import Limits
from agentrl.episode import Json
from agentrl.errors import InputError


@dataclass
class ClientModel:
    """An adapter that a client trains. The worker fills in `policy`, before any work that uses it."""

    creation: Future[Json] = field(default_factory=Future)  # the result of the work that makes the policy
    policy: LoraPolicy | None = None
    rank: int = 0  # of the policy

    def require_policy(self) -> LoraPolicy:
        """The policy, or an InputError if there is none."""
        if self.policy is None:
            raise InputError("this model could not be created")
        return self.policy

    def failed(self) -> bool:
        """Whether its creation has ended without a policy."""
        return self.creation.done() and self.policy is None


@dataclass
class ClientSampler:
    """The weights that a sampling client samples from."""

    folder: Path | None  # a scratch folder of its own, or None for the base model
    path: str | None = None  # the tinker:// path that they were copied from


@dataclass
class ClientSession:
    """All that belongs to one client."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    last_seen: float = field(default_factory=time.monotonic)
    models: dict[str, ClientModel] = field(default_factory=dict)
    samplers: dict[str, ClientSampler] = field(default_factory=dict)  # the least recently used first
    request_ids: dict[tuple[str, Hashable], str] = field(default_factory=dict)  # by model and key. They outlive results


@dataclass
class _TrackedResult:
    session: ClientSession
    future: Future[Json]
    finished_at: float | None = None  # when a sweep first saw it done


class SessionRegistry:
    """The sessions of all clients, and the results of their requests.

    `free_sampler` is called with each sampler that is dropped, to delete its folder.
    """

    def __init__(self, limits: Limits, free_sampler: Callable[[ClientSampler], None]) -> None:
        self._limits = limits
        self._free_sampler = free_sampler
        self._sessions: dict[str, ClientSession] = {}
        self._results: dict[str, _TrackedResult] = {}

    def open(self) -> ClientSession:
        """Start a session for a new client."""
        if len(self._sessions) >= self._limits.sessions:
            raise InputError(f"the server has {len(self._sessions)} clients. See --limits.sessions.")
        session = ClientSession()
        self._sessions[session.id] = session
        return session

    def get(self, any_id: str) -> ClientSession:
        """A session, by its own id or that of one of its models or samplers. This counts as a sign of life."""
        session_id = any_id.partition(":")[0]
        session = self._sessions.get(session_id)
        if session is None:
            message = "the session is unknown: it was idle, or the server restarted. Start a new client."
            raise HttpError(HTTPStatus.NOT_FOUND, message)
        session.last_seen = time.monotonic()
        return session

    def close(self, session: ClientSession) -> None:
        """Forget a session, and free its models and samplers."""
        del self._sessions[session.id]
        for sampler in session.samplers.values():
            self._free_sampler(sampler)
        session.models.clear()

    def model(self, model_id: str) -> ClientModel:
        """A model by its id."""
        models = self.get(model_id).models
        if model_id not in models:
            raise HttpError(HTTPStatus.NOT_FOUND, "the model is unknown")
        return models[model_id]

    def require_room_for_model(self) -> None:
        """Raise an InputError if the server holds as many adapters as it may."""
        count = 0
        for session in self._sessions.values():
            count += sum(not model.failed() for model in session.models.values())
        if count >= self._limits.adapters:
            raise InputError(
                f"the server holds {count} adapters. Those of idle clients go in time. See --limits.adapters."
            )

    def sampler(self, sampler_id: str) -> ClientSampler:
        """A sampler by its id. It becomes the most recently used one."""
        samplers = self.get(sampler_id).samplers
        if sampler_id not in samplers:
            message = "the sampling client is unknown, or gave way to newer ones. See --limits.samplers."
            raise HttpError(HTTPStatus.NOT_FOUND, message)
        sampler = samplers.pop(sampler_id)
        samplers[sampler_id] = sampler
        return sampler

    def add_sampler(self, sampler_id: str, sampler: ClientSampler) -> None:
        """Add a sampler. It replaces one of the same id or, at the limit, the least recently used one."""
        samplers = self.get(sampler_id).samplers
        if sampler_id in samplers:
            self._free_sampler(samplers.pop(sampler_id))
        elif len(samplers) >= self._limits.samplers:
            oldest_id = next(iter(samplers))
            self._free_sampler(samplers.pop(oldest_id))
        samplers[sampler_id] = sampler

    def start_model_request(self, model_id: str, key: Hashable | None, start: Callable[[], Future[Json]]) -> str:
        """Call `start`, and return the id under which its result can be fetched.

        A request that is sent again has the same `key`, and only gets the same id. That holds even once the result is
        freed, so a late retry never applies a gradient twice. A request without a key always starts.
        """
        session = self.get(model_id)
        if key is not None and (model_id, key) in session.request_ids:
            return session.request_ids[model_id, key]

        request_id = uuid.uuid4().hex
        self._results[request_id] = _TrackedResult(session, start())
        if key is not None:
            session.request_ids[model_id, key] = request_id
        return request_id

    def start_sample_request(self, sampler_id: str, seq_id: int | None, start: Callable[[], Future[Json]]) -> str:
        """Like `start_model_request`, but sampling changes nothing, so it may run again once its result is freed."""
        session = self.get(sampler_id)
        request_id = uuid.uuid4().hex if seq_id is None else f"{sampler_id}:{seq_id}"
        if request_id not in self._results:
            self._results[request_id] = _TrackedResult(session, start())
        return request_id

    def result(self, request_id: str) -> Future[Json]:
        """The future result of a request. Asking for it counts as a sign of life."""
        tracked = self._results.get(request_id)
        if tracked is None:
            message = "the request is unknown: its result was freed, or the server restarted"
            raise HttpError(HTTPStatus.NOT_FOUND, message)
        tracked.session.last_seen = time.monotonic()
        return tracked.future

    def sweep(self) -> None:
        """Free old results and idle sessions."""
        now = time.monotonic()
        for request_id, tracked in list(self._results.items()):
            if not tracked.future.done():
                tracked.session.last_seen = now  # a client that waits for the server is not idle
            elif tracked.finished_at is None:
                tracked.finished_at = now
            elif now - tracked.finished_at > self._limits.result_seconds:
                del self._results[request_id]

        for session in list(self._sessions.values()):
            if now - session.last_seen > self._limits.idle_seconds:
                self.close(session)
