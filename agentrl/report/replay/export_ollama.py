"""Writes a Modelfile. Ollama runs no Jinja, so its Go template is put together from what the chat template renders."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from agentrl.chat import probing
from agentrl.chat.template import Chat
from agentrl.episode import Call, Json, Message, Reply
from agentrl.errors import InputError

log = logging.getLogger(__name__)

_BEFORE, _AFTER, _SYSTEM = (f"{probing.MARK}{name}" for name in ("before", "after", "system"))

# Ollama takes the first text under `if .ToolCalls` for the tag that opens a call, so no action may come before that.
# It holds arguments in a map, and so sorts them by name.
_CALLS = r"""{{- $calls := .ToolCalls }}{{ if and $calls .Content }}{{ "\n" }}{{ end }}
{{- if .ToolCalls }}{{ range $place, $call := .ToolCalls }}<tool_call>
{"name": "{{ $call.Function.Name }}", "arguments": {{ "{" }}{{ $comma := "" }}
{{- range $key, $value := $call.Function.Arguments }}
{{- $comma }}{{ json $key }}: {{ json $value }}{{ $comma = ", " }}{{ end }}}}
</tool_call>{{ if gt (len (slice $calls $place)) 1 }}{{ "\n" }}{{ end }}{{ end }}{{ end }}"""


def modelfile(gguf_name: str, chat: Chat | None, tools: Sequence[Json], context: int | None) -> str:
    """For a GGUF file beside it. `tools` are those of training, and `context` is the most tokens that it had."""
    lines = [f"FROM {_quoted(f'./{gguf_name}')}"]
    template = _template(chat, tools) if chat else None
    if template:
        lines.append(f'TEMPLATE """{template}"""')
    else:
        log.warning("The Modelfile has no template: Ollama will use its own for this model, if it has one.")
    if chat:
        lines += [f"PARAMETER stop {_quoted(chat.codec.decode([token]))}" for token in sorted(chat.turn_end_ids)]
    lines.append("PARAMETER repeat_penalty 1")  # a call must repeat the words of its question
    if context:
        lines.append(f"PARAMETER num_ctx {context}")  # Ollama cuts a longer prompt without a word
    return "\n".join(lines) + "\n"


def _template(chat: Chat, tools: Sequence[Json]) -> str | None:
    if chat.dialect.name != "hermes":
        return None
    try:
        return "\n".join([*_opening(chat, tools), *_conversation(chat)])
    except (InputError, ValueError):  # it has another shape than one that lists a tool on each line
        return None


def _opening(chat: Chat, tools: Sequence[Json]) -> list[str]:
    """All up to the first question, with and without tools and a system message."""

    def render(has_system: bool, offered: Sequence[Json]) -> str:
        system = [_message("system", _SYSTEM)] if has_system else []
        ids = chat.prompt_ids([*system, _message("user", _AFTER)], offered)
        return chat.codec.decode(ids).partition(_AFTER)[0]

    def around_tools(has_system: bool) -> tuple[str, str]:
        head, name, tail = render(has_system, probing.TOOLS).partition(probing.TOOLS[0]["function"]["name"])
        before, after = head[: head.rindex("\n") + 1], tail[tail.index("\n") + 1 :]
        line = (head + name + tail).removeprefix(before).removesuffix(after)
        if render(has_system, probing.TOOLS * 2) != before + 2 * line + after:
            raise ValueError("the tools are not listed line by line")
        return before, after

    (before, after), (before_with_system, after_with_system) = around_tools(False), around_tools(True)
    lines = ["{{- if .Tools }}", _by_system(before_with_system, before), "{{- range .Tools }}"]
    # Ollama drops parts of a schema and changes its spacing. So a tool of training gets the text that it had there.
    lines.append("{{- $tool := json .Function }}{{ if false }}")
    for tool in tools:
        text = render(False, [tool]).removeprefix(before).removesuffix(after)
        lines.append(f"{{{{- else if eq $tool {_quoted(_as_ollama_keeps(tool['function']))} }}}}{_text(text)}")
    lines.append('{{- else }}{{ json . }}{{ "\\n" }}{{ end }}{{ end }}')
    lines += [_by_system(after_with_system, after), "{{- else }}", _by_system(render(True, ()), render(False, ()))]
    return [*lines, "{{- end }}"]


def _conversation(chat: Chat) -> list[str]:
    """Each message, after the text that the chat template puts between the role before it and its own."""
    question, answer = _message("user", "x"), _message("assistant", "x")
    calling = Reply(calls=(Call("probe_tool", {}),) * 2).message()

    def between(*messages: Message) -> str:
        text = chat.render([question, *messages], ())
        return _text(text.rpartition(_BEFORE)[2].partition(_AFTER)[0])

    reply, result = _message("assistant", _BEFORE), _message("tool", _BEFORE)
    next_user, next_reply, next_result = (_message(role, _AFTER) for role in ("user", "assistant", "tool"))
    gaps = {
        "user user": between(answer, _message("user", _BEFORE), next_user),
        "user assistant": between(answer, _message("user", _BEFORE), next_reply, question),
        "assistant user": between(reply, next_user),
        "assistant tool": between(reply, next_result),
        "tool tool": between(calling, result, next_result),
        "tool user": between(calling, result, next_user),
        "tool assistant": between(calling, result, next_reply, question),
    }
    lines = ['{{- $last := "" }}{{ range .Messages }}{{ if ne .Role "system" }}']
    lines.append('{{- $roles := print $last " " .Role }}{{ $last = .Role }}')
    lines += [f'{{{{- if eq $roles "{roles}" }}}}{gap}{{{{ end }}}}' for roles, gap in gaps.items()]
    lines += ["{{- .Content }}", _CALLS, "{{- end }}{{ end }}"]
    lines.append(f'{{{{- if eq $last "user" }}}}{between(answer, _message("user", _BEFORE))}{{{{ end }}}}')
    lines.append(f'{{{{- if eq $last "tool" }}}}{between(calling, result)}{{{{ end }}}}')
    return lines


def _as_ollama_keeps(function: Json) -> str:
    """The JSON that Ollama's `json .Function` gives for it. A tool that has changed since training gives another."""

    def present(schema: Any, keys: Sequence[str]) -> Json:
        return {key: _sorted(schema[key]) for key in keys if isinstance(schema, dict) and schema.get(key)}

    def properties(schema: Json) -> Json:
        return {name: kept(value) for name, value in (schema.get("properties") or {}).items()}

    def kept(schema: Any) -> Json:
        fields = present(schema, ("anyOf", "type", "items", "description", "enum", "properties", "required"))
        if "anyOf" in fields:
            fields["anyOf"] = [kept(choice) for choice in schema["anyOf"]]
        if "properties" in fields:
            fields["properties"] = properties(schema)
        return fields

    schema = function.get("parameters") or {}
    parameters = {"type": schema.get("type", ""), **present(schema, ("$defs", "items", "required"))}
    parameters["properties"] = dict(sorted(properties(schema).items()))
    kept_function = {"name": function["name"], "description": function.get("description", ""), "parameters": parameters}
    text = json.dumps(kept_function, ensure_ascii=False, separators=(",", ":"))
    return text.translate({ord(char): f"\\u{ord(char):04x}" for char in "<>&\u2028\u2029"})


def _sorted(value: Any) -> Any:
    return json.loads(json.dumps(value, sort_keys=True))


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _by_system(with_system: str, without: str) -> str:
    shown = "{{ $.System }}".join(map(_text, with_system.split(_SYSTEM)))
    return f"{{{{- if $.System }}}}{shown}{{{{ else }}}}{_text(without)}{{{{ end }}}}"


def _text(text: str) -> str:
    """As a string constant, in which nothing can be taken for an action, or for the end of the template."""
    return f"{{{{ {_quoted(text)} }}}}"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
