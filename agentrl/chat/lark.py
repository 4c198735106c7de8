"""Writes a grammar in llguidance's dialect of Lark, rule by rule.

Its lexer takes the longest match and never steps back. So where a grammar has a choice, each alternative must be one
literal that is long enough to tell it from the others, and free text is one terminal with the literal that ends it.
"""

import json
import re
from collections.abc import Iterable, Mapping

from agentrl.chat.masks import GrammarError
from agentrl.episode import Json

MAX_CHARS = 2**20
ANY_TEXT = "/(?s:.*)/"
# With free white space, a small model often writes nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex(pattern: str) -> str:
    r"""A pattern in which \d and \w mean what they do in JSON Schema."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def holding(markers: Iterable[str]) -> str:
    """A terminal for any text with one of the markers in it."""
    return f"({ANY_TEXT} ({' | '.join(map(quoted, markers))}) {ANY_TEXT})"


class LarkWriter:
    """Each method returns a piece that can stand in a rule. `special_ids` are the tokens that no text matches."""

    def __init__(self, special_ids: Mapping[str, int]) -> None:
        self._special_ids = special_ids
        longest_first = sorted(special_ids, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._bodies: dict[str, str] = {}  # by name
        self._names: dict[tuple[str, str], str] = {}  # by prefix and body
        self._chars = 0

    def text(self, start: str) -> str:
        """The whole grammar."""
        return "".join(f"{name}: {body}\n" for name, body in {"start": start, **self._bodies}.items())

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(alternatives))

    def declare(self) -> str:
        """The name of a rule that refers to itself, for `define`."""
        name = f"rule{len(self._bodies)}"
        self._bodies[name] = ""
        return name

    def define(self, name: str, *alternatives: str) -> None:
        self._bodies[name] = " | ".join(alternatives)
        self._chars += len(self._bodies[name])
        if self._chars > MAX_CHARS:
            raise GrammarError(f"its grammar would have more than {MAX_CHARS:,} characters")

    def literal(self, text: str) -> str:
        """Text of the template, in which control tokens count as such."""
        pieces = []
        for piece in filter(None, self._special.split(text)):
            pieces.append(f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else quoted(piece))
        return " ".join(pieces)

    def terminal(self, expression: str, then: str = "") -> str:
        """Text that matches the expression, and the literal that ends it."""
        plain = self._special.split(then, maxsplit=1)[0]
        name = self._named("TEXT", f"({expression}) {quoted(plain)}" if plain else expression)
        return f"{name} {self.literal(then[len(plain) :])}".rstrip()

    def json(self, schema: Json) -> str:
        """JSON that fits the schema."""
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE})}")

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = f"{prefix}{len(self._bodies)}"
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]
