"""The process in which Math-Verify compares two expressions. Its own time limit works only on a main thread."""

import logging
import re
from typing import Any

from agentrl.system.workers import serve

_RELATIVE_TOLERANCE = 1e-4
_ROOT_SIGN = re.compile(r"√\s*(?:\(([^()]*)\)|(\d+(?:\.\d+)?|\w))")
_BARE_PI = re.compile(r"π|(?<![\\a-z])pi\b")


def is_equivalent(gold: str, claim: str) -> bool:
    import math_verify

    parsed_gold = _parse(gold)
    parsed_claim = _parse(claim)
    if not math_verify.verify(parsed_gold, parsed_claim, timeout_seconds=None):
        return False
    return not _only_round_alike(parsed_gold[0], parsed_claim[0])


def _parse(text: str) -> list[Any]:
    """The whole text as one expression. In a box, Math-Verify picks no part of it."""
    import math_verify

    text = _ROOT_SIGN.sub(lambda root: rf"\sqrt{{{root[1] or root[2]}}}", text)
    text = _BARE_PI.sub(r"\\pi ", text)
    extraction = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    return math_verify.parse(rf"\boxed{{{text}}}", extraction, extraction_mode="first_match", parsing_timeout=None)


def _only_round_alike(gold: Any, claim: Any) -> bool:
    """Math-Verify rounds to 6 decimals, which makes all tiny numbers equal."""
    try:
        first = float(gold)
        second = float(claim)
    except (TypeError, ValueError, OverflowError):  # no number
        return False
    is_tiny = abs(first - second) < 1e-5
    return is_tiny and abs(first - second) > _RELATIVE_TOLERANCE * max(abs(first), abs(second))


if __name__ == "__main__":
    logging.disable()
    is_equivalent(r"\sqrt{8} + x", r"2\sqrt{2} + \frac{2x}{2}")  # imports and warms up, outside any call's limit
    serve(is_equivalent)
