"""Splits a reply into reasoning, calls and content. No text makes it raise."""

import functools
import re
from collections.abc import Sequence

from agentrl.chat.syntaxes import SYNTAXES, Syntax, broken
from agentrl.episode import Call, Json, Reply


@functools.cache
def _markers(syntax: Syntax, calls_only: bool = False) -> re.Pattern[str]:
    patterns = {"call": syntax.opener, "closer": re.escape(syntax.closer)}
    if not calls_only:
        think, thought = map(re.escape, syntax.think)
        patterns |= {"think": think, "thought": thought, "filler": "|".join(map(re.escape, syntax.filler))}
    return re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in patterns.items() if pattern))


def _read_calls(text: str, at: int, syntax: Syntax, tools: Sequence[Json]) -> tuple[list[Call], int, bool]:
    """The calls whose opener ends at `at`, the index after them, and whether the opener got its partner."""
    try:
        calls, at = syntax.read(text, at, tools)
        if closer := re.compile(r"\s*" + re.escape(syntax.closer)).match(text, at):
            return calls, closer.end(), True
        reason = f"expected {syntax.closer} after the call"
    except ValueError as error:
        reason = str(error)
    marker = _markers(syntax, calls_only=True).search(text, max(at, 1))  # an opener can be empty
    if marker and marker.lastgroup == "closer":
        return [broken(reason)], marker.end(), True
    return [broken(reason)], marker.start() if marker else len(text), not syntax.closer


def parse_reply(
    text: str, thinking: bool = False, syntax: Syntax = SYNTAXES["hermes"], tools: Sequence[Json] = ()
) -> Reply:
    """`thinking` says that the prompt has already opened a think block."""
    rest = syntax.think[0] * thinking + text
    content: list[str] = []
    thoughts: list[str] = []
    calls: list[Call] = []
    unbalanced = at = 0
    while marker := _markers(syntax).search(rest, at):
        content.append(rest[at : marker.start()])
        at = marker.end()
        match marker.lastgroup:
            case "think":  # calls drafted in here are not calls
                thought, closer, _ = rest[at:].partition(syntax.think[1])
                thoughts.append(thought)
                at += len(thought) + len(closer)
            case "thought":  # never opened: all before it was reasoning
                thoughts.append("".join(content))
                content.clear()
            case "call":
                found, at, closed = _read_calls(rest, at, syntax, tools)
                calls += found
                unbalanced += not closed
            case "closer":
                unbalanced += 1
    reasoning = "\n".join(thoughts).strip() if thoughts else None
    return Reply("".join([*content, rest[at:]]).strip(), tuple(calls), reasoning, text, unbalanced)
