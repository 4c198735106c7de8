"""The ways in which models write a tool call.

To add a syntax, write a reader and list it in `SYNTAXES`, at the end of this file. Nothing else needs to know: each
chat template gets the first syntax that reads back a call that the template wrote.

A reader gets the reply's text, the index after the opener, and the tools' schemas. It returns the calls and the index
at which it stopped, before any closer. It raises only ValueError, which says what it expected.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from agentrl.chat.argument_types import typed_arguments
from agentrl.chat.literals import GEMMA_QUOTE, LiteralReader
from agentrl.episode import Call, Json
from agentrl.system.files import strict_json


class ParsedCalls(NamedTuple):
    """What a reader returns."""

    calls: list[Call]
    end: int  # the index after them
    is_irregular: bool = False  # they are written in a way that we read, and inference servers don't


@dataclass(frozen=True)
class Syntax:
    """The markers around a model's calls and reasoning, and the reader for what follows a call's opener."""

    opener: str  # a regular expression. All other markers are plain text
    read: Callable[[str, int, Sequence[Json]], ParsedCalls]
    closer: str = ""  # the opener's partner, if it has one
    fillers: tuple[str, ...] = ()  # markers around calls and text that say nothing, and are dropped
    value_closers: tuple[str, ...] = ()  # markers inside a call, which must not be taken for the end of the turn
    think_opener: str = "<think>"
    think_closer: str = "</think>"

    # What constrained decoding must know, and can't read off a template.
    arguments: Literal["json", "tags", "python", "gemma"] = "json"  # all but the first write them field by field
    after_thought: str = ""  # for a model that always reasons, what it writes next
    other_leads: tuple[str, ...] = ()  # what the model may write before a call's name, where the template differs
    other_middles: tuple[str, ...] = ()  # likewise between the name and the JSON
    text_with_call: str = ""  # if a call must begin the reply, a pattern without look-around for text that holds one


def call_from_json(value: Any) -> Call:
    """A call from {"name": ..., "arguments": ...}. Anything else gives a call with an `error`.

    Arguments in a string, as OpenAI sends them, are decoded once and no further.
    """
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return malformed_call('expected an object with a "name" and "arguments"')

    name = value["name"]
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):
        try:
            arguments = strict_json.loads(arguments)
        except ValueError as error:
            return malformed_call(f"arguments: {error}", name)
    if not isinstance(arguments, dict):
        return malformed_call("arguments must be an object", name)
    return Call(name, arguments)


def malformed_call(reason: str, name: str = "") -> Call:
    """A call that could not be read. It is never run."""
    return Call(name, {}, f"malformed call: {reason}")


# The readers

_WHITESPACE = re.compile(r"\s*")
_BEFORE_NEXT_OBJECT = re.compile(r"\s*;?\s*(?=\{)")


def _read_json_objects(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """{"name": NAME, "arguments": {...}}, once or more."""
    values, end = _read_values(text, position)
    is_irregular = not all(_has_object(value, "arguments") or _has_object(value, "parameters") for value in values)
    return ParsedCalls([call_from_json(value) for value in values], end, is_irregular)


def _read_hermes(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """The same, but servers take only one object between two tags, and only the key "arguments"."""
    values, end = _read_values(text, position)
    is_irregular = len(values) > 1 or not _has_object(values[0], "arguments")
    return ParsedCalls([call_from_json(value) for value in values], end, is_irregular)


def _read_values(text: str, position: int) -> tuple[list[Any], int]:
    values = []
    gap = _WHITESPACE.match(text, position)
    while gap:
        # The decoder finds the object's end, so a tag inside a string is only text.
        value, position = strict_json.read_at(text, gap.end())
        values.append(value)
        gap = _BEFORE_NEXT_OBJECT.match(text, position)
    return values, position


def _has_object(value: Any, key: str) -> bool:
    return isinstance(value, dict) and isinstance(value.get(key), dict)


_QWEN_NAME = re.compile(r"\s*<function=([^>\n]+)>")
# A value ends only where the next parameter or the call's end follows, so it can hold a closing tag.
_QWEN_PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
_QWEN_END = re.compile(r"\s*</function>")


def _read_qwen_xml(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """<function=NAME><parameter=KEY>VALUE</parameter></function>"""
    parsed = _read_name_then_tags(text, position, tools, _QWEN_NAME, _QWEN_PARAMETER)
    end = _expect(_QWEN_END, text, parsed.end, "a parameter or the end of the call")
    return ParsedCalls(parsed.calls, end.end())


_GLM_NAME = re.compile(r"\s*([^<{\n]+)")
_GLM_PARAMETER = re.compile(
    r"\s*<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|</tool_call>))", re.DOTALL
)


def _read_glm(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"""
    return _read_name_then_tags(text, position, tools, _GLM_NAME, _GLM_PARAMETER)


