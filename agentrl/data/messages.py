"""Rewrites the messages of any layout in the one form that the rest of agentrl knows.

That form is OpenAI's. A reply has its calls in "tool_calls" and its reasoning in "reasoning_content", and has
"weight": 0 if it is only context. Each result is a message of its own. The readers raise ValueError.
"""

from typing import Any

from agentrl.data.conversations import merge_replies
from agentrl.data.native import read_list, read_message
from agentrl.data.reply_text import split_reply, split_results
from agentrl.data.values import as_list, read_boolean
from agentrl.episode import Json, Message
from agentrl.system.files import strict_json

_SHAREGPT_SPEAKERS = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's and ms-swift's. The content is the call, in JSON.
_RESULT_ROLES = ("tool", "function", "observation", "function_response", "tool_response", "ipython")

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # DeepSeek's, vLLM's and gpt-oss's
_WEIGHT_KEYS = ("weight", "loss", "train", "training")  # OpenAI's, ms-swift's and Axolotl's
_SHAREGPT_KEYS = (*_REASONING_KEYS, *_WEIGHT_KEYS, "tool_calls", "tool_call_id")  # kept beside "from" and "value"

_TEXT_BLOCKS = ("text", "input_text", "output_text")
_MEDIA_BLOCKS = ("image", "image_url", "input_image", "input_audio", "document")
_BILLING_BLOCK = "x-anthropic-billing-header:"


def read_conversation(row: Json, key: str, repair: bool = True) -> list[Message]:
    """The messages under `key`, of which there must be at least one. For `repair`, see `split_reply`."""
    messages: list[Message] = []
    for part in read_list(row, key, lambda value: _read_any_message(value, repair)) or ():
        for message in part:
            _append(messages, message)
    if not messages:
        raise ValueError(f'"{key}" must be a list of messages that is not empty')
    return messages


def text_of(content: Any) -> str:
    """A text, or a list of text parts with a line break between each two."""
    if isinstance(content, str):
        return content
    return "\n".join(_text_of_part(part) for part in as_list(content))


def without_billing_block(system_texts: list[str]) -> list[str]:
    """Claude Code begins its system prompt with a block for Anthropic's billing, which is not meant for the model."""
    has_block = len(system_texts) > 1 and system_texts[0].startswith(_BILLING_BLOCK)
    return system_texts[1:] if has_block else system_texts


def full_name(function: Json) -> Any:
    """In the Responses API a function may belong to a namespace, whose name then comes first."""
    return f"{function['namespace']}__{function.get('name')}" if function.get("namespace") else function.get("name")


def _append(messages: list[Message], message: Message) -> None:
    """Adds the message, in the cases where its meaning depends on the one before."""
    previous = messages[-1] if messages else {}
    awaits_results = "tool_calls" in previous or previous.get("role") == "tool"

    results = None
    if message["role"] == "tool" or (message["role"] == "user" and awaits_results):
        results = split_results(message["content"])

    if results and len(results) == 1:
        messages.append(message | {"role": "tool", "content": results[0]})
    elif results:
        messages += [{"role": "tool", "content": result} for result in results]
    elif "tool_calls" in message and not message["content"]:  # some layouts give each call a message
        messages[-1:] = merge_replies([*messages[-1:], message])
    else:
        messages.append(message)


def _read_any_message(value: Any, repair: bool) -> list[Message]:
    if not isinstance(value, dict):
        return [read_message(value)]  # which refuses it
    message = _from_sharegpt(value) if "from" in value and "role" not in value else dict(value)
    if "role" not in message:
        message = _from_responses_item(message)
    if isinstance(message.get("parts"), list) and not message.get("content"):
        message = _from_telemetry(message)

    role = message.get("role")
    if isinstance(role, str):
        role = message["role"] = role.lower().replace("-", "_")

    if role in _CALL_ROLES:
        return [_read_reply(_from_call_message(message), repair)]
    if role in _RESULT_ROLES:
        return [read_message(message | {"role": "tool", "content": _result_text(message.get("content"))})]
    if role == "assistant":
        return [_read_reply(message, repair)]
    if isinstance(message.get("content"), list):
        return _read_user_blocks(message)
    return [read_message(message)]


def _from_sharegpt(value: Json) -> Message:
    if not isinstance(value["from"], str) or not (value.get("value") is not None or value.get("tool_calls")):
        raise ValueError('a message is an object with the strings "from" and "value"')
    speaker = value["from"].lower()
    message = {"role": _SHAREGPT_SPEAKERS.get(speaker, speaker), "content": value.get("value")}
    return message | {key: value[key] for key in _SHAREGPT_KEYS if key in value}


def _from_responses_item(item: Json) -> Message:
    """OpenAI's Responses API lists calls and results as items without a role."""
    if item.get("type") == "function_call":
        call = _tool_call(full_name(item), item.get("arguments", {}), item.get("call_id"))
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
    if item.get("type") == "reasoning":
        reasoning = text_of(item.get("content") or item.get("summary") or "")
        return {"role": "assistant", "content": "", "reasoning_content": reasoning}
    if isinstance(item.get("type"), str) and item["type"].endswith(("_call", "_output")):
        raise ValueError(f"only calls of functions can be used, and this is a {item['type'][:40]}")
    return item


