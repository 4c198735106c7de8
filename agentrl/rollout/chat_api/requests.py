"""What the three APIs have in common: a request, its completion, and a refusal."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, Literal, NamedTuple, Protocol

from agentrl.chat.codec import describe_length
from agentrl.chat.reply_grammar import ANY_OBJECT
from agentrl.data.conversations import name_tool_results, with_one_system_message
from agentrl.episode import Json, Message
from agentrl.system.files import strict_json
from agentrl.tools.schemas import read_schema
from agentrl.tools.validation import checked_schema

MAX_STOP_STRINGS = 16
# Far more of either would take seconds to check and render, before the prompt's length could be refused.
MAX_MESSAGES = 2**15
MAX_TOOLS = 2**11
MAX_SCHEMA_CHARS = 2**17  # of all the schemas that one reply is held to
MAX_REPLIES = 128  # this and the next are OpenAI's limits
MAX_TOP_LOGPROBS = 20


class ApiError(Exception):
    """A request that is refused. Each API writes it in its own shape."""

    def __init__(self, message: str, status: HTTPStatus = HTTPStatus.BAD_REQUEST, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class ContextFull(ApiError):
    """Clients recognise this by OpenAI's code or by either vendor's wording, and may then shorten their history."""

    def __init__(self, length: int, limit: int) -> None:
        message = (
            f"prompt is too long: {describe_length(length, limit)} tokens > {limit - 1} maximum. "
            f"This model's maximum context length is {limit} tokens, the reply included."
        )
        super().__init__(message, code="context_length_exceeded")


@dataclass(frozen=True)
class ChatRequest:
    """A request of any of the APIs. Its messages and tools have the form that chat templates take."""

    messages: list[Message]
    tools: list[Json]
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None  # the one that must be called
    parallel_calls: bool = True
    strict_tools: frozenset[str] = frozenset()
    answer_format: Json | None = None  # the schema of a reply without calls, if that must be JSON
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    replies: int = 1
    top_logprobs: int | None = None  # None if it wants no log-probs at all
    # Training has its own values for these.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    thinking: bool | None = None
    biased: bool = False  # it asks for penalties or a logit bias

    def __post_init__(self) -> None:
        if not self.messages:
            raise ApiError("there are no messages")
        if len(self.messages) > MAX_MESSAGES:
            raise ApiError(f"a request can have at most {MAX_MESSAGES:,} messages")
        names = [tool["function"]["name"] for tool in self.tools]
        if self.tool_choice == "required" and not names:
            raise ApiError("tool_choice asks for a call, but there are no tools")
        if self.required_tool is not None and self.required_tool not in names:
            raise ApiError(f"tool_choice names {self.required_tool}, which is not among the tools")
        if self.max_tokens is not None and self.max_tokens < 1:
            raise ApiError("the limit of tokens must be at least 1")
        if not 1 <= self.replies <= MAX_REPLIES:
            raise ApiError(f"n must be from 1 to {MAX_REPLIES}")
        if not 0 <= (self.top_logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise ApiError(f"top_logprobs must be from 0 to {MAX_TOP_LOGPROBS}")


class IssuedCall(NamedTuple):
    """A tool call, as the client gets it."""

    id: str
    name: str
    arguments: Json


class TokenLogprob(NamedTuple):
    """A token of a reply, or one of the likeliest in its place."""

    token: bytes
    logprob: float
    top: tuple["TokenLogprob", ...] = ()


@dataclass(frozen=True)
class Completion:
    """One reply of the model to a `ChatRequest`. While it is unfinished, it has no calls, and its texts only grow."""

    id: str  # each API puts its own prefix before it
    content: str
    reasoning: str | None
    calls: tuple[IssuedCall, ...]
    cut_off: bool
    stop_string: str | None  # the one that ended it
    prompt_tokens: int
    output_tokens: int
    index: int = 0  # among the request's replies
    logprobs: tuple[TokenLogprob, ...] | None = None


Listener = Callable[[Completion], None]  # is told of unfinished replies


class Growth(NamedTuple):
    """What a streamed reply has gained since its client was last told of it."""

    completion: Completion
    reasoning: str
    content: str
    logprobs: tuple[TokenLogprob, ...]
    is_first: bool


class ChatModel(Protocol):
    """What stands behind the routes. Both methods may raise ApiError."""

    async def complete(self, request: ChatRequest, listener: Listener | None = None) -> list[Completion]:
        """Samples the replies."""

    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the prompt from which they would be sampled."""


class Event(NamedTuple):
    """A server-sent event."""

    name: str | None
    data: Json | str


class EventWriter(Protocol):
    """Writes one streamed response in the form of an API."""

    def grow(self, growth: Growth) -> Iterator[Event]:
        """The events for more reasoning or text."""

    def end(self, completions: Sequence[Completion]) -> Iterator[Event]:
        """The events for all else, once the replies are finished and all their text has been given."""

    def fail(self, error: ApiError) -> Iterator[Event]:
        """The events that end a stream early."""


# Reading a request's JSON


