"""The loopback server that agents under training call. A request's key says which episode it belongs to."""

import contextlib
import functools
import secrets
from collections.abc import AsyncIterator, Iterator
from http import HTTPStatus

from aiohttp import web

from agentrl.environment import Endpoint
from agentrl.rollout.agents.session import AgentSession
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.requests import ApiError

MODEL_NAME = "agentrl"  # no real name, since SDKs change their requests for the names that they know
MAX_BODY_BYTES = 32 * 2**20
BACKLOG = 4096  # a whole batch connects at once, perhaps while a forward pass holds the loop


class AgentServer:
    def __init__(self) -> None:
        self.base_url = ""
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

    async def handle(self, request: web.Request) -> web.Response:
        answer = await self._answer(request)
        # Nothing here goes better at a second try, and the SDKs heed this header.
        headers = {} if answer.status == HTTPStatus.OK else {"x-should-retry": "false"}
        return web.Response(status=answer.status, body=answer.body, content_type=answer.content_type, headers=headers)

    async def _answer(self, request: web.Request) -> routes.HttpAnswer:
        session = self._sessions.get(routes.sent_key(request.headers))
        if session is None:
            message = "this key belongs to no running episode. Use the one that the episode was given."
            return routes.refusal(request.path, ApiError(message, HTTPStatus.UNAUTHORIZED, "invalid_api_key"))
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            message = f"a request can have at most {MAX_BODY_BYTES:,} bytes"
            return routes.refusal(request.path, ApiError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE))

        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # OpenAI's and Anthropic's SDKs send it
        complete = functools.partial(session.complete, is_retry=is_retry)
        return await routes.answer(request.method, request.path, body, MODEL_NAME, complete)


@contextlib.asynccontextmanager
async def open_server() -> AsyncIterator[AgentServer]:
    server = AgentServer()
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    app.router.add_route("*", "/{path:.*}", server.handle)

    # A handler is cancelled when its client hangs up, which is how a lost answer is known.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=BACKLOG).start()
        server.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield server
    finally:
        await runner.cleanup()
