"""Replies that are only a list. They offer each item alike, so they assert none."""

import re
from collections.abc import Sequence

from agentrl.rollout.rewards.prose import FUNCTION_WORDS, words_in

_MIN_OTHER_ITEMS = 3  # with fewer, it may be an address, as in "Paris, Texas, USA"
_MAX_ITEM_WORDS = 5
_GAP = r"(?:[,;]? (?:or|and) |[,;]?\s{1,3})"
_MARK = r"(?:\(?[A-Ja-j][.)] |(?<=\n)[-*•] )?[$€£*(\"']{0,3}"  # a label or a bullet, and what opens an item
_NUMBERS = re.compile(rf"\D*+\d[\d.]*+(?:{_GAP}{_MARK}-?\d[\d.]*+)++\D*+")
_WORD = re.compile(r"[A-Za-z][A-Za-z-]{2,}")  # shorter words hold sentences together in many languages
_LEAD_IN = re.compile(r"(?:\b(?:is|are|was|be)|:)\s")


def lists_items(text: str, answers: Sequence[str]) -> bool:
    """Whether the text is an answer among other short items, of whatever kinds, with commas between them."""
    items = {item.strip(" .").casefold() for item in text.split(", ")}
    right = {answer.strip(" .").casefold() for answer in answers}
    are_short = all(len(item.split()) <= _MAX_ITEM_WORDS for item in items - right)
    return are_short and bool(items & right) and len(items - right) >= _MIN_OTHER_ITEMS


def lists_numbers(text: str) -> bool:
    """Whether all of the text's numbers stand in one list."""
    return _NUMBERS.fullmatch(text) is not None


def lists_words(before: str, after: str, answer: str, question: str) -> bool:
    """Whether the words around the answer make no sentence, as in "positive negative neutral"."""
    *lead_in, before = _LEAD_IN.split(before)
    words = f"{before} {after}".strip(" .!\"'*").split()
    if not words or not all(_WORD.fullmatch(word) and word.casefold() not in FUNCTION_WORDS for word in words):
        return False
    if lead_in:  # "It is light blue"
        return len(words) >= _MIN_OTHER_ITEMS

    row = f"{before} {answer.split()[0]} {after}".strip(" .!\"'*").split()
    if all(word.istitle() for word in row):  # "Pacific Ocean" and "Martin Luther King" are names
        return len(words) > (2 if row[-1] == answer else 1)
    if all(word.islower() for word in row) or all(word.isupper() for word in row):
        return True
    # The items of a list look alike. "Order shipped" and "Whales eat krill" begin as sentences do.
    are_alike = all(word.islower() for word in row[1:])
    return are_alike and len(words) > 1 and not words_in(" ".join(words)) & words_in(question)
