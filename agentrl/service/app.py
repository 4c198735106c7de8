"""The routes, and the door in front of them: the key, and the size of a body."""

import asyncio
import contextlib
import hmac
import inspect
import json
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import pydantic
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.service import messages, protobuf
from agentrl.service.operations import Service
from agentrl.service.worker import Refused

POLL_SECONDS = 20.0  # clients wait 45 for an answer
PROTOBUF = "application/x-protobuf"
M = TypeVar("M", bound=messages.Message)


def _parse(kind: type[M], body: bytes | Json) -> M:
    try:
        return kind.model_validate_json(body) if isinstance(body, bytes) else kind.model_validate(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        raise InputError(f"{'.'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"[:300]) from None


async def _body(request: Request, most: int) -> bytes:
    """What is too much is read and dropped. A client that is cut off while it sends would only try again."""
    body, size = bytearray(), 0
    with contextlib.suppress(ClientDisconnect):
        async for part in request.stream():
            size += len(part)
            body += part if size <= most else b""
        if size <= most:
            return bytes(body)
    raise Refused(413, f"the body is incomplete or has over {most} bytes. See --limits.body_mb.")


def _routes(service: Service) -> APIRouter:
    router, sessions, most = APIRouter(prefix="/api/v1"), service.sessions, int(service.config.limits.body_mb * 2**20)

    def post(path: str, kind: type[M], handle: Callable[[M], Any]) -> None:
        @router.post(path)
        async def route(request: Request) -> Response:
            answer = handle(_parse(kind, await _body(request, most)))
            return JSONResponse(await answer if inspect.isawaitable(answer) else answer)

    # Without parallel chunks, a client sends a model's next request only once the last was taken: so they are in order.
    config = {"parallel_fwdbwd_chunks": False, "fwdbwd_max_chunk_bytes_count": min(5_000_000, most // 2)}
    post("/client/config", messages.Message, lambda _: config)
    post("/client/dynamic_config", messages.Message, lambda _: {})
    post("/telemetry", messages.Message, lambda _: {"status": "accepted"})  # and dropped
    post("/create_session", messages.Message, lambda _: {"session_id": sessions.open().id})
    post(
        "/session_heartbeat", messages.OfSession, lambda r: sessions.of(r.session_id) and {"type": "session_heartbeat"}
    )
    post("/create_model", messages.CreateModel, service.create_model)
    post("/get_info", messages.OfModel, service.get_info)
    post("/unload_model", messages.OfModel, service.unload_model)
    post("/optim_step", messages.OptimStep, service.optim_step)
    post("/save_weights", messages.Save, service.save_weights)
    post("/save_weights_for_sampler", messages.Save, service.save_weights_for_sampler)
    post("/load_weights", messages.Load, service.load_weights)
    post("/weights_info", messages.WeightsInfo, service.weights_info)
    post("/create_sampling_session", messages.CreateSampler, service.create_sampling_session)

    @router.post("/forward")
    @router.post("/forward_backward")
    async def forward(request: Request) -> Json:
        body, binary = await _body(request, most), PROTOBUF in request.headers.get("content-type", "")
        parsed = _parse(messages.Forward, protobuf.decode_forward(body) if binary else body)
        return service.forward(parsed, len(body), backward=request.url.path.endswith("backward"))

    @router.post("/asample")
    async def sample(request: Request) -> Json:
        body = await _body(request, most)
        return service.asample(_parse(messages.Sample, body), len(body))

    @router.post("/retrieve_future")
    async def retrieve(request: Request) -> Response:
        name = _parse(messages.Retrieve, await _body(request, most)).request_id
        done, _ = await asyncio.wait([asyncio.wrap_future(sessions.result(name))], timeout=POLL_SECONDS)
        if not done:
            return JSONResponse({"type": "try_again", "request_id": name, "queue_state": "active"}, 408)
        result, accepted = done.pop().result(), request.headers.get("accept", "")
        if PROTOBUF in accepted and "json" not in accepted and result.keys() & {"sequences", "loss_fn_outputs"}:
            return Response(protobuf.encode(result), media_type=PROTOBUF)
        return Response(json.dumps(result), media_type="application/json")  # a diverged loss is NaN, not a 500

    @router.post("/sessions/{name}/finish")
    async def finish(name: str) -> None:
        with contextlib.suppress(Refused):
            sessions.close(sessions.of(name))

    @router.get("/samplers/{name}")
    async def sampler(name: str) -> Json:
        return {"sampler_id": name, "base_model": service.name, "model_path": sessions.sampler(name).path}

    @router.get("/get_server_capabilities")
    async def capabilities() -> Json:
        context = service.model._shared.bounds.context
        names = filter(None, (service.name, service.config.alias))
        return {"supported_models": [{"model_name": name, "max_context_length": context} for name in names]}

    @router.get("/healthz")
    async def health() -> Json:
        return {"status": "ok"}

    return router


def make_app(service: Service, key: str) -> FastAPI:
    async def door(request: Request) -> None:
        given = request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")
        if not hmac.compare_digest(given.encode("latin-1"), key.encode()):
            raise Refused(
                401, "the key is missing or wrong. It is the server's AGENTRL_API_KEY, or the one it printed."
            )

    async def sweep() -> None:
        limits = service.config.limits
        while True:
            await asyncio.sleep(min(5, limits.idle_seconds / 4, limits.result_seconds / 4))
            service.sessions.sweep()

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    app = FastAPI(lifespan=lifespan, dependencies=[Depends(door)], openapi_url=None)
    app.include_router(_routes(service))

    @app.api_route("/{path:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
    async def unknown(request: Request, path: str) -> None:
        raise Refused(404, f"agentrl serve does not support {request.method} /{path[:200]}")

    @app.exception_handler(InputError)
    async def refuse(_: Request, error: InputError) -> Response:
        return Response(
            json.dumps({"detail": str(error)}), getattr(error, "status", 400), media_type="application/json"
        )

    return app