def typed(source: Any, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
    """The value under `key`, which must be of that kind. Null counts as absent."""
    if not isinstance(source, dict):
        raise ApiError(f"expected an object with {key}")
    value = source.get(key)
    if value is None:
        return default
    kinds = kind if isinstance(kind, tuple) else (kind,)
    if type(value) not in kinds or (isinstance(value, float) and not math.isfinite(value)):
        raise ApiError(f"{key} must be of type {' or '.join(kind.__name__ for kind in kinds)}")
    return value


def required(source: Any, key: str, kind: type | tuple[type, ...]) -> Any:
    value = typed(source, key, kind)
    if value is None:
        raise ApiError(f"{key} is missing")
    return value


def refuse_unsupported(body: Json, supported: Collection[str], only_as: Json) -> None:
    """Refuses a field that is not `supported`, unless it is empty or has the one value that `only_as` gives for it."""
    for key, value in body.items():
        is_unset = value in (None, False, [], {}) or (key in only_as and value == only_as[key])
        if key not in supported and not is_unset:
            raise ApiError(f"agentrl does not support {key}: {strict_json.dumps(value)[:100]}", code="unsupported")


def text_of(content: Any, kinds: Collection[str] = ("text",)) -> str:
    """A string, or a list of text parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ApiError("content must be a string or a list of parts")

    texts = []
    for part in content:
        kind = required(part, "type", str)
        if kind not in kinds:
            raise ApiError(f"agentrl supports only text, not content of the type {kind}", code="unsupported")
        texts.append(required(part, "text", str))
    return "".join(texts)


def stop_strings(value: str | list[Any] | None) -> tuple[str, ...]:
    strings = [value] if isinstance(value, str) else value or []
    if len(strings) > MAX_STOP_STRINGS or not all(isinstance(string, str) and string for string in strings):
        raise ApiError(f"there can be up to {MAX_STOP_STRINGS} stop strings, and none can be empty")
    return tuple(strings)


def sent_tools(body: Json) -> list[Any]:
    return within_limit(typed(body, "tools", list, []))


def within_limit(tools: list[Any]) -> list[Any]:
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"a request can have at most {MAX_TOOLS:,} tools")
    return tools


def tool_schema(source: Json, parameters_key: str = "parameters") -> Json:
    """The same schema whichever API sent it, without such keys as `strict`."""
    function = {
        "name": required(source, "name", str),
        "description": typed(source, "description", str, ""),
        "parameters": typed(source, parameters_key, dict, {"type": "object", "properties": {}}),
    }
    try:
        return read_schema(function)
    except ValueError as error:
        raise ApiError(f"tools: {error}") from None


def strict_names(functions: Sequence[Json]) -> frozenset[str]:
    return frozenset(function["name"] for function in functions if typed(function, "strict", bool))


def answer_format(source: Json | None) -> Json | None:
    """The schema, from an object with a `type` and, for json_schema, a `schema`."""
    kind = required(source, "type", str) if source else "text"
    if kind == "text":
        return None
    if kind == "json_object":
        return ANY_OBJECT
    if kind != "json_schema":
        raise ApiError("the type of a response format is text, json_object or json_schema")

    schema = required(source, "schema", dict)
    check_schema_size([schema])
    try:
        return checked_schema(schema)
    except ValueError as error:
        raise ApiError(f"the contents of the response format's schema {error}") from None


def check_schema_size(schemas: Sequence[Json]) -> None:
    if len(strict_json.dumps(schemas)) > MAX_SCHEMA_CHARS:
        message = f"the schemas that a reply is held to can have at most {MAX_SCHEMA_CHARS:,} characters together"
        raise ApiError(message, code="invalid_json_schema")


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """An entry of a message's `tool_calls`, with its arguments as an object."""
    if isinstance(arguments, str):
        try:
            arguments = strict_json.loads(arguments or "{}")
        except ValueError as error:
            raise ApiError(f"the arguments of the call {call_id} are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        raise ApiError(f"the arguments of the call {call_id} must be an object")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def assistant_message(content: str, reasoning: str | None, calls: Sequence[Json]) -> Message:
    message: Message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = list(calls)
    return message


def conversation(messages: list[Message]) -> list[Message]:
    """A client's messages in the form that an environment's have, and that every chat template takes."""
    return with_one_system_message(_without_call_ids(messages))


def _without_call_ids(messages: list[Message]) -> list[Message]:
    """Results are named, and stand in the order of their calls."""
    name_tool_results(messages)
    plain: list[Message] = []
    order: dict[str, int] = {}  # of the last reply's calls, by id
    results: list[Message] = []

    def add_results() -> None:
        results.sort(key=lambda result: order.get(result["tool_call_id"], len(order)))
        for result in results:
            plain.append({"role": "tool", "name": result.get("name", "unknown"), "content": result["content"]})
        results.clear()

    for message in messages:
        if message["role"] == "tool":
            results.append(message)
            continue
        add_results()
        calls = message.get("tool_calls", ())
        order = {call["id"]: index for index, call in enumerate(calls)}
        if calls:
            message = message | {"tool_calls": [{"type": "function", "function": call["function"]} for call in calls]}
        plain.append(message)
    add_results()
    return plain
