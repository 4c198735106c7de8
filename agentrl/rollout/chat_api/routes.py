"""From an HTTP request to its answer."""

from collections.abc import Callable, Mapping
from http import HTTPStatus
from types import ModuleType

from aiohttp import web

from agentrl.episode import Json
from agentrl.rollout.chat_api import anthropic, openai_chat, openai_responses
from agentrl.rollout.chat_api.requests import ApiError, ChatModel, EventWriter, typed
from agentrl.rollout.chat_api.streaming import Send, stream
from agentrl.system.files import strict_json

APIS = {"/v1/chat/completions": openai_chat, "/v1/responses": openai_responses, "/v1/messages": anthropic}
EVENT_WRITERS: dict[ModuleType, Callable[[Json], EventWriter]] = {
    openai_chat: openai_chat.ChunkWriter,
    openai_responses: openai_responses.ItemWriter,
    anthropic: anthropic.BlockWriter,
}
COUNTING_APIS = {"/v1/responses/input_tokens": openai_responses, "/v1/messages/count_tokens": anthropic}
MODELS_ROUTE = "/v1/models"
ROUTES = (*APIS, *COUNTING_APIS, MODELS_ROUTE)


def sent_key(headers: Mapping[str, str]) -> str:
    """The API key, from Anthropic's header or from OpenAI's."""
    return headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")


async def handle(request: web.Request, name: str, model: ChatModel) -> web.StreamResponse:
    """Answers a request whose key is known to be right. Its body may have the application's `client_max_size`."""
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        message = f"a request can have at most {request.client_max_size:,} bytes"
        return refusal(request.path, ApiError(message, HTTPStatus.REQUEST_ENTITY_TOO_LARGE))

    events = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(data: bytes) -> None:
        if not events.prepared:
            await events.prepare(request)
        await events.write(data)

    try:
        whole = await answer(request.method, request.path, body, name, model, send)
    except ConnectionError:  # the client has hung up
        return events
    return events if whole is None else whole


async def answer(
    method: str, path: str, raw_body: bytes, name: str, model: ChatModel, send: Send
) -> web.Response | None:
    """Answers a request that has been read, with a response or by a stream to `send`.

    The `model` answers to its `name`, and to any other.
    """
    if method == "GET" and path == MODELS_ROUTE:
        return _json_answer(HTTPStatus.OK, _model_list(name))
    api = APIS.get(path) or COUNTING_APIS.get(path)
    if method != "POST" or not api:
        routes = ", ".join(ROUTES)
        return refusal(path, ApiError(f"agentrl has no {method} {path[:200]}. It has {routes}.", HTTPStatus.NOT_FOUND))

    try:
        try:
            body = strict_json.loads(raw_body.decode())
        except ValueError as error:
            raise ApiError(f"the body is not valid JSON: {error}") from None
        is_streamed = typed(body, "stream", bool)
        body["model"] = typed(body, "model", str, name)

        request = api.read_request(body)
        if path in COUNTING_APIS:
            return _json_answer(HTTPStatus.OK, api.write_count(model.count_tokens(request)))
        if request.messages[-1]["role"] == "assistant":
            raise ApiError("the last message is the assistant's. agentrl can't continue a reply that was begun for it.")

        if not is_streamed:
            return _json_answer(HTTPStatus.OK, api.write_response(await model.complete(request), body))
        await stream(model, request, EVENT_WRITERS[api](body), send)
        return None
    except ApiError as error:
        return refusal(path, error)


def refusal(path: str, error: ApiError) -> web.Response:
    """The error in the shape of the API that `path` belongs to."""
    api = anthropic if path.startswith("/v1/messages") else openai_chat
    return _json_answer(error.status, api.write_error(error))


def _model_list(model: str) -> object:
    """With the keys of both vendors, which share the route."""
    for_openai = {"id": model, "object": "model", "created": 0, "owned_by": "agentrl"}
    for_anthropic = {"type": "model", "display_name": model, "created_at": "1970-01-01T00:00:00Z"}
    page = {"has_more": False, "first_id": model, "last_id": model}
    return {"object": "list", "data": [for_openai | for_anthropic], **page}


def _json_answer(status: HTTPStatus, value: object) -> web.Response:
    body = strict_json.dumps(value).encode(errors="replace")
    return web.Response(status=status, body=body, content_type="application/json")
