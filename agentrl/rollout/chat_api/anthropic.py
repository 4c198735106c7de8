"""Anthropic's Messages API: /v1/messages."""

from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from agentrl.data.messages import without_billing_block
from agentrl.episode import Json, Message
from agentrl.rollout.chat_api.requests import (
    ApiError,
    ChatRequest,
    Completion,
    Event,
    Growth,
    answer_format,
    assistant_message,
    conversation,
    refuse_unsupported,
    required,
    sent_tools,
    stop_strings,
    strict_names,
    text_of,
    tool_call,
    tool_schema,
    typed,
)
from agentrl.system.files import strict_json

SUPPORTED = (
    *("model", "messages", "system", "tools", "tool_choice", "stop_sequences", "stream", "max_tokens"),
    *("temperature", "top_p", "top_k", "thinking", "output_config", "output_format"),
    # These concern Anthropic's billing, caches and machines.
    *("metadata", "service_tier", "cache_control", "speed", "inference_geo", "billing_policy", "diagnostics"),
    "context_management",  # it allows the server to drop old parts of the conversation, which ours never does
)
TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
ERROR_TYPES = {
    HTTPStatus.BAD_REQUEST: "invalid_request_error",
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
}


def read_request(body: Json) -> ChatRequest:
    if body.get("thread"):
        raise ApiError("agentrl keeps no threads. Send the whole history: for the tool runner, pass thread=False.")
    refuse_unsupported(body, SUPPORTED, only_as={})
    output_config = typed(body, "output_config", dict, {})
    refuse_unsupported(output_config, ["format", "effort", "task_budget"], only_as={})
    output_format = typed(output_config, "format", dict, typed(body, "output_format", dict))

    messages = _system_messages(body["system"]) if body.get("system") else []
    for message in required(body, "messages", list):
        messages += _read_message(message)

    tools = []
    for tool in sent_tools(body):
        if typed(tool, "type", str, "custom") != "custom":
            raise ApiError(f"agentrl supports only tools with an input_schema, not {tool['type']}")
        tools.append(tool_schema(tool, "input_schema"))

    choice = typed(body, "tool_choice", dict, {"type": "auto"})
    if required(choice, "type", str) not in TOOL_CHOICES:
        raise ApiError(f"the type of tool_choice must be one of {', '.join(TOOL_CHOICES)}")
    thinking = typed(body, "thinking", dict)
    tool_choice: Any = TOOL_CHOICES[choice["type"]]

    return ChatRequest(
        messages=conversation(messages),
        tools=tools,
        strict_tools=strict_names(sent_tools(body)),
        answer_format=answer_format(output_format),
        tool_choice=tool_choice,
        required_tool=required(choice, "name", str) if choice["type"] == "tool" else None,
        parallel_calls=not typed(choice, "disable_parallel_tool_use", bool),
        stop=stop_strings(typed(body, "stop_sequences", list)),
        max_tokens=typed(body, "max_tokens", int),
        temperature=typed(body, "temperature", (int, float)),
        top_p=typed(body, "top_p", (int, float)),
        top_k=typed(body, "top_k", int),
        thinking=None if thinking is None else thinking.get("type") != "disabled",
    )


def _system_messages(content: Any) -> list[Message]:
    texts = [text_of([block]) for block in content] if isinstance(content, list) else [text_of(content)]
    return [{"role": "system", "content": text} for text in without_billing_block(texts)]


