"""Makes text from a model, a tool or a file safe to print."""

import re

_UNSAFE_CHARACTER = re.compile(
    "["
    r"\x00-\x08\x0b-\x1f\x7f-\x9f"  # control codes, but for tab and line feed
    r"\u202a-\u202e\u2066-\u2069"  # changes of writing direction
    r"\ud800-\udfff"  # lone surrogates, which can't be encoded
    "]"
)


def printable(text: str) -> str:
    """The text, with each character that would steer the terminal spelled out as in JSON."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"\\u{ord(match.group()):04x}", text)
