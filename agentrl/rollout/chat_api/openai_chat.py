"""OpenAI's Chat Completions API: /v1/chat/completions."""

import time
from collections.abc import Iterator, Sequence
from http import HTTPStatus
from typing import Any

from agentrl.episode import Json, Message
from agentrl.rollout.chat_api.requests import (
    ApiError,
    ChatRequest,
    Completion,
    Event,
    Growth,
    TokenLogprob,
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

# These only concern OpenAI's billing, storage and caches.
BOOKKEEPING = (
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
)
BIASES = ("frequency_penalty", "presence_penalty", "logit_bias")
SUPPORTED = (
    *("model", "messages", "tools", "tool_choice", "parallel_tool_calls", "stop", "stream", "stream_options"),
    *("response_format", "n", "logprobs", "top_logprobs"),
    *("max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k", "seed", "reasoning_effort"),
    *("verbosity", "prediction"),  # a hint that only OpenAI's models know, and one that only speeds them up
    *BIASES,
    *BOOKKEEPING,
)


def read_request(body: Json) -> ChatRequest:
    refuse_unsupported(body, SUPPORTED, only_as={"modalities": ["text"]})
    functions = []
    for tool in sent_tools(body):
        require_function(tool)
        functions.append(required(tool, "function", dict))
    response_format = typed(body, "response_format", dict, {})
    top_logprobs = typed(body, "top_logprobs", int, 0)

    return ChatRequest(
        messages=conversation([_read_message(message) for message in required(body, "messages", list)]),
        tools=[tool_schema(function) for function in functions],
        strict_tools=strict_names(functions),
        answer_format=answer_format(typed(response_format, "json_schema", dict, {}) | response_format),
        replies=typed(body, "n", int, 1),
        top_logprobs=top_logprobs if typed(body, "logprobs", bool) or top_logprobs else None,
        **read_tool_choice(body),
        stop=stop_strings(typed(body, "stop", (str, list))),
        max_tokens=typed(body, "max_completion_tokens", int, typed(body, "max_tokens", int)),
        temperature=typed(body, "temperature", (int, float)),
        top_p=typed(body, "top_p", (int, float)),
        top_k=typed(body, "top_k", int),
        seed=typed(body, "seed", int),
        thinking=wants_thinking(typed(body, "reasoning_effort", str)),
        biased=any(body.get(name) for name in BIASES),
    )


def require_function(tool: Any) -> None:
    kind = typed(tool, "type", str, "function")
    if kind != "function":
        raise ApiError(f"agentrl supports only function tools, not {kind}", code="unsupported")


def read_tool_choice(body: Json) -> Json:
    """The fields of a `ChatRequest` that concern calls. The Responses API has nearly the same form."""
    choice = typed(body, "tool_choice", (str, dict), "auto")
    fields: Json = {"tool_choice": choice, "parallel_calls": typed(body, "parallel_tool_calls", bool, True)}
    if isinstance(choice, dict):
        require_function(choice)
        fields["tool_choice"] = "required"
        fields["required_tool"] = required(choice.get("function", choice), "name", str)
    elif choice not in ("auto", "none", "required"):
        raise ApiError("tool_choice must be auto, none, required or a function")
    return fields


def wants_thinking(effort: str | None) -> bool | None:
    return None if effort is None else effort not in ("none", "minimal")


def _read_message(message: Any) -> Message:
    role = required(message, "role", str)
    content = text_of(message.get("content"))
    if role in ("system", "developer"):
        return {"role": "system", "content": content}
    if role == "user":
        return {"role": "user", "content": content}
    if role == "tool":
        return {"role": "tool", "content": content, "tool_call_id": typed(message, "tool_call_id", str, "")}
    if role != "assistant" or message.get("function_call"):
        raise ApiError("a message's role is system, developer, user, assistant or tool, and calls are in tool_calls")

    calls = []
    for call in typed(message, "tool_calls", list, []):
        function = required(call, "function", dict)
        arguments = typed(function, "arguments", (str, dict), "")
        calls.append(tool_call(typed(call, "id", str, ""), required(function, "name", str), arguments))
    return assistant_message(content, typed(message, "reasoning_content", str), calls)


def write_response(completions: Sequence[Completion], body: Json) -> Json:
    choices = []
    for completion in completions:
        choice = {
            "index": completion.index,
            "message": _message(completion),
            "finish_reason": _finish_reason(completion),
        }
        if completion.logprobs is not None:
            choice["logprobs"] = {"content": write_logprobs(completion.logprobs)}
        choices.append(choice)
    return _envelope("chat.completion", completions[0], body) | {"choices": choices, "usage": _usage(completions)}


def write_logprobs(logprobs: Sequence[TokenLogprob]) -> list[Json]:
    """The Responses API has the same form."""

    def entry(item: TokenLogprob) -> Json:
        return {"token": item.token.decode(errors="replace"), "logprob": item.logprob, "bytes": list(item.token)}

    return [entry(item) | {"top_logprobs": [entry(other) for other in item.top]} for item in logprobs]


class ChunkWriter:
    """An `EventWriter`."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._with_usage = typed(typed(body, "stream_options", dict, {}), "include_usage", bool)
        self._envelope: Json = {}

    def grow(self, growth: Growth) -> Iterator[Event]:
        index = growth.completion.index
        if growth.is_first:
            self._envelope = self._envelope or _envelope("chat.completion.chunk", growth.completion, self._body)
            yield self._chunk(index, {"role": "assistant"})
        texts = {"reasoning_content": growth.reasoning, "content": growth.content}
        delta = {key: text for key, text in texts.items() if text}
        if growth.logprobs:
            yield self._chunk(index, delta, logprobs={"content": write_logprobs(growth.logprobs)})
        elif delta:
            yield self._chunk(index, delta)

    def end(self, completions: Sequence[Completion]) -> Iterator[Event]:
        for completion in completions:
            message = _message(completion)
            if message["content"] == "":
                yield self._chunk(completion.index, {"content": ""})
            for index, call in enumerate(message.get("tool_calls", ())):
                yield self._chunk(completion.index, {"tool_calls": [call | {"index": index}]})
            yield self._chunk(completion.index, {}, finish_reason=_finish_reason(completion))
        if self._with_usage:
            yield Event(None, self._envelope | {"choices": [], "usage": _usage(completions)})
        yield Event(None, "[DONE]")

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield Event(None, write_error(error))

    def _chunk(self, index: int, delta: Json, **fields: Any) -> Event:
        choice = {"index": index, "delta": delta, "finish_reason": None, **fields}
        return Event(None, self._envelope | {"choices": [choice]})


def write_error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": None, "code": error.code}}


def _envelope(kind: str, completion: Completion, body: Json) -> Json:
    return {"id": f"chatcmpl-{completion.id}", "object": kind, "created": int(time.time()), "model": body["model"]}


def _message(completion: Completion) -> Json:
    message: Json = {"role": "assistant", "content": completion.content}
    if completion.reasoning:
        message["reasoning_content"] = completion.reasoning
    if completion.calls:
        message["content"] = completion.content or None
        message["tool_calls"] = []
    for call in completion.calls:
        function = {"name": call.name, "arguments": strict_json.dumps(call.arguments)}
        message["tool_calls"].append({"id": f"call_{call.id}", "type": "function", "function": function})
    return message


def _finish_reason(completion: Completion) -> str:
    if completion.cut_off:
        return "length"
    return "tool_calls" if completion.calls else "stop"


def _usage(completions: Sequence[Completion]) -> Json:
    prompt_tokens = completions[0].prompt_tokens
    output_tokens = sum(completion.output_tokens for completion in completions)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
