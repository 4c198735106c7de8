"""Finds the reasoning, calls and results that a data set has written into the text of its messages.

They belong in fields of their own, since each chat template writes them in its own way, with its own control tokens.
"""

import dataclasses
import re
from collections.abc import Sequence

from agentrl.chat.literals import LiteralReader
from agentrl.chat.parse import parse_reply
from agentrl.chat.syntaxes import ParsedCalls, Syntax, call_from_json
from agentrl.episode import Call, Json, Reply
from agentrl.system.files import strict_json

_END_MARKER = "<|endoftext|>"  # Glaive closes each reply with it

_CALL_OPENER = re.compile(r"<(?:tool_call|functioncall)>")
_PROSE_AFTER_TAG = re.compile(r"""[`'".,]| [a-z]+\b""")  # as in "the <tool_call> tag"
# A tag within a sentence is only spoken of. A real block opens the reply, or closes at the edge of a line or a call.
_THINK_BLOCK = re.compile(r"\A\s*<think>|\n</think>|</think>[ \t]*(?:\n|<tool_call>|\Z)")

_GAP = re.compile(r"(?:\s|\\n)*")  # some files spell out the line breaks around a call
_QUOTED_ARGUMENTS = re.compile(r"""\{\s*"name"\s*:\s*"(?P<name>[^"]*)"\s*,\s*"arguments"\s*:\s*'\s*""")
_QUOTED_ARGUMENTS_END = re.compile(r"\s*'\s*\}")
_ESCAPED_APOSTROPHE = re.compile(r"(\\\\)|\\(')")

_RESULT_OPENER = "<tool_response>"
_RESULT_CLOSER = "</tool_response>"
_BETWEEN_RESULTS = re.compile(rf"{_RESULT_CLOSER}\s*{_RESULT_OPENER}")


def split_reply(text: str, repair: bool = True) -> Reply:
    """The content, reasoning and calls in a recorded reply. If a call can't be read, all calls stay in the content.

    Without `repair`, so do calls that would count as malformed in a model's reply. A reply may be rejected for that.
    """
    if text.rstrip().endswith(_END_MARKER):
        text = text.rstrip().removesuffix(_END_MARKER).rstrip()

    reply = Reply(text)
    if _THINK_BLOCK.search(text):
        reply = parse_reply(text, syntax=_ONLY_REASONING)
        opener = _CALL_OPENER.search(text)
        if opener and opener.start() < text.find("<think>"):  # the tags may be part of the call's arguments
            reply = Reply(text)

    if not has_call_text(reply.content):
        return reply
    if not repair:
        as_sampled = parse_reply(reply.content)
        if as_sampled.unbalanced_tags or any(call.error for call in as_sampled.calls):
            return reply
    calling = parse_reply(reply.content, syntax=_ONLY_CALLS)
    if any(call.error for call in calling.calls):
        return reply
    return dataclasses.replace(calling, reasoning=reply.reasoning)


def has_call_text(content: str) -> bool:
    """Whether a call stands in the text, readable or not."""
    return any(not _PROSE_AFTER_TAG.match(content, opener.end()) for opener in _CALL_OPENER.finditer(content))


def split_results(text: str) -> list[str] | None:
    """The results in a text that consists of <tool_response> blocks. None for any other text."""
    text = text.strip()
    if not text.startswith(_RESULT_OPENER) or not text.endswith(_RESULT_CLOSER):
        return None
    inside = text.removeprefix(_RESULT_OPENER).removesuffix(_RESULT_CLOSER)
    return [result.strip() for result in _BETWEEN_RESULTS.split(inside)]


def _read_calls(text: str, position: int, tools: Sequence[Json]) -> ParsedCalls:
    """One or more objects, which may stand in a list."""
    calls: list[Call] = []
    position = _skip_gap(text, position)
    while not calls or text.startswith("{", position):
        value, position = _read_value(text, position)
        for item in value if isinstance(value, list) and value else [value]:
            calls.append(call_from_json(item))
        position = _skip_gap(text, position)

    for closer in ("</tool_call>", "</functioncall>"):
        if text.startswith(closer, position):
            position += len(closer)
    return ParsedCalls(calls, position)


def _read_value(text: str, position: int) -> tuple[object, int]:
    """JSON, or Glaive's JSON with arguments in single quotes, or a dict as Python prints it."""
    quoted = _QUOTED_ARGUMENTS.match(text, position)
    if quoted:
        return _read_quoted_arguments(text, quoted)
    try:
        return strict_json.read_at(text, position)
    except ValueError:
        reader = LiteralReader(text, position)
        return reader.read_value(), reader.position


def _read_quoted_arguments(text: str, head: re.Match[str]) -> tuple[Json, int]:
    """The decoder finds their end, so they may hold an apostrophe, escaped or not."""
    # The stand-in is as long as what it replaces, so that positions stay right.
    rest = _ESCAPED_APOSTROPHE.sub(lambda match: match[1] or "\ufdd0'", text[head.end() :])
    _, length = strict_json.read_at(rest, 0)
    end = _QUOTED_ARGUMENTS_END.match(text, head.end() + length)
    if not end:
        raise ValueError("expected the end of the arguments")
    return {"name": head["name"], "arguments": rest[:length].replace("\ufdd0'", "'")}, end.end()


def _skip_gap(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap
    return gap.end()


_ONLY_REASONING = Syntax(opener="(?!)", read=_read_calls)
_ONLY_CALLS = Syntax(
    opener=f"{_CALL_OPENER.pattern}(?!{_PROSE_AFTER_TAG.pattern})", read=_read_calls, think_opener="", think_closer=""
)
