"""The loopback server that agents under training call. A request's key says which episode it belongs to."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from aiohttp import web

from agentrl.environment import Endpoint
from agentrl.rollout.agents.session import AgentSession
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion, Listener
from agentrl.system import http_server

MODEL_NAME = "agentrl"  # no real name, since SDKs change their requests for the names that they know
MAX_BODY_BYTES = 32 * 2**20


class _Retried:
    """A session, as it answers a request that its client marks as a second try."""

    def __init__(self, session: AgentSession) -> None:
        self._session = session

    def count_tokens(self, request: ChatRequest) -> int:
        return self._session.count_tokens(request)

    async def complete(self, request: ChatRequest, listener: Listener | None = None) -> list[Completion]:
        return await self._session.complete(request, listener, is_retry=True)


class AgentServer:
    def __init__(self, base_url: str) -> None:
        self.base_url = base_url
        self._sessions: dict[str, AgentSession] = {}  # by key

    @contextlib.contextmanager
    def admitting(self, session: AgentSession) -> Iterator[Endpoint]:
        """An endpoint whose key leads to the session, until the block ends."""
        key = f"sk-{secrets.token_hex(16)}"
        self._sessions[key] = session
        try:
            yield Endpoint(self.base_url, key, MODEL_NAME)
        finally:
            del self._sessions[key]
            session.close()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        answer = await self._answer(request)
        if answer.status != HTTPStatus.OK:
            answer.headers["x-should-retry"] = "false"  # nothing here goes better at a second try, and SDKs heed this
        return answer

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        session = self._sessions.get(routes.sent_key(request.headers))
        if session is None:
            message = "this key belongs to no running episode. Use the one that the episode was given."
            return routes.refusal(request.path, ApiError(message, HTTPStatus.UNAUTHORIZED, "invalid_api_key"))

        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's and Anthropic's SDKs send it
        return await routes.handle(request, MODEL_NAME, _Retried(session) if is_retry else session)


@contextlib.asynccontextmanager
async def open_server() -> AsyncIterator[AgentServer]:
    with http_server.listen() as listener:
        server = AgentServer(f"{http_server.url_of(listener)}/v1")
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", server.handle)
        async with http_server.serving(app, listener):
            yield server
