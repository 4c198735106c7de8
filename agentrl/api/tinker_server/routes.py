"""Tinker's routes: from HTTP requests to the service's operations, and from their results to HTTP responses."""

import asyncio
import contextlib
import inspect
import json
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import TypeVar

import pydantic
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from agentrl.api.tinker_server import messages, protobuf
from agentrl.api.tinker_server.errors import HttpError
from agentrl.api.tinker_server.operations import TinkerService
from agentrl.episode import Json
from agentrl.errors import InputError

POLL_SECONDS = 20.0  # clients wait 45 for an answer
MAX_CHUNK_BYTES = 5_000_000  # clients split a larger batch into several requests
PROTOBUF = "application/x-protobuf"

MessageT = TypeVar("MessageT", bound=messages.WireMessage)


class TinkerRoutes:
    """The routes that the clients call, in `router`."""

    def __init__(self, service: TinkerService) -> None:
        self._service = service
        self._sessions = service.sessions
        self._max_body_bytes = int(service.limits.body_mb * 2**20)
        self.router = APIRouter(prefix="/api/v1")

        # The server
        self.router.add_api_route("/healthz", self._health)
        self.router.add_api_route("/get_server_capabilities", self._capabilities)
        self._add_json_route("/client/config", messages.WireMessage, self._client_config)
        self._add_json_route("/client/dynamic_config", messages.WireMessage, lambda _: {})
        self._add_json_route("/telemetry", messages.WireMessage, lambda _: {"status": "accepted"})  # and dropped

        # Sessions, and the results of queued work
        self._add_json_route("/create_session", messages.WireMessage, self._create_session)
        self._add_json_route("/session_heartbeat", messages.SessionRequest, self._session_heartbeat)
        self.router.add_api_route("/sessions/{session_id}/finish", self._finish_session, methods=["POST"])
        self.router.add_api_route("/retrieve_future", self._retrieve_future, methods=["POST"])

        # Training
        self._add_json_route("/create_model", messages.CreateModelRequest, service.create_model)
        self._add_json_route("/get_info", messages.ModelRequest, service.get_info)
        self._add_json_route("/unload_model", messages.ModelRequest, service.unload_model)
        self.router.add_api_route("/forward", self._forward, methods=["POST"])
        self.router.add_api_route("/forward_backward", self._forward, methods=["POST"])
        self._add_json_route("/optim_step", messages.OptimStepRequest, service.optim_step)

        # Saved weights
        self._add_json_route("/save_weights", messages.SaveWeightsRequest, service.save_weights)
        self._add_json_route("/save_weights_for_sampler", messages.SaveWeightsRequest, service.save_weights_for_sampler)
        self._add_json_route("/load_weights", messages.LoadWeightsRequest, service.load_weights)
        self._add_json_route("/weights_info", messages.WeightsInfoRequest, service.weights_info)

        # Sampling
        self._add_json_route("/create_sampling_session", messages.CreateSamplerRequest, service.create_sampling_session)
        self.router.add_api_route("/samplers/{sampler_id}", self._sampler_info)
        self.router.add_api_route("/asample", self._sample, methods=["POST"])

    def _add_json_route(
        self, path: str, message_class: type[MessageT], handler: Callable[[MessageT], Json | Awaitable[Json]]
    ) -> None:
        """Add a POST route that takes a message as JSON, and answers with the handler's result."""

        async def route(request: Request) -> Response:
            body = await _read_body(request, self._max_body_bytes)
            result = handler(_parse(message_class, body))
            if inspect.isawaitable(result):
                result = await result
            return JSONResponse(result)

        self.router.add_api_route(path, route, methods=["POST"])

    async def _health(self) -> Json:
        return {"status": "ok"}

    async def _capabilities(self) -> Json:
        return self._service.capabilities()

    def _client_config(self, _: messages.WireMessage) -> Json:
        return {
            # Then a client sends a model's next request only once the last was taken, so they arrive in order.
            "parallel_fwdbwd_chunks": False,
            "fwdbwd_max_chunk_bytes_count": min(MAX_CHUNK_BYTES, self._max_body_bytes // 2),
        }

    def _create_session(self, _: messages.WireMessage) -> Json:
        return {"session_id": self._sessions.open().id}

    def _session_heartbeat(self, message: messages.SessionRequest) -> Json:
        self._sessions.get(message.session_id)  # which keeps it alive
        return {"type": "session_heartbeat"}

    async def _finish_session(self, session_id: str) -> None:
        with contextlib.suppress(HttpError):  # it is gone already
            self._sessions.close(self._sessions.get(session_id))

    async def _retrieve_future(self, request: Request) -> Response:
        """A long poll: the result of queued work, or the advice to ask again."""
        body = await _read_body(request, self._max_body_bytes)
        request_id = _parse(messages.RetrieveFutureRequest, body).request_id
        future = asyncio.wrap_future(self._sessions.result(request_id))

        await asyncio.wait([future], timeout=POLL_SECONDS)  # unlike wait_for, it cancels nothing
        if not future.done():
            try_again = {"type": "try_again", "request_id": request_id, "queue_state": "active"}
            return JSONResponse(try_again, HTTPStatus.REQUEST_TIMEOUT)

        result = future.result()
        accepted = request.headers.get("accept", "")
        if PROTOBUF in accepted and "json" not in accepted and protobuf.can_encode(result):
            return Response(protobuf.encode_result(result), media_type=PROTOBUF)
        # JSONResponse refuses NaN, which would turn a diverged loss into a 500.
        return Response(json.dumps(result), media_type="application/json")

    async def _forward(self, request: Request) -> Json:
        body = await _read_body(request, self._max_body_bytes)
        if PROTOBUF in request.headers.get("content-type", ""):
            message = _parse(messages.ForwardRequest, protobuf.decode_forward_request(body))
        else:
            message = _parse(messages.ForwardRequest, body)
        return self._service.forward(message, len(body), backward=request.url.path.endswith("backward"))

    async def _sampler_info(self, sampler_id: str) -> Json:
        return self._service.sampler_info(sampler_id)

    async def _sample(self, request: Request) -> Json:
        body = await _read_body(request, self._max_body_bytes)
        return self._service.sample(_parse(messages.SampleRequest, body), len(body))


async def _read_body(request: Request, max_bytes: int) -> bytes:
    """The body of a request. One that is too large is still read to its end, and dropped.

    A client that is cut off while it sends would not see the refusal, and would only try again.
    """
    body = bytearray()
    size = 0
    with contextlib.suppress(ClientDisconnect):
        async for part in request.stream():
            size += len(part)
            if size <= max_bytes:
                body += part
        if size <= max_bytes:
            return bytes(body)

    message = f"the body is incomplete or has over {max_bytes} bytes. See --limits.body_mb."
    raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message)


def _parse(message_class: type[MessageT], body: bytes | Json) -> MessageT:
    """A message from JSON text or a JSON value. The first fault becomes a short InputError."""
    try:
        if isinstance(body, bytes):
            return message_class.model_validate_json(body)
        return message_class.model_validate(body)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False, include_url=False)[0]
        location = ".".join(str(part) for part in first["loc"]) or "the body"
        raise InputError(f"{location}: {first['msg']}"[:300]) from None
