"""Reads arguments that are written much like JSON, but with other strings and bare keys. It evaluates nothing.

Python's way, as LFM2 has it:   (city='Oslo', days=[1, 2], metric=True)
Gemma 4's way:                  {city:<|"|>Oslo<|"|>,days:[1,2],metric:true}
"""

import re
from collections.abc import Callable
from typing import Any

from agentrl.episode import Json
from agentrl.system.files import strict_json

GEMMA_QUOTE = '<|"|>'
MAX_DEPTH = 64

_SPACE = re.compile(r"\s*")
_GEMMA_STRING = re.compile(rf"{re.escape(GEMMA_QUOTE)}(.*?){re.escape(GEMMA_QUOTE)}", re.DOTALL)
_QUOTED_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED_CHARS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_BARE_KEY = re.compile(r"[^\s:=,(){}\[\]<]+(?: [^\s:=,(){}\[\]<]+)*")
_BARE_VALUE = re.compile(r"[\w.+-]+")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class LiteralReader:
    """Reads `text` from `position` on, which it advances. Its methods raise only ValueError."""

    def __init__(self, text: str, position: int) -> None:
        self._text = text
        self.position = position
        self._depth = 0

    def expect(self, marker: str) -> None:
        if not self._skip(marker):
            raise ValueError(f"expected {marker}")

    def read_items(self, read_item: Callable[[], Any], closer: str) -> list[Any]:
        """Items with commas between them, up to and including the closer."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError("the value is nested too deeply")

        items = []
        while not self._skip(closer):
            items.append(read_item())
            if not self._skip(","):
                self.expect(closer)
                break
        self._depth -= 1
        return items

    def read_fields(self, separator: str, closer: str) -> Json:
        """Keys and values with `separator` between each two, up to and including the closer."""
        fields: Json = {}

        def read_field() -> None:
            key = self._read_string()
            if key is None:
                key = self.read_name()
            if key in fields:
                raise ValueError(f"the key {key!r} appears twice")
            self.expect(separator)
            fields[key] = self.read_value()

        self.read_items(read_field, closer)
        return fields

    def read_name(self) -> str:
        name = self._match(_BARE_KEY)
        if not name:
            raise ValueError("expected a name")
        return name[0]

    def read_value(self) -> Any:
        if self._skip("{"):
            return self.read_fields(":", "}")
        if self._skip("["):
            return self.read_items(self.read_value, "]")
        string = self._read_string()
        if string is not None:
            return string

        word = self._match(_BARE_VALUE)
        if not word:
            raise ValueError("expected a value")
        return strict_json.loads(_PYTHON_WORDS.get(word[0], word[0]))

    def _read_string(self) -> str | None:
        raw = self._match(_GEMMA_STRING)
        if raw:
            return raw[1]
        quoted = self._match(_QUOTED_STRING)
        if not quoted:
            return None
        text = _ESCAPE.sub(_unescape, quoted[0][1:-1])
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON escapes some characters as two halves

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self._text, self._after_space())
        if match:
            self.position = match.end()
        return match

    def _skip(self, marker: str) -> bool:
        start = self._after_space()
        found = self._text.startswith(marker, start)
        if found:
            self.position = start + len(marker)
        return found

    def _after_space(self) -> int:
        space = _SPACE.match(self._text, self.position)
        assert space
        return space.end()


def _unescape(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) > 1:
        return chr(int(code[1:], 16))
    return _ESCAPED_CHARS.get(code, escape[0])  # as in Python, an unknown escape keeps its backslash
