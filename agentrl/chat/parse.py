"""Splits a reply into reasoning, calls and content. No text makes it raise."""

import re
from typing import Any

from agentrl import strict_json
from agentrl.episode import Call, Reply

_TAG = re.compile(r"</?think>|</?tool_call>")
_CALL_TAG = re.compile(r"</?tool_call>|\Z")
_CLOSER = re.compile(r"\s*</tool_call>")


def _broken(reason: str, name: str = "") -> Call:
    return Call(name, {}, f"malformed call: {reason}")


def _to_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return _broken('expected an object with a "name" and "arguments"')
    arguments = value.get("arguments", {})
    if isinstance(arguments, str):  # OpenAI's habit: decode once, and no further
        try:
            arguments = strict_json.loads(arguments)
        except ValueError as error:
            return _broken(f"arguments: {error}", value["name"])
    if not isinstance(arguments, dict):
        return _broken("arguments must be an object", value["name"])
    return Call(value["name"], arguments)


def _read_call(text: str, start: int) -> tuple[Call, int, bool]:
    """The call whose opening tag ends at `start`, the index after it, and whether it was closed."""
    try:
        # The JSON decoder finds the end, so a tag inside a string is only text.
        value, start = strict_json.read_at(text, len(text) - len(text[start:].lstrip()))
        if closer := _CLOSER.match(text, start):
            return _to_call(value), closer.end(), True
        reason = "expected </tool_call> after the object"
    except ValueError as error:
        reason = str(error)
    tag = _CALL_TAG.search(text, start)
    assert tag
    closed = tag.group() == "</tool_call>"
    return _broken(reason), tag.end() if closed else tag.start(), closed


def parse_reply(text: str, thinking: bool = False) -> Reply:
    """`thinking` says that the prompt has already opened a think block."""
    rest = "<think>" * thinking + text
    content: list[str] = []
    thoughts: list[str] = []
    calls: list[Call] = []
    unbalanced = at = 0
    while tag := _TAG.search(rest, at):
        content.append(rest[at : tag.start()])
        at = tag.end()
        match tag.group():
            case "<think>":  # calls drafted in here are not calls
                thought, closer, _ = rest[at:].partition("</think>")
                thoughts.append(thought)
                at += len(thought) + len(closer)
            case "</think>":  # never opened: all before it was reasoning
                thoughts.append("".join(content))
                content.clear()
            case "<tool_call>":
                call, at, closed = _read_call(rest, at)
                calls.append(call)
                unbalanced += not closed
            case "</tool_call>":
                unbalanced += 1
    reasoning = "\n".join(thoughts).strip() if thoughts else None
    return Reply("".join([*content, rest[at:]]).strip(), tuple(calls), reasoning, text, unbalanced)
