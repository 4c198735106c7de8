"""Splits a reply into reasoning, calls and content. No text makes it raise."""

import functools
import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from agentrl.chat.syntaxes import SYNTAXES, Syntax, malformed_call
from agentrl.episode import Call, Json, Reply


class _Markers(NamedTuple):
    """A syntax's markers as patterns. In the first two, a match's `lastgroup` says which marker it is."""

    any_marker: re.Pattern[str]
    call_marker: re.Pattern[str]  # an opener or a closer
    next_closer: re.Pattern[str]  # a closer after nothing but whitespace


class _CallBlock(NamedTuple):
    """What stands between an opener and its closer."""

    calls: list[Call]
    end: int  # the index after the block
    closed: bool
    is_irregular: bool = False


class Part(NamedTuple):
    """A stretch of a reply. Markers that say nothing are in none."""

    kind: Literal["text", "thought", "think_closer", "calls", "closer"]  # a closer is one without an opener
    written: str
    thought: str = ""
    calls: Sequence[Call] = ()
    is_unbalanced: bool = False
    is_irregular: bool = False  # its calls were read, but no inference server would read them


def parse_reply(
    text: str, thinking: bool = False, syntax: Syntax = SYNTAXES["hermes"], tools: Sequence[Json] = ()
) -> Reply:
    """Parses what a model wrote. A call that can't be read is kept, with its `error`.

    `thinking` says that the prompt has already opened a think block. `tools` give types to arguments, in a syntax that
    writes them as bare text.
    """
    return join_parts(text, split_reply(text, thinking, syntax, tools))


def split_reply(text: str, thinking: bool, syntax: Syntax, tools: Sequence[Json], in_json: bool = False) -> list[Part]:
    """The parts of a reply. If its answer is known to be `in_json`, a marker in that is only part of a string."""
    source = syntax.think_opener + text if thinking else text
    markers = _compile_markers(syntax)

    parts = []
    position = 0
    while marker := markers.any_marker.search(source, position):
        before = source[position : marker.start()]
        if in_json and (before.strip() or not marker[0].strip()):
            break
        parts.append(Part("text", before))
        position = marker.end()

        match marker.lastgroup:
            case "think_opener":  # calls that are drafted in the block are not calls
                thought, closer, _ = source[position:].partition(syntax.think_closer)
                position += len(thought) + len(closer)
                parts.append(Part("thought", source[marker.start() : position], thought))
            case "think_closer":
                parts.append(Part("think_closer", marker[0]))
            case "opener":
                calls, position, closed, is_irregular = _read_call_block(source, position, syntax, markers, tools)
                written = source[marker.start() : position]
                parts.append(Part("calls", written, calls=calls, is_unbalanced=not closed, is_irregular=is_irregular))
            case "closer":
                parts.append(Part("closer", marker[0], is_unbalanced=True))
    return [*parts, Part("text", source[position:])]


def join_parts(text: str, parts: Sequence[Part]) -> Reply:
    """The reply whose `text` has these parts."""
    content: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        if part.kind == "text":
            content.append(part.written)
        elif part.kind == "thought":
            thoughts.append(part.thought)
        elif part.kind == "think_closer":  # the block was never opened, so all before it was reasoning
            thoughts.append("".join(content))
            content.clear()

    return Reply(
        content="".join(content).strip(),
        calls=tuple(call for part in parts for call in part.calls),
        reasoning="\n".join(thoughts).strip() if thoughts else None,
        text=text,
        unbalanced_tags=sum(part.is_unbalanced for part in parts),
    )


def marker_pattern(syntax: Syntax) -> str:
    """A regular expression for all of the syntax's markers."""
    return _compile_markers(syntax).any_marker.pattern


def _read_call_block(text: str, position: int, syntax: Syntax, markers: _Markers, tools: Sequence[Json]) -> _CallBlock:
    """Reads the calls whose opener ends at `position`."""
    try:
        calls, position, is_irregular = syntax.read(text, position, tools)
    except ValueError as error:
        reason = str(error)
    else:
        closer = markers.next_closer.match(text, position)
        if closer:
            return _CallBlock(calls, closer.end(), closed=True, is_irregular=is_irregular)
        reason = f"expected {syntax.closer} after the call"

    # A malformed block reaches to the next closer or opener. An opener can be empty, and must not be found again.
    calls = [malformed_call(reason)]
    marker = markers.call_marker.search(text, max(position, 1))
    if marker and marker.lastgroup == "closer":
        return _CallBlock(calls, marker.end(), closed=True)
    end = marker.start() if marker else len(text)
    return _CallBlock(calls, end, closed=not syntax.closer)


@functools.cache
def _compile_markers(syntax: Syntax) -> _Markers:
    call_patterns = {"opener": syntax.opener, "closer": re.escape(syntax.closer)}
    other_patterns = {
        "think_opener": re.escape(syntax.think_opener),
        "think_closer": re.escape(syntax.think_closer),
        "filler": "|".join(map(re.escape, syntax.fillers)),
    }
    return _Markers(
        any_marker=_any_named(call_patterns | other_patterns),
        call_marker=_any_named(call_patterns),
        next_closer=re.compile(r"\s*" + re.escape(syntax.closer)),
    )


def _any_named(patterns: dict[str, str]) -> re.Pattern[str]:
    """Matches any of the patterns that are not empty, each in a group of its name."""
    groups = [f"(?P<{name}>{pattern})" for name, pattern in patterns.items() if pattern]
    return re.compile("|".join(groups))