def _read_message(message: Any) -> list[Message]:
    """A user's message may hold tool results, each of which is a message of its own for a chat template."""
    role = required(message, "role", str)
    if role == "system":
        return _system_messages(message.get("content"))
    blocks = required(message, "content", (str, list))
    if isinstance(blocks, str):
        blocks = [{"type": "text", "text": blocks}]
    if role not in ("user", "assistant"):
        raise ApiError("a message's role is system, user or assistant")

    texts = []
    thoughts = []
    calls = []
    messages = []
    for block in blocks:
        kind = required(block, "type", str)
        if kind == "thinking" and role == "assistant":
            thoughts.append(required(block, "thinking", str))
        elif kind == "tool_use" and role == "assistant":
            arguments = required(block, "input", dict)
            calls.append(tool_call(required(block, "id", str), required(block, "name", str), arguments))
        elif kind == "tool_result" and role == "user":
            content = text_of(block.get("content"))
            if block.get("is_error"):
                content = strict_json.dumps({"error": content})
            messages.append({"role": "tool", "content": content, "tool_call_id": required(block, "tool_use_id", str)})
        else:
            texts.append(text_of([block]))

    if role == "assistant":
        return [assistant_message("".join(texts), "\n".join(thoughts), calls)]
    if texts or not messages:
        messages.append({"role": "user", "content": "".join(texts)})
    return messages


def write_count(tokens: int) -> Json:
    return {"input_tokens": tokens}


def write_response(completions: Sequence[Completion], body: Json) -> Json:
    [completion] = completions
    blocks: list[Json] = []
    if completion.reasoning:
        blocks.append({"type": "thinking", "thinking": completion.reasoning, "signature": completion.id})
    if completion.content or not completion.calls:
        blocks.append({"type": "text", "text": completion.content})
    for call in completion.calls:
        blocks.append({"type": "tool_use", "id": f"toolu_{call.id}", "name": call.name, "input": call.arguments})

    stop_reason = _stop_reason(completion)
    return {
        "id": f"msg_{completion.id}",
        "type": "message",
        "role": "assistant",
        "model": body["model"],
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": completion.stop_string if stop_reason == "stop_sequence" else None,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.output_tokens},
    }


def _stop_reason(completion: Completion) -> str:
    if completion.cut_off:
        return "max_tokens"
    if completion.calls:
        return "tool_use"
    return "stop_sequence" if completion.stop_string else "end_turn"


class BlockWriter:
    """An `EventWriter`. One block is open at a time."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._blocks = 0  # that have been begun
        self._open: str | None = None  # the type of the last, until it is closed
        self._signature = ""

    def grow(self, growth: Growth) -> Iterator[Event]:
        if growth.is_first:
            self._signature = growth.completion.id
            message = write_response([growth.completion], self._body)
            message |= {"content": [], "stop_reason": None, "stop_sequence": None}
            message["usage"]["output_tokens"] = 0
            yield _event("message_start", message=message)

        for kind, text in (("thinking", growth.reasoning), ("text", growth.content)):
            if text and self._open != kind:
                yield from self._begin({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
            if text:
                yield self._delta(f"{kind}_delta", **{kind: text})

    def end(self, completions: Sequence[Completion]) -> Iterator[Event]:
        message = write_response(completions, self._body)
        for block in message["content"][self._blocks :]:
            if block["type"] == "tool_use":
                yield from self._begin(block | {"input": {}})
                yield self._delta("input_json_delta", partial_json=strict_json.dumps(block["input"]))
            else:
                yield from self._begin(block)  # an empty text
        yield from self._close()

        ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
        yield _event("message_delta", delta=ending, usage={"output_tokens": message["usage"]["output_tokens"]})
        yield _event("message_stop")

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield Event("error", write_error(error))

    def _begin(self, block: Json) -> Iterator[Event]:
        yield from self._close()
        yield _event("content_block_start", index=self._blocks, content_block=block)
        self._blocks += 1
        self._open = block["type"]

    def _close(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=self._signature)
        if self._open:
            yield _event("content_block_stop", index=self._blocks - 1)
        self._open = None

    def _delta(self, kind: str, **fields: str) -> Event:
        return _event("content_block_delta", index=self._blocks - 1, delta={"type": kind, **fields})


def _event(name: str, **data: Any) -> Event:
    return Event(name, {"type": name, **data})


def write_error(error: ApiError) -> Json:
    return {"type": "error", "error": {"type": ERROR_TYPES.get(error.status, "api_error"), "message": str(error)}}
