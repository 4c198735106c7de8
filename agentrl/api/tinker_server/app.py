"""The web application: the key check in front of every route, the form of errors, and the freeing of what is idle."""

import asyncio
import contextlib
import hmac
import json
from collections.abc import AsyncIterator
from http import HTTPStatus

from fastapi import Depends, FastAPI, Request, Response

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


def make_app(service: TinkerService, chat: ChatRoutes, api_key: str) -> FastAPI:
    """The application that serves `service` and `chat` to clients that know `api_key`."""

    async def check_key(request: Request) -> None:
        _require_key(request, api_key)

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        sweeper = asyncio.create_task(_sweep_forever(service.sessions, service.limits))
        yield
        sweeper.cancel()

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(check_key)], openapi_url=None)
    app.include_router(TinkerRoutes(service).router)
    app.add_api_route("/v1/{path:path}", chat.handle, methods=["GET", "POST"], response_model=None)
    app.add_api_route("/{path:path}", _unknown_route, methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    app.add_exception_handler(InputError, _error_response)
    return app


def _require_key(request: Request, api_key: str) -> None:
    sent_key = routes.sent_key(request.headers)
    if not hmac.compare_digest(sent_key.encode("latin-1"), api_key.encode()):  # headers are decoded as latin-1
        message = "the key is missing or wrong. It is the server's AGENTRL_API_KEY, or the one it printed."
        raise HttpError(HTTPStatus.UNAUTHORIZED, message)


async def _sweep_forever(sessions: SessionRegistry, limits: Limits) -> None:
    # Several sweeps fit in the shortest lifetime, so nothing outstays it by much.
    interval = min(MAX_SWEEP_INTERVAL_SECONDS, limits.idle_seconds / 4, limits.result_seconds / 4)
    while True:
        await asyncio.sleep(interval)
        sessions.sweep()


async def _unknown_route(request: Request, path: str) -> None:
    hint = ". The base URL must end in /v1." if f"/v1/{path}" in (*routes.APIS, routes.MODELS_ROUTE) else ""
    raise HttpError(HTTPStatus.NOT_FOUND, f"agentrl serve does not support {request.method} /{path[:200]}{hint}")


async def _error_response(request: Request, error: Exception) -> Response:
    status = error.status if isinstance(error, HttpError) else HTTPStatus.BAD_REQUEST
    if request.url.path.startswith("/v1/"):
        answer = routes.refusal(request.url.path, ApiError(str(error), status))
        return Response(answer.body, answer.status, media_type=answer.content_type)
    return Response(json.dumps({"detail": str(error)}), status, media_type="application/json")
