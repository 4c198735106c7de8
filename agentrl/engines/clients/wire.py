"""Between our messages and the JSON of OpenAI's chat completions API."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl.engines.clients.interface import LlmReply, LlmRequest
from agentrl.engines.clients.reasoning import split_reasoning
from agentrl.episode import Call, Json, Message, Reply
from agentrl.system.files import strict_json

MAX_NAME_CHARACTERS = 64
NO_RESULT = "(no result)"

# Some APIs want these back as they sent them. They stand under `_OWN_FIELDS`, so that no other API is sent them.
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")
_OWN_FIELDS = "api_fields"

# Providers spell finish reasons in their own ways, and some add a detail, as in "content_filter: RECITATION".
_CUT_OFF = re.compile(r"length|max_\w*tokens|(token|context|output)_limit|context_window|repetition|truncated")
_ENDED = re.compile(
    r"stop(_sequence|_token|_word)?|eo[st](_token)?|end(_turn|_of_\w+)?|completed?|finished|done|normal"
    r"|(tool|function)_(calls?|use)"
)


class ProviderFailure(Exception):
    """The provider ended the reply, and the model did not."""


def request_body(request: LlmRequest, model: str) -> Json:
    """The body of a POST to /chat/completions."""
    names = _api_names(request.tools)
    body: Json = {
        "model": model,
        "messages": _api_messages(request.messages, names),
        "temperature": request.temperature,
        "max_tokens": request.max_new_tokens,
    }
    if request.tools:
        functions = [tool["function"] | {"name": names[tool["function"]["name"]]} for tool in request.tools]
        body["tools"] = [{"type": "function", "function": function} for function in functions]
    if isinstance(request.must_call, str):
        body["tool_choice"] = {"type": "function", "function": {"name": names[request.must_call]}}
    elif request.must_call:
        body["tool_choice"] = "required"
    if request.stop:
        body["stop"] = list(request.stop)
    if request.schema:
        json_schema = {"name": "reply", "strict": True, "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    return body


def read_completion(completion: Any, tools: Sequence[Json], stop: Sequence[str] = ()) -> LlmReply:
    """The first choice of a response. It ends before any of `stop`, even if the API has gone on.

    Raises `ProviderFailure`, or LookupError, TypeError or AttributeError if the response has another shape.
    """
    choice = completion["choices"][0]
    cut_off = _read_finish(choice)
    message = choice["message"]
    written = _text_of(message.get("content") or message.get("refusal"))
    inline_reasoning, content = split_reasoning(written)  # from a server that does not parse reasoning
    reasoning = _text_of(message.get("reasoning_content") or message.get("reasoning")) or inline_reasoning
    tool_calls = message.get("tool_calls") or ()

    stops = [content.index(string) for string in stop if string and string in content]
    if stops:
        written = written[: written.rindex(content) + min(stops)]
        content = content[: min(stops)]
        tool_calls = ()
        cut_off = False

    own_names = {api_name: name for name, api_name in _api_names(tools).items()}
    calls = []
    entries = []
    text_lines = [written] if written else []
    for entry in tool_calls:
        function = entry["function"]
        call = _read_call(function, own_names)
        calls.append(call)
        text_lines.append(strict_json.dumps(function))
        if call.error or not function.get("arguments"):  # servers refuse a history whose arguments are not JSON
            entry = entry | {"function": {"name": function["name"], "arguments": {}}}
        entries.append(entry)

    own_fields = {name: message[name] for name in _REASONING_FIELDS if message.get(name)}
    usage = completion.get("usage") or {}
    return LlmReply(
        reply=Reply(content.strip(), tuple(calls), reasoning, text="\n".join(text_lines)),
        cut_off=cut_off,
        api_message={"role": "assistant", "content": written, "tool_calls": entries, _OWN_FIELDS: own_fields},
        prompt_tokens=usage.get("prompt_tokens") or 0,
        output_tokens=usage.get("completion_tokens") or 0,
    )


def _read_finish(choice: Json) -> bool:
    """Whether the reply was cut off. Raises `ProviderFailure` for any reason that is not known as an end or a limit."""
    reason = str(choice.get("finish_reason") or "").lower()
    if not choice.get("error"):
        if _CUT_OFF.search(reason):
            return True
        if _ENDED.fullmatch(reason):
            return False
        if not reason and any(choice["message"].get(name) for name in ("content", "refusal", "tool_calls")):
            return False  # some servers never give a reason
    raise ProviderFailure(f"broke off its reply, with the finish reason {reason[:MAX_NAME_CHARACTERS] or 'none'}")


def _api_names(tools: Sequence[Json]) -> dict[str, str]:
    """For each tool's name, a distinct one that APIs accept. BFCL's names, such as math.gcd, have dots."""
    own_names = [tool["function"]["name"] for tool in tools]
    names: dict[str, str] = {}
    for name in own_names:
        api_name = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:MAX_NAME_CHARACTERS]
        number = 1
        while api_name != name and (api_name in own_names or api_name in names.values()):
            number += 1
            api_name = f"{api_name[: MAX_NAME_CHARACTERS - 8]}_{number}"
        names[name] = api_name
    return names


def _api_messages(messages: Sequence[Message], names: Mapping[str, str]) -> list[Json]:
    """APIs insist that each call has an id and exactly one result, whatever an environment has answered."""
    converted: list[Json] = []
    unanswered: list[str] = []  # ids of the last reply's calls
    for place, message in enumerate(messages):
        if message["role"] == "tool" and unanswered:
            named_id = message.get("tool_call_id")
            call_id = unanswered.pop(unanswered.index(named_id) if named_id in unanswered else 0)
            converted.append(_result(call_id, message["content"]))
            continue

        converted += [_result(call_id, NO_RESULT) for call_id in unanswered]
        role = "user" if message["role"] == "tool" else message["role"]
        api_message = {"role": role, "content": message["content"], **message.get(_OWN_FIELDS, {})}
        calls = []
        for index, entry in enumerate(message.get("tool_calls") or ()):
            calls.append(_api_call(entry, f"c{place:05d}{index:03d}", names))
        if calls:
            api_message["tool_calls"] = calls
            api_message["content"] = message["content"] or None
        converted.append(api_message)
        unanswered = [call["id"] for call in calls]
    return converted + [_result(call_id, NO_RESULT) for call_id in unanswered]


def _api_call(entry: Json, default_id: str, names: Mapping[str, str]) -> Json:
    name = entry["function"]["name"]
    arguments = entry["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = strict_json.dumps(arguments)
    function = {"name": names.get(name, name), "arguments": arguments}
    return entry | {"id": entry.get("id") or default_id, "type": "function", "function": function}


def _result(call_id: str, content: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def _read_call(function: Json, own_names: Mapping[str, str]) -> Call:
    """Arguments that can't be read are the model's mistake, and so become the call's `error`."""
    api_name = _text_of(function["name"])
    name = own_names.get(api_name, api_name)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = strict_json.loads(arguments)
        except ValueError as error:
            return Call(name, {}, f"the arguments are not valid JSON: {error}")
    if not isinstance(arguments, dict):
        return Call(name, {}, "the arguments must be an object")
    return Call(name, arguments)


def _text_of(content: Any) -> str:
    """Content may be null, a string, or a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise TypeError("content is a string or a list")
    return "".join(part["text"] for part in content if part["type"] == "text")
