"""Rows from JSONL and JSON files.

ijson would not do: it names no line, lets repeated keys and lone surrogates through, and reads a string of any length.
"""

import itertools
import re
from collections.abc import Iterator
from typing import IO, Any

from agentrl.data.source_row import MAX_ROW_CHARS, ROW_TOO_LONG, SourceRow, checked_lines
from agentrl.errors import InputError
from agentrl.system.files import strict_json
from agentrl.system.files.text import check_utf8, stream_text

_WINDOW_CHARS = 256 * 1024  # most rows fit, so that they are parsed at the first try
_WHITESPACE = re.compile(r"\s*")
_STRING = re.compile(r'"(?:[^"\\]++|\\.?)*+"?', re.DOTALL)
_DEPTH_CHANGES = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_ALL_BUT_BRACKETS = bytes(byte for byte in range(256) if byte not in _DEPTH_CHANGES)


def jsonl_rows(file: IO[bytes], name: str) -> Iterator[SourceRow]:
    """Streams a row from each line that is not blank."""
    for number, line in enumerate(checked_lines(file, name), 1):
        if line.isspace():
            continue
        try:
            value = strict_json.loads(line)
        except ValueError as error:
            raise InputError(f"{name}:{number}: not valid JSON: {error}. JSONL has one object a line.") from None
        yield SourceRow(f"{name}:{number}", value)


def json_rows(file: IO[bytes], name: str) -> Iterator[SourceRow]:
    """The rows of an array, or indented rows that follow each other.

    They are parsed one by one, so that each has its own line number, and the limits apply to each.
    """
    text = _TextWindow(file, name)
    is_array = text.skip("[")
    has_more = not text.skip("]") if is_array else not text.is_at_end()

    while has_more:
        where = f"{name}:{text.line}"
        try:
            value = text.read_value()
        except InputError:  # it names its line already
            raise
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None

        if is_array:
            has_comma = text.skip(",")
            has_more = not text.skip("]")
            if has_more and not has_comma:
                raise InputError(f"{where}: not valid JSON: a comma or the array's end must follow this row")
        else:
            has_more = not text.is_at_end()
        yield SourceRow(where, value)

    if not text.is_at_end():
        raise InputError(f"{name}:{text.line}: not valid JSON: more follows the array's end")


class _TextWindow:
    """A place in a file's text. It holds only as much of the text as the longest row needs."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.line = 1
        self._name = name
        self._chunks = stream_text(file)
        self._text = ""
        self._position = 0

    def is_at_end(self) -> bool:
        """Moves past any whitespace."""
        while self._fill(1):
            space = _WHITESPACE.match(self._text, self._position)
            assert space
            self._move_to(space.end())
            if self._position < len(self._text):
                return False
        return True

    def skip(self, mark: str) -> bool:
        """Moves past the character `mark`, if it comes next."""
        if self.is_at_end() or self._text[self._position] != mark:
            return False
        self._move_to(self._position + 1)
        return True

    def read_value(self) -> Any:
        """Moves past the row that starts here. Raises ValueError."""
        self._fill(_WINDOW_CHARS)
        try:
            return self._parse()
        except ValueError:
            pass

        # Its end is found without parsing, since the values of a long row take many times the memory of its text.
        size = _WINDOW_CHARS
        while self._fill(size) and not _closes(self._text[self._position : self._position + size]):
            if size == MAX_ROW_CHARS:
                raise ValueError(f"{ROW_TOO_LONG}, or a bracket or quote in it is never closed")
            size = min(4 * size, MAX_ROW_CHARS)
        return self._parse()

    def _parse(self) -> Any:
        try:
            value, end = strict_json.read_at(self._text, self._position)
        except ValueError as error:
            raise ValueError(f"the row that starts here is not valid JSON: {error}") from None
        if end - self._position > MAX_ROW_CHARS:
            raise ValueError(ROW_TOO_LONG)
        self._move_to(end)
        return value

    def _fill(self, size: int) -> bool:
        """Reads on until `size` characters lie ahead. False if the file ends first."""
        ahead = len(self._text) - self._position
        chunks = []
        while ahead < size and (chunk := next(self._chunks, None)) is not None:
            chunks.append(chunk)
            ahead += len(chunk)
        if chunks:
            self._text = "".join([self._text[self._position :], *chunks])
            self._position = 0
            check_utf8(self._text, self._name, self.line)
        return ahead >= size

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position


def _closes(text: str) -> bool:
    """Whether the bracket with which the text starts is closed within it."""
    brackets = _STRING.sub("", text).encode().translate(None, _ALL_BUT_BRACKETS)
    return 0 in itertools.accumulate(map(_DEPTH_CHANGES.__getitem__, brackets))
