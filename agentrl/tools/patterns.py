"""JSON Schema's regular expressions, which are ECMA-262's. They run in a worker, since one can backtrack for years."""

import functools
import re
from collections.abc import Callable

from agentrl.system.workers import TimeLimited, serve

CPU_SECONDS = 0.25  # for one search

_PYTHON_ANCHOR = re.compile(r"(?<!\\)\\[AZ]")  # JavaScript would read it as a letter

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
    """The pattern's search function.

    The standard asks for Unicode mode. Schemas also hold patterns that are valid only without it, such as [\\w-.], and
    pydantic passes Python's own on, such as (?P<name>...).
    """
    import regress  # late, since `make gpu` runs on hosts without it

    if not _PYTHON_ANCHOR.search(pattern):
        for flags in ("u", ""):
            try:
                return regress.Regex(pattern, flags).find
            except regress.RegressError:
                continue
    try:
        return re.compile(pattern).search
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(str(error)) from None


if __name__ == "__main__":
    _search("a", "a")  # imports, outside any call's limit
    serve(_search)
