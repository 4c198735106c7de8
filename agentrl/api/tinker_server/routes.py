"""Tinker's routes: from HTTP requests to the service's operations, and from their results to HTTP responses."""

import asyncio
import contextlib
from collections.abc import Callable
from http import HTTPStatus
from typing import TypeVar

import pydantic
from aiohttp import web

from agentrl.api.tinker_server import messages, protobuf
from agentrl.api.tinker_server.errors import HttpError
from agentrl.api.tinker_server.operations import TinkerService
from agentrl.episode import Json
from agentrl.errors import InputError

PREFIX = "/api/v1"
POLL_SECONDS = 20.0  # clients wait 45 for an answer
MAX_CHUNK_BYTES = 5_000_000  # clients split a larger batch into several requests
PROTOBUF = "application/x-protobuf"

MessageT = TypeVar("MessageT", bound=messages.WireMessage)


class TinkerRoutes:
    """The routes that the clients call."""

    def __init__(self, service: TinkerService) -> None:
        self._service = service
        self._sessions = service.sessions

    def table(self) -> list[web.RouteDef]:
        service = self._service
        return [
            # The server
            web.get(f"{PREFIX}/healthz", self._health),
            web.get(f"{PREFIX}/get_server_capabilities", self._capabilities),
            _json_route("/client/config", messages.WireMessage, self._client_config),
            _json_route("/client/dynamic_config", messages.WireMessage, lambda _: {}),
            _json_route("/telemetry", messages.WireMessage, lambda _: {"status": "accepted"}),  # and dropped
            # Sessions, and the results of queued work
            _json_route("/create_session", messages.WireMessage, self._create_session),
            _json_route("/session_heartbeat", messages.SessionRequest, self._session_heartbeat),
            web.post(PREFIX + "/sessions/{session_id}/finish", self._finish_session),
            web.post(f"{PREFIX}/retrieve_future", self._retrieve_future),
            # Training
            _json_route("/create_model", messages.CreateModelRequest, service.create_model),
            _json_route("/get_info", messages.ModelRequest, service.get_info),
            _json_route("/unload_model", messages.ModelRequest, service.unload_model),
            web.post(f"{PREFIX}/forward", self._forward),
            web.post(f"{PREFIX}/forward_backward", self._forward),
            _json_route("/optim_step", messages.OptimStepRequest, service.optim_step),
            # Saved weights
            _json_route("/save_weights", messages.SaveWeightsRequest, service.save_weights),
            _json_route("/save_weights_for_sampler", messages.SaveWeightsRequest, service.save_weights_for_sampler),
            _json_route("/load_weights", messages.LoadWeightsRequest, service.load_weights),
            _json_route("/weights_info", messages.WeightsInfoRequest, service.weights_info),
            # Sampling
            web.post(f"{PREFIX}/create_sampling_session", self._create_sampler),
            web.get(PREFIX + "/samplers/{sampler_id}", self._sampler_info),
            web.post(f"{PREFIX}/asample", self._sample),
        ]

    async def _health(self, _: web.Request) -> web.Response:
        return web.json_response({"status": "ok"})

    async def _capabilities(self, _: web.Request) -> web.Response:
        return web.json_response(self._service.capabilities())

    def _client_config(self, _: messages.WireMessage) -> Json:
        return {
            # Then a client sends a model's next request only once the last was taken, so they arrive in order.
            "parallel_fwdbwd_chunks": False,
            "fwdbwd_max_chunk_bytes_count": min(MAX_CHUNK_BYTES, self._service.limits.body_bytes // 2),
        }

    def _create_session(self, _: messages.WireMessage) -> Json:
        return {"session_id": self._sessions.open().id}

    def _session_heartbeat(self, message: messages.SessionRequest) -> Json:
        self._sessions.get(message.session_id)  # which keeps it alive
        return {"type": "session_heartbeat"}

    async def _finish_session(self, request: web.Request) -> web.Response:
        with contextlib.suppress(HttpError):  # it is gone already
            self._sessions.close(self._sessions.get(request.match_info["session_id"]))
        return web.json_response(None)

    async def _retrieve_future(self, request: web.Request) -> web.Response:
        """A long poll: the result of queued work, or the advice to ask again."""
        request_id = _parse(messages.RetrieveFutureRequest, await _read_body(request)).request_id
        try:
            result = await asyncio.wait_for(asyncio.wrap_future(self._sessions.result(request_id)), POLL_SECONDS)
        except TimeoutError:
            try_again = {"type": "try_again", "request_id": request_id, "queue_state": "active"}
            return web.json_response(try_again, status=HTTPStatus.REQUEST_TIMEOUT)

        accepted = request.headers.get("accept", "")
        if PROTOBUF in accepted and "json" not in accepted and protobuf.can_encode(result):
            return web.Response(body=protobuf.encode_result(result), content_type=PROTOBUF)
        return web.json_response(result)

    async def _forward(self, request: web.Request) -> web.Response:
        body = await _read_body(request)
        if PROTOBUF in request.headers.get("content-type", ""):
            message = _parse(messages.ForwardRequest, protobuf.decode_forward_request(body))
        else:
            message = _parse(messages.ForwardRequest, body)
        return web.json_response(self._service.forward(message, len(body), backward=request.path.endswith("backward")))

    async def _create_sampler(self, request: web.Request) -> web.Response:
        message = _parse(messages.CreateSamplerRequest, await _read_body(request))
        # Shielded, or a client that hangs up would leave a copy of weights that no session ever frees.
        return web.json_response(await asyncio.shield(self._service.create_sampling_session(message)))

    async def _sampler_info(self, request: web.Request) -> web.Response:
        return web.json_response(self._service.sampler_info(request.match_info["sampler_id"]))

    async def _sample(self, request: web.Request) -> web.Response:
        body = await _read_body(request)
        return web.json_response(self._service.sample(_parse(messages.SampleRequest, body), len(body)))


def _json_route(path: str, message_class: type[MessageT], operation: Callable[[MessageT], Json]) -> web.RouteDef:
    """A POST route that takes a message as JSON, and answers with the operation's result."""

    async def handle(request: web.Request) -> web.Response:
        return web.json_response(operation(_parse(message_class, await _read_body(request))))

    return web.post(PREFIX + path, handle)


async def _read_body(request: web.Request) -> bytes:
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"the body has over {request.client_max_size} bytes. See --limits.body_mb."
        raise HttpError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, message) from None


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
