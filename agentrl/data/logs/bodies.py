"""The messages and tools in the bodies of Chat Completions, Responses and Anthropic's Messages.

Gateways mix the three, so each part is told by its own form. The readers raise ValueError.
"""

import re
from typing import Any

from agentrl.data.conversations import match_tool_results, merge_replies, with_one_system_message
from agentrl.data.logs.entries import decoded, first_of, object_in, objects_in
from agentrl.data.messages import full_name, read_conversation, text_of, without_billing_block
from agentrl.data.values import as_list
from agentrl.episode import Json, Message
from agentrl.tools.schemas import listed_tools, read_schema

_CUT_OFF = ("length", "max_tokens", "model_context_window_exceeded", "incomplete", "content_filter", "refusal", "error")
# What json.dumps(..., default=str) makes of an SDK's response, message or block.
_PRINTED_OBJECT = re.compile(
    r"(\w{0,30}(?:Completion|Response|Message|Block|ToolCall|Item))(?:\[\w+\])?"
    r"\((?:id|content|citations|text|signature|data|arguments)=.*\)",
    re.DOTALL,
)
_BODY_START = re.compile(
    r"""\s*\{.*?["'](?:choices|role|object)["']\s*:\s*(?:\[|["'](?:assistant|chat\.|response))""", re.DOTALL
)
_STREAM_STARTS = ("message_start", "response.created")


def is_request(body: Json) -> bool:
    return isinstance(body.get("messages"), list) or isinstance(body.get("input"), list | str)


def is_response(body: Json) -> bool:
    """Whether it is a whole response of one of the APIs, and not only a message or a text."""
    is_anthropic = "stop_reason" in body and isinstance(body.get("content"), list)
    return is_anthropic or bool(objects_in(body.get("choices"))) or body.get("object") == "response"


def is_cut_off(*reasons: Any) -> bool:
    """Whether any of these reasons says that a reply is not all that the model meant to give."""
    return any(reason in _CUT_OFF for reason in reasons)


def finish_reason(response: Any) -> Any:
    last = (objects_in(response) or [object_in(response)])[-1]
    choice = (objects_in(last.get("choices")) or [last])[0]
    return first_of(choice, "finish_reason", "stop_reason", "status")


def sent_items(request: Json) -> list[Any]:
    """The request's messages as it has them, after its system prompt."""
    items = decoded(request["messages"]) if "messages" in request else request.get("input")
    if isinstance(items, str) and items:
        items = [{"role": "user", "content": items}]
    if not isinstance(items, list) or not items:
        raise ValueError("the request has no messages")
    system = first_of(request, "system", "instructions")
    return [{"role": "system", "content": system}, *items] if system else items


def read_messages(items: list[Any]) -> list[Message]:
    """With only what a model sees of each, and the ids of calls and results."""
    prepared = [message for item in items for message in _prepared(item)]
    messages = merge_replies(read_conversation({"messages": prepared}, "messages"))
    return [_bare(message) for message in match_tool_results(with_one_system_message(messages))]


def readable_start(items: list[Any]) -> list[Message]:
    """The messages before the first that can't be read."""
    for index, item in enumerate(items):
        try:
            read_messages([item])
        except ValueError:
            return read_messages(items[:index]) if index else []
    return []


def read_reply(response: Any) -> Message | None:
    """From a whole response, its message, its output items or its text. None if the model said nothing."""
    if _is_stream(response):
        raise ValueError("the response is a stream of events. Log the final message that the SDK builds from them")
    if isinstance(response, str) and _BODY_START.match(response) and not object_in(response):
        raise ValueError("the response is a body that is not valid JSON. Log it whole, and as JSON")
    if isinstance(response, dict) and response.get("choices"):
        response = object_in(as_list(response["choices"])[0]).get("message")
    elif isinstance(response, dict) and isinstance(response.get("output"), list):
        response = response["output"]
    if not response:
        return None

    items = [{"content": response}] if isinstance(response, str) else as_list(response)
    if all(isinstance(item, dict) and item.get("type") in ("text", "tool_use", "thinking") for item in items):
        items = [{"content": items}]
    reply, *others = read_messages([{"role": "assistant", **item} if _lacks_role(item) else item for item in items])
    if others or reply["role"] != "assistant":
        raise ValueError("the response is not one reply of the assistant")
    return reply if reply["content"].strip() or "tool_calls" in reply else None


def read_tools(request: Json) -> list[Json]:
    """The functions on offer. A tool that the provider runs has no schema, and may hold the keys of an MCP server."""
    functions = []
    for tool in objects_in(listed_tools(decoded(first_of(request, "tools", "functions")) or [])):
        if tool.get("type") == "namespace":
            members = objects_in(tool.get("tools"))
            functions += [member | {"name": full_name(member | {"namespace": tool.get("name")})} for member in members]
        elif tool.get("type") in (None, "function") or "input_schema" in tool:
            functions.append({key: value for key, value in tool.items() if key != "cache_control"})

    tools = []
    for tool in functions:
        function = read_schema(tool, check=False)["function"]
        described = {"name": function["name"], "description": function.get("description", "")}
        parameters = function.get("parameters", {"type": "object", "properties": {}})
        tools.append({"type": "function", "function": described | {"parameters": parameters}})
    return tools


def _is_stream(response: Any) -> bool:
    if isinstance(response, str):
        return response.lstrip().startswith(("data: {", "event: "))
    events = [event for event in as_list(response) if isinstance(event, dict)]
    has_delta = any("delta" in choice and "message" not in choice for choice in _choices(events))
    return has_delta or any(event.get("type") in _STREAM_STARTS for event in events)


def _choices(responses: list[Json]) -> list[Json]:
    return [choice for response in responses for choice in objects_in(response.get("choices"))]


def _refuse_printed_objects(item: Any) -> None:
    """As text they would be taught as what the model said."""
    is_reply = isinstance(item, dict) and item.get("role") == "assistant"
    for part in as_list(item.get("content")) if is_reply else [item]:
        if isinstance(part, str) and (printed := _PRINTED_OBJECT.fullmatch(part)):
            raise ValueError(f"the SDK's {printed[1]} was logged as its printed text. Log its model_dump()")


def _lacks_role(item: Any) -> bool:
    return isinstance(item, dict) and "role" not in item and item.get("type") in (None, "message")


def _prepared(item: Any) -> list[Any]:
    """Each block of a system prompt is a paragraph, as in a request to `agentrl serve`."""
    _refuse_printed_objects(item)
    if not isinstance(item, dict):
        return [item]
    if item.get("role") == "system" and isinstance(item.get("content"), list):
        texts = without_billing_block([text_of([block]) for block in item["content"]])
        return [{"role": "system", "content": text} for text in texts]
    if item.get("role") == "assistant" and item.get("content") is None:
        return [item | {"content": ""}]
    return [item]


def _bare(message: Message) -> Message:
    bare = {"role": message["role"], "content": message["content"]}
    optional = {"assistant": ("reasoning_content", "weight"), "tool": ("name", "tool_call_id")}.get(bare["role"], ())
    bare |= {key: message[key] for key in optional if isinstance(message.get(key), str | int)}
    if bare["role"] == "assistant" and "tool_calls" in message:
        calls = message["tool_calls"]
        bare["tool_calls"] = [{"id": str(call.get("id") or ""), "function": call["function"]} for call in calls]
    return bare
