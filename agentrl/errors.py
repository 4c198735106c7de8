"""Failures that reach the user as one short message."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting or file is wrong. The command exits 2."""


class RunError(RuntimeError):
    """The machinery failed while running. The command exits 1."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, if any is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def brief(error: BaseException) -> str:
    """Another library's exception, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