def _from_telemetry(message: Json) -> Message:
    """OpenTelemetry's GenAI parts are Anthropic's blocks under other names."""
    blocks = []
    for part in message["parts"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_call":
            arguments = part.get("arguments") or {}
            blocks.append({"type": "tool_use", "id": part.get("id"), "name": part.get("name"), "input": arguments})
        elif kind == "tool_call_response":
            result = part.get("response", part.get("result"))
            blocks.append({"type": "tool_result", "tool_use_id": part.get("id"), "content": result})
        elif kind in ("text", "reasoning", "thinking"):
            blocks.append({"type": kind, "text": part.get("content")})
        else:
            blocks.append(part)
    return {"role": "user" if message.get("role") == "tool" else message.get("role"), "content": blocks}


def _from_call_message(message: Message) -> Message:
    """The content is a call or a list of them, which reasoning may precede."""
    calls = message.get("content")
    reply = message | {"role": "assistant", "content": ""}
    if isinstance(calls, str) and not calls.lstrip().startswith(("{", "[")):
        written = split_reply(calls)
        if written.calls:
            return reply | {"content": calls}
        reply["reasoning_content"] = written.reasoning
        calls = written.content
    if isinstance(calls, str):
        calls = strict_json.loads(calls)
    return reply | {"tool_calls": as_list(calls)}


def _read_reply(message: Message, repair: bool) -> Message:
    thoughts = [message.pop(key) for key in _REASONING_KEYS if isinstance(message.get(key, False), str | None)]
    is_trained = _take_weight(message)
    if isinstance(message.get("content"), list):
        thoughts += _take_reply_blocks(message)
    if any(thoughts) and message.get("content") is None:
        message["content"] = ""
    read_message(message)

    written = split_reply(message["content"], repair)
    message["content"] = written.content
    if written.calls and "tool_calls" not in message:  # a log may hold the same calls in both ways
        message["tool_calls"] = written.message()["tool_calls"]

    distinct_thoughts = {thought.strip(): thought for thought in [written.reasoning, *thoughts] if thought}
    reasoning = "\n".join(distinct_thoughts.values())
    if reasoning.strip():
        message["reasoning_content"] = reasoning
    if not is_trained:
        message["weight"] = 0
    return message


def _take_weight(message: Message) -> bool:
    """Removes the keys that say whether the reply is trained on, and returns what they say."""
    is_trained = True
    for key in _WEIGHT_KEYS:
        value = message.pop(key, None)
        if value is None:
            continue
        try:
            is_trained &= read_boolean(value)
        except ValueError:
            raise ValueError(f'"{key}" must be 0 or 1, since a reply is either trained on or not') from None
    return is_trained


def _take_reply_blocks(message: Message) -> list[str]:
    """Moves the text and calls in a list of Anthropic's blocks to their fields. Returns the thinking blocks' texts."""
    texts = []
    thoughts = []
    calls = []

    def read_block(block: Any) -> None:
        kind = block.get("type") if isinstance(block, dict) else None
        if kind == "tool_use":
            calls.append(_tool_call(block.get("name"), block.get("input", {}), block.get("id")))
        elif kind in ("thinking", "reasoning"):
            thoughts.append(text_of(block.get(kind, block.get("text"))))
        elif kind != "redacted_thinking":  # which is encrypted
            texts.append(_text_of_part(block))

    read_list(message, "content", read_block)
    message["content"] = "\n".join(texts)
    if calls:
        message["tool_calls"] = calls
    return thoughts


def _read_user_blocks(message: Message) -> list[Message]:
    """Anthropic puts results into the user's message. They come first, and any text after them."""
    texts = []
    messages = []

    def read_block(block: Any) -> None:
        if not isinstance(block, dict) or block.get("type") != "tool_result":
            texts.append(_text_of_part(block))
            return
        content = "" if block.get("content") == [] else _result_text(block.get("content"))
        if block.get("is_error"):
            content = strict_json.dumps({"error": content})  # as our tools report one
        messages.append({"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": content})

    read_list(message, "content", read_block)
    if texts or not messages:
        messages.append(read_message(message | {"content": "\n".join(texts)}))
    return messages


def _result_text(content: Any) -> str:
    """A result is a text, a list of content blocks, or any other JSON value."""
    if content is None:
        return ""
    if isinstance(content, str) or (isinstance(content, list) and content and all(map(_is_block, content))):
        return text_of(content)
    return strict_json.dumps(content)


def _is_block(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.get("type") in _MEDIA_BLOCKS or (value.get("type") in _TEXT_BLOCKS and "text" in value)


def _text_of_part(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) else part
    if not isinstance(text, str):
        kind = part.get("type") or next(iter(part), "") if isinstance(part, dict) else type(part).__name__
        raise ValueError(f"only text parts can be used, and this one is {str(kind)[:40]!r}")
    return text


def _tool_call(name: Any, arguments: Any, call_id: Any) -> Json:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    if call_id is None:
        return call
    return {"id": call_id, **call}
