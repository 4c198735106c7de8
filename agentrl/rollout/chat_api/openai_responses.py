"""OpenAI's Responses API: /v1/responses. It keeps no state, so each request holds the whole history."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

from agentrl.data.messages import full_name
from agentrl.episode import Json, Message
from agentrl.rollout.chat_api import openai_chat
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
    strict_names,
    text_of,
    tool_call,
    tool_schema,
    typed,
    within_limit,
)
from agentrl.system.files import strict_json

SUPPORTED = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options"),
    *("max_output_tokens", "temperature", "top_p", "reasoning", "text", "include", "top_logprobs"),
    *openai_chat.BOOKKEEPING,
)
TEXT_PARTS = ("input_text", "output_text", "text")

write_error = openai_chat.write_error


def read_request(body: Json) -> ChatRequest:
    if body.get("previous_response_id") or body.get("conversation"):
        raise ApiError("agentrl stores no responses. Send the whole history as input.", code="unsupported")
    refuse_unsupported(body, SUPPORTED, only_as={"truncation": "disabled"})
    text = typed(body, "text", dict, {})
    refuse_unsupported(text, ["format", "verbosity"], only_as={})
    top_logprobs = typed(body, "top_logprobs", int, 0)
    wants_logprobs = top_logprobs or "message.output_text.logprobs" in typed(body, "include", list, [])
    functions = _functions(body)

    messages: list[Message] = []
    if typed(body, "instructions", str):
        messages.append({"role": "system", "content": body["instructions"]})
    items = required(body, "input", (str, list))
    if isinstance(items, str):
        items = [{"role": "user", "content": items}]
    for item in items:
        _add_item(messages, item)

    return ChatRequest(
        messages=conversation(messages),
        tools=[tool_schema(function) for function in functions],
        strict_tools=strict_names(functions),
        answer_format=answer_format(typed(text, "format", dict)),
        top_logprobs=top_logprobs if wants_logprobs else None,
        **openai_chat.read_tool_choice(body),
        max_tokens=typed(body, "max_output_tokens", int),
        temperature=typed(body, "temperature", (int, float)),
        top_p=typed(body, "top_p", (int, float)),
        thinking=openai_chat.wants_thinking(typed(typed(body, "reasoning", dict, {}), "effort", str)),
    )


def _functions(body: Json) -> list[Json]:
    """The tools that the model is shown. Those of a namespace get its name before their own.

    A web search is the provider's to run. We have none, so the model is not offered it.
    """
    functions = []
    for tool in sent_tools(body):
        kind = typed(tool, "type", str, "function")
        if kind == "namespace":
            namespace = required(tool, "name", str)
            for member in sent_tools(tool):
                openai_chat.require_function(member)
                own_names = {"namespace": namespace, "name": required(member, "name", str)}
                functions.append(member | {"name": _full_name(own_names), "own_names": own_names})
        elif not kind.startswith("web_search"):
            openai_chat.require_function(tool)
            functions.append(tool | {"own_names": {"name": required(tool, "name", str)}})
    return within_limit(functions)


def _full_name(source: Json) -> str:
    return full_name({"namespace": typed(source, "namespace", str), "name": required(source, "name", str)})


def _add_item(messages: list[Message], item: Any) -> None:
    """One reply of the model is several items: its reasoning, its text, and each of its calls."""
    kind = typed(item, "type", str, "message")
    if kind == "function_call_output":
        content = text_of(item.get("output"), TEXT_PARTS)
        messages.append({"role": "tool", "content": content, "tool_call_id": required(item, "call_id", str)})
    elif kind == "function_call":
        call = tool_call(required(item, "call_id", str), _full_name(item), required(item, "arguments", str))
        _open_reply(messages).setdefault("tool_calls", []).append(call)
    elif kind == "reasoning":
        reasoning = text_of(item.get("content") or item.get("summary"), ("reasoning_text", "summary_text"))
        if reasoning:
            _open_reply(messages)["reasoning_content"] = reasoning
    elif kind != "message":
        raise ApiError(f"agentrl does not support input of the type {kind}", code="unsupported")
    elif required(item, "role", str) == "assistant":
        _open_reply(messages)["content"] += text_of(item.get("content"), TEXT_PARTS)
    elif item["role"] in ("user", "system", "developer"):
        role = "user" if item["role"] == "user" else "system"
        messages.append({"role": role, "content": text_of(item.get("content"), TEXT_PARTS)})
    else:
        raise ApiError("a message's role is system, developer, user or assistant")


def _open_reply(messages: list[Message]) -> Message:
    if not messages or messages[-1]["role"] != "assistant":
        messages.append(assistant_message("", None, ()))
    return messages[-1]


def write_count(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def write_response(completions: Sequence[Completion], body: Json) -> Json:
    [completion] = completions
    return {
        "id": f"resp_{completion.id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": body["model"],
        "status": "incomplete" if completion.cut_off else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if completion.cut_off else None,
        "error": None,
        "output": _output_items(completion, body),
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": completion.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": completion.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": completion.prompt_tokens + completion.output_tokens,
        },
    }


def _output_items(completion: Completion, body: Json) -> list[Json]:
    items = []
    if completion.reasoning:
        items.append(_reasoning_item(completion))
    if completion.content or not completion.calls:
        items.append(_message_item(completion))
    own_names = {tool["name"]: tool["own_names"] for tool in _functions(body)}
    for call in completion.calls:
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": f"call_{call.id}", "status": "completed"}
        item |= own_names.get(call.name, {"name": call.name})
        items.append(item | {"arguments": strict_json.dumps(call.arguments)})
    return items


def _reasoning_item(completion: Completion) -> Json:
    content = [{"type": "reasoning_text", "text": completion.reasoning}]
    return {"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": content}


def _message_item(completion: Completion) -> Json:
    part: Json = {"type": "output_text", "text": completion.content, "annotations": []}
    if completion.logprobs is not None:
        part["logprobs"] = openai_chat.write_logprobs(completion.logprobs)
    status = "incomplete" if completion.cut_off else "completed"
    return {"type": "message", "id": f"msg_{completion.id}", "role": "assistant", "status": status, "content": [part]}


class ItemWriter:
    """An `EventWriter`. Each item is announced empty, filled by deltas, and then given whole."""

    def __init__(self, body: Json) -> None:
        self._body = body
        self._begun: Json = {}  # the response as it was announced
        self._events = 0
        self._items: list[Json] = []  # that have been announced, as they were then
        self._is_open = False  # whether the last of them has yet to be given whole
        self._logprobs: list[TokenLogprob] = []  # that wait for some text to go with

    def grow(self, growth: Growth) -> Iterator[Event]:
        completion = growth.completion
        if growth.is_first:
            unfinished: Json = {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}
            self._begun = write_response([completion], self._body) | unfinished
            yield self._event("created", response=self._begun)
            yield self._event("in_progress", response=self._begun)

        self._logprobs += growth.logprobs
        if growth.reasoning:
            if not self._items:
                yield from self._begin(_reasoning_item(completion))
            yield self._part_event("reasoning_text.delta", delta=growth.reasoning)
        if growth.content:
            if not self._items or self._items[-1]["type"] != "message":
                yield from self._close(_reasoning_item(completion))
                yield from self._begin(_message_item(completion))
            yield self._text_delta(growth.content)

    def end(self, completions: Sequence[Completion]) -> Iterator[Event]:
        response = write_response(completions, self._body) | {"created_at": self._begun["created_at"]}
        for item in response["output"][max(len(self._items) - 1, 0) :]:
            if not self._is_open:
                yield from self._begin(item)
            yield from self._close(item)
        yield self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> Iterator[Event]:
        failure = {"status": "failed", "error": {"code": error.code or "server_error", "message": str(error)}}
        yield self._event("failed", response=self._begun | failure)

    def _begin(self, item: Json) -> Iterator[Event]:
        self._items.append(item)
        self._is_open = True
        empty: Json = {"arguments": ""} if item["type"] == "function_call" else {"content": []}
        empty["status"] = "in_progress"
        yield self._event("output_item.added", output_index=len(self._items) - 1, item=item | empty)
        for part in item.get("content", ()):
            no_logprobs: Json = {"logprobs": []} if "logprobs" in part else {}
            yield self._part_event("content_part.added", part=part | {"text": ""} | no_logprobs)

    def _close(self, item: Json) -> Iterator[Event]:
        if not self._is_open:
            return
        self._is_open = False
        index = len(self._items) - 1
        if item["type"] == "function_call":
            place = {"item_id": item["id"], "output_index": index}
            yield self._event("function_call_arguments.delta", **place, delta=item["arguments"])
            yield self._event("function_call_arguments.done", **place, arguments=item["arguments"], name=item["name"])
        if item["type"] == "message" and self._logprobs:
            yield self._text_delta("")
        for part in item.get("content", ()):
            yield self._part_event(f"{part['type']}.done", text=part["text"], logprobs=part.get("logprobs", []))
            yield self._part_event("content_part.done", part=part)
        yield self._event("output_item.done", output_index=index, item=item)

    def _text_delta(self, text: str) -> Event:
        logprobs, self._logprobs = self._logprobs, []
        return self._part_event("output_text.delta", delta=text, logprobs=openai_chat.write_logprobs(logprobs))

    def _part_event(self, kind: str, **data: Any) -> Event:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "content_index": 0}
        return self._event(kind, **place, **data)

    def _event(self, kind: str, **data: Any) -> Event:
        self._events += 1
        return Event(f"response.{kind}", {"type": f"response.{kind}", "sequence_number": self._events - 1, **data})
