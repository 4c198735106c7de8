"""OpenAI's Responses API: /v1/responses. It keeps no state, so each request holds the whole history."""

import time
from collections.abc import Iterator
from typing import Any

from agentrl.episode import Json, Message
from agentrl.rollout.chat_api import openai_chat
from agentrl.rollout.chat_api.requests import (
    ApiError,
    ChatRequest,
    Completion,
    Event,
    assistant_message,
    conversation,
    refuse_unsupported,
    required,
    sent_tools,
    text_of,
    tool_call,
    tool_schema,
    typed,
    within_limit,
)
from agentrl.system.files import strict_json

SUPPORTED = (
    *("model", "input", "instructions", "tools", "tool_choice", "parallel_tool_calls", "stream", "stream_options"),
    *("max_output_tokens", "temperature", "top_p", "reasoning", "text", "include"),
    *openai_chat.BOOKKEEPING,
)
TEXT_PARTS = ("input_text", "output_text", "text")

write_error = openai_chat.write_error


def read_request(body: Json) -> ChatRequest:
    if body.get("previous_response_id") or body.get("conversation"):
        raise ApiError("agentrl stores no responses. Send the whole history as input.", code="unsupported")
    refuse_unsupported(body, SUPPORTED, only_as={"truncation": "disabled"})
    refuse_unsupported(typed(body, "text", dict, {}), ["verbosity"], only_as={"format": {"type": "text"}})
    if any("logprobs" in str(name) for name in typed(body, "include", list, [])):
        raise ApiError("agentrl does not return logprobs", code="unsupported")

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
        tools=[tool_schema(tool) for tool in _functions(body)],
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
    namespace = typed(source, "namespace", str)
    name = required(source, "name", str)
    return f"{namespace}__{name}" if namespace else name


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


def write_response(completion: Completion, body: Json) -> Json:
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
    items: list[Json] = []
    if completion.reasoning:
        content = [{"type": "reasoning_text", "text": completion.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{completion.id}", "summary": [], "content": content})
    if completion.content or not completion.calls:
        message: Json = {"type": "message", "id": f"msg_{completion.id}", "role": "assistant"}
        message["status"] = "incomplete" if completion.cut_off else "completed"
        message["content"] = [{"type": "output_text", "text": completion.content, "annotations": []}]
        items.append(message)
    own_names = {tool["name"]: tool["own_names"] for tool in _functions(body)}
    for call in completion.calls:
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": f"call_{call.id}", "status": "completed"}
        item |= own_names.get(call.name, {"name": call.name})
        items.append(item | {"arguments": strict_json.dumps(call.arguments)})
    return items


def write_events(completion: Completion, body: Json) -> Iterator[Event]:
    response = write_response(completion, body)
    begun: Json = response | {"status": "in_progress", "output": [], "usage": None, "incomplete_details": None}

    events = [Event("response.created", {"response": begun}), Event("response.in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        events += _item_events(item, index)
    events.append(Event(f"response.{response['status']}", {"response": response}))

    for number, (name, data) in enumerate(events):
        assert isinstance(data, dict)
        yield Event(name, {"type": name, "sequence_number": number, **data})


def _item_events(item: Json, index: int) -> Iterator[Event]:
    """The item is announced empty, filled by one delta, and then given whole."""
    place: Json = {"item_id": item["id"], "output_index": index}
    if item["type"] == "function_call":
        yield Event("response.output_item.added", {"output_index": index, "item": item | {"arguments": ""}})
        yield Event("response.function_call_arguments.delta", place | {"delta": item["arguments"]})
        done = {"arguments": item["arguments"], "name": item["name"]}
        yield Event("response.function_call_arguments.done", place | done)
    else:
        [part] = item["content"]
        place["content_index"] = 0
        yield Event("response.output_item.added", {"output_index": index, "item": item | {"content": []}})
        yield Event("response.content_part.added", place | {"part": part | {"text": ""}})
        yield Event(f"response.{part['type']}.delta", place | {"delta": part["text"], "logprobs": []})
        yield Event(f"response.{part['type']}.done", place | {"text": part["text"], "logprobs": []})
        yield Event("response.content_part.done", place | {"part": part})
    yield Event("response.output_item.done", {"output_index": index, "item": item})
