"""The web application: the key check in front of every route, the form of errors, and the freeing of what is idle."""

import asyncio
import hmac
from collections.abc import AsyncIterator
from http import HTTPStatus

from aiohttp import web
from aiohttp.typedefs import Handler

from agentrl.api.tinker_server.chat import ChatRoutes
from agentrl.api.tinker_server.errors import HttpError
from agentrl.api.tinker_server.operations import TinkerService
from agentrl.api.tinker_server.routes import TinkerRoutes
from agentrl.api.tinker_server.sessions import SessionRegistry
from agentrl.api.tinker_server.settings import Limits
from agentrl.errors import InputError
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.requests import ApiError

MAX_SWEEP_INTERVAL_SECONDS = 5


def make_app(service: TinkerService, chat: ChatRoutes, api_key: str) -> web.Application:
    """The application that serves `service` and `chat` to clients that know `api_key`."""

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            _require_key(request, api_key)
            return await handler(request)
        except InputError as error:
            return _refusal(request, error)

    async def sweeping(_: web.Application) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(_sweep_forever(service.sessions, service.limits))
        yield
        sweeper.cancel()

    app = web.Application(middlewares=[guard], client_max_size=service.limits.body_bytes)
    app.cleanup_ctx.append(sweeping)
    app.add_routes(TinkerRoutes(service).table())
    app.router.add_route("*", "/v1/{path:.*}", chat.handle)
    app.router.add_route("*", "/{path:.*}", _unknown_route)
    return app


def _require_key(request: web.Request, api_key: str) -> None:
    sent_key = routes.sent_key(request.headers)
    # Bytes that are not UTF-8 come as surrogates, from a header as from the environment.
    if not hmac.compare_digest(sent_key.encode(errors="surrogateescape"), api_key.encode(errors="surrogateescape")):
        message = "the key is missing or wrong. It is the server's AGENTRL_API_KEY, or the one it printed."
        raise HttpError(HTTPStatus.UNAUTHORIZED, message)


async def _sweep_forever(sessions: SessionRegistry, limits: Limits) -> None:
    # Several sweeps fit in the shortest lifetime, so nothing outstays it by much.
    interval = min(MAX_SWEEP_INTERVAL_SECONDS, limits.idle_seconds / 4, limits.result_seconds / 4)
    while True:
        await asyncio.sleep(interval)
        sessions.sweep()


async def _unknown_route(request: web.Request) -> web.Response:
    hint = ". The base URL must end in /v1." if f"/v1{request.path}" in routes.ROUTES else ""
    raise HttpError(HTTPStatus.NOT_FOUND, f"agentrl serve does not support {request.method} {request.path[:200]}{hint}")


def _refusal(request: web.Request, error: InputError) -> web.Response:
    status = error.status if isinstance(error, HttpError) else HTTPStatus.BAD_REQUEST
    if request.path.startswith("/v1/"):
        return routes.refusal(request.path, ApiError(str(error), status))
    return web.json_response({"detail": str(error)}, status=status)
