"""JSON Schema's regular expressions. They run in a worker, since one can backtrack for years.

There is one dialect, as the standard has it: ECMA-262's, in Unicode mode. Schemas from pydantic and zod also hold a few
spellings that are errors there, but whose meaning is plain. `_standard_spelling` rewrites those.
"""

import functools
import re
from collections.abc import Callable

from agentrl.system.workers import TimeLimited, serve

CPU_SECONDS = 0.25  # for one search

_ESCAPE = r"\\[pPu]\{[\w=]*\}|\\."
_TOKEN = re.compile(rf"\[(?:\\.|[^\]\\])*\]?|{_ESCAPE}|\{{(?:\d+,?|\d*,\d+)\}}|\(\?P<|\(\?P=\w+\)|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SET_ESCAPE = re.compile(r"\\[dDsSwWpP]")
_LEADING_FLAGS = re.compile(r"\(\?([imsu]+)\)")
_RESPELLED = {r"\A": "(?<![^])", r"\Z": "(?![^])", r"\z": "(?![^])", "(?P<": "(?<", "{": r"\{", "}": r"\}", "]": r"\]"}

_search_in_worker = TimeLimited("agentrl.tools.patterns", CPU_SECONDS)


class PatternTooSlow(Exception):
    """A search ran out of time."""

    def __init__(self, pattern: str) -> None:
        super().__init__(f"a value takes too long to check against the pattern {pattern!r}")


def check_pattern(pattern: object) -> bool:
    """Raises ValueError for a string that is no regular expression."""
    if isinstance(pattern, str):
        _compile(pattern)
    return True


def matches(pattern: str, text: str) -> bool:
    """Whether the pattern occurs in the text. Raises PatternTooSlow."""
    found = _search_within_limit(pattern, text)
    if found is None:
        raise PatternTooSlow(pattern)
    return found


@functools.lru_cache(maxsize=1024)  # a call is checked before it runs, and again for its reward
def _search_within_limit(pattern: str, text: str) -> bool | None:
    try:
        return _search_in_worker(pattern, text)
    except TimeoutError:
        return None


def _search(pattern: str, text: str) -> bool:
    return _compile(pattern)(text.encode(errors="replace").decode()) is not None


@functools.lru_cache(maxsize=4096)
def _compile(pattern: str) -> Callable[[str], object]:
    """The pattern's search function."""
    import regress  # late, since `make gpu` runs on hosts without it

    flags = "u"
    if leading := _LEADING_FLAGS.match(pattern):
        flags += leading[1]
        pattern = pattern[leading.end() :]
    try:
        return regress.Regex("".join(map(_standard_spelling, _TOKEN.findall(pattern))), flags).find
    except regress.RegressError as error:
        raise ValueError(str(error)) from None


def _standard_spelling(token: str) -> str:
    if token.startswith("["):
        return _standard_class(token)
    if token.startswith("{,"):
        return "{0" + token[1:]
    if token.startswith("(?P="):
        return rf"\k<{token[4:-1]}>"
    return _RESPELLED.get(token) or _standard_escape(token)


def _standard_class(text: str) -> str:
    """A hyphen beside a set, as in [\\w-.], stands for itself."""
    tokens = _CLASS_TOKEN.findall(text)
    spelled = []
    for before, token, after in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        is_plain_hyphen = token == "-" and (_SET_ESCAPE.match(before) or _SET_ESCAPE.match(after))
        spelled.append(r"\-" if is_plain_hyphen else _standard_escape(token))
    return "".join(spelled)


def _standard_escape(token: str) -> str:
    """A backslash may stand before any punctuation, as in \\@."""
    if len(token) == 2 and token[0] == "\\" and not (token.isascii() and token[1].isalnum()):
        return rf"\u{{{ord(token[1]):x}}}"
    return token


if __name__ == "__main__":
    _search("a", "a")  # imports, outside any call's limit
    serve(_search)