_DEEPSEEK_NAME = re.compile(r"(?:function<｜tool▁sep｜>(?=[^\s{]+\n))?([^<\n]+)(?:<｜tool▁sep｜>|\n```json)\s*")
_CLOSING_FENCE = re.compile(r"\s*```")


def _read_deepseek(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """NAME<｜tool▁sep｜>{...}, or function<｜tool▁sep｜>NAME with the arguments in a code fence."""
    parsed = _read_name_then_json(text, position, _DEEPSEEK_NAME)
    fence = _CLOSING_FENCE.match(text, parsed.end)
    return parsed._replace(end=fence.end()) if fence else parsed


_MISTRAL_NAME = re.compile(r"([^\[\n]+)\[ARGS\]\s*")


def _read_mistral(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """NAME[ARGS]{...}"""
    return _read_name_then_json(text, position, _MISTRAL_NAME)


_HARMONY_NAME = re.compile(r"([^\s<]+)(?:[\s\w]|<\|channel\|>|<\|constrain\|>)*<\|message\|>\s*")


def _read_harmony(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """NAME<|channel|>commentary json<|message|>{...}"""
    return _read_name_then_json(text, position, _HARMONY_NAME)


_GEMMA_NAME = re.compile(r"\s*call:([^\s{<]+)\{")


def _read_gemma(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """call:NAME{KEY:<|"|>TEXT<|"|>,KEY:7}"""
    name = _expect(_GEMMA_NAME, text, position, "call: and the tool's name")
    reader = LiteralReader(text, name.end())
    call = Call(name[1], reader.read_fields(":", "}"))
    return ParsedCalls([call], reader.position)


def _read_pythonic(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """[NAME(KEY='TEXT', KEY=7), NAME()]"""
    reader = LiteralReader(text, position)

    def read_call() -> Call:
        name = reader.read_name()
        reader.expect("(")
        return Call(name, reader.read_fields("=", ")"))

    reader.expect("[")
    calls = reader.read_items(read_call, "]")
    if not calls:
        raise ValueError("expected a call")
    return ParsedCalls(calls, reader.position)


PYTHONIC_OPENER = "<|tool_call_start|>"
PYTHONIC_CLOSER = "<|tool_call_end|>"


def write_pythonic(calls: Sequence[Json]) -> str:
    """A message's `tool_calls` as text, for the templates of early LFM2 models, which leave that to their caller."""
    written = []
    for call in calls:
        function = call["function"]
        arguments = [f"{key}={_python_literal(value)}" for key, value in function["arguments"].items()]
        written.append(f"{function['name']}({', '.join(arguments)})")
    return f"{PYTHONIC_OPENER}[{', '.join(written)}]{PYTHONIC_CLOSER}"


def _python_literal(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return repr(value)
    return strict_json.dumps(value)


# What the readers share


def _read_name_then_json(text: str, position: int, name_pattern: re.Pattern[str]) -> ParsedCalls:
    """One call with JSON arguments. `name_pattern` captures the name, and matches up to the arguments."""
    name = _expect(name_pattern, text, position, "the tool's name")
    arguments, end = strict_json.read_at(text, name.end())
    call = call_from_json({"name": name[1].strip(), "arguments": arguments})
    return ParsedCalls([call], end, is_irregular=isinstance(arguments, str))


def _read_name_then_tags(
    text: str, position: int, tools: Sequence[Json], name_pattern: re.Pattern[str], parameter_pattern: re.Pattern[str]
) -> ParsedCalls:
    """One call with bare text in tags. `name_pattern` captures the name, and `parameter_pattern` a key and a value."""
    head = _expect(name_pattern, text, position, "the tool's name")
    name = head[1].strip()
    position = head.end()

    texts: dict[str, str] = {}
    while parameter := parameter_pattern.match(text, position):
        key, value = parameter.groups()
        if key in texts:
            raise ValueError(f"the parameter {key!r} appears twice")
        texts[key] = value
        position = parameter.end()

    call = Call(name, typed_arguments(name, texts, tools))
    return ParsedCalls([call], position)


def _expect(pattern: re.Pattern[str], text: str, position: int, what: str) -> re.Match[str]:
    match = pattern.match(text, position)
    if not match:
        raise ValueError(f"expected {what}")
    return match


# A template is tried with each in this order. The names are those of `agentrl eval --syntax`.
SYNTAXES = {
    "hermes": Syntax(opener="<tool_call>", read=_read_hermes, closer="</tool_call>"),
    "qwen_xml": Syntax(
        opener="<tool_call>",
        read=_read_qwen_xml,
        closer="</tool_call>",
        value_closers=("</parameter>", "</function>"),
        arguments="tags",
    ),
    "glm": Syntax(
        opener="<tool_call>", read=_read_glm, closer="</tool_call>", value_closers=("</arg_value>",), arguments="tags"
    ),
    "deepseek": Syntax(
        opener="<｜tool▁call▁begin｜>",
        read=_read_deepseek,
        closer="<｜tool▁call▁end｜>",
        fillers=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    ),
    "mistral": Syntax(opener=r"\[TOOL_CALLS\]", read=_read_mistral, think_opener="[THINK]", think_closer="[/THINK]"),
    "harmony": Syntax(
        opener=r"(?:<\|channel\|>\w+)? ?to=functions\.(?=[^<\n]+<\|)",
        read=_read_harmony,
        fillers=("<|start|>assistant", "<|channel|>final<|message|>", "<|channel|>commentary<|message|>"),
        think_opener="<|channel|>analysis<|message|>",
        think_closer="<|end|>",
        after_thought="<|start|>assistant",
        other_leads=("<|channel|>commentary to=functions.",),
        other_middles=(" <|constrain|>json<|message|>",),
        text_with_call=r"(?s:.*)to=functions\.(?s:.*)",
    ),
    "gemma4": Syntax(
        opener=r"<\|tool_call>",
        read=_read_gemma,
        closer="<tool_call|>",
        value_closers=(GEMMA_QUOTE,),
        think_opener="<|channel>thought",
        think_closer="<channel|>",
        arguments="gemma",
    ),
    "pythonic": Syntax(
        opener=re.escape(PYTHONIC_OPENER), read=_read_pythonic, closer=PYTHONIC_CLOSER, arguments="python"
    ),
    "llama": Syntax(
        # A reply that is only JSON with a name can also be an answer, so the arguments' key must be there too.
        opener=r'<\|python_tag\|>|\A\s*(?=\{[^{]*"name"[^{]*"(?:parameters|arguments)")',
        read=_read_json_objects,
        other_leads=('<|python_tag|>{"name": "',),
        text_with_call=r'(?s:.*<\|python_tag\|>.*|\{"name".*|\s*\{[^{]*"name"[^{]*"(?:parameters|arguments)".*)',
    ),
}
