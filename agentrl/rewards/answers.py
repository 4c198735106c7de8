"""Whether a text states an answer. A list of guesses states none."""

import re
import unicodedata
from collections.abc import Sequence, Set
from decimal import Decimal

_NUMBER = re.compile(
    r"""(?<![0-9A-Za-z_]) (?<!\d[.:])                          # not inside a word, a decimal or a time
        -? (?: \d{1,3}(?:,\d{3})+(?!\d) (?:\.\d+)? | \d+(?:\.\d+)? | \.\d+ ) (?:e[-+]?\d{1,3})?
        (?![.:]?\d)""",
    re.VERBOSE,
)
_TERM = r"[\d(][\d.,()]*"
_WORKING = re.compile(rf"(?<![\d.,()])-?{_TERM}(?:\s*(?:\*\*|[-+*/×÷^x])\s*-?{_TERM})+\s*(?:=|is\b|equals\b|等于)")
_LETTER = r"[^\W\u2e80-\ud7ff]"  # but no Chinese one, since its words have no spaces between them
_INSIDE_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}")
_SENTENCE_END = re.compile(r"[.!?]\s|[。\n]")


def _plain(text: str) -> str:
    return " ".join(filter(None, unicodedata.normalize("NFKC", text).replace("−", "-").casefold().split(" ")))


def numbers_in(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(_plain(text))}


def _has_phrase(text: str, phrase: str) -> bool:
    """In whole words."""
    starts = (found.start() for found in re.finditer(f"(?={re.escape(phrase)})", text))
    return any(not _INSIDE_WORD.match(text, at) and not _INSIDE_WORD.match(text, at + len(phrase)) for at in starts)


def stated(text: str, answers: Sequence[str], given: Set[Decimal] = frozenset()) -> list[bool]:
    """For each answer, whether `text` states it.

    A number counts if it equals the answer and no rival stands in its sentence or a later one. A rival is a number
    that is no answer, no operand of shown working ("245 × 73 ="), and not among those `given` to the model.
    """
    text, golds = _plain(text), [_plain(answer).strip() for answer in answers]
    numeric = [_NUMBER.fullmatch(gold) and not re.match(r"0\d", gold) for gold in golds]  # 02134 is a code
    values = [numbers_in(gold).pop() if number else None for gold, number in zip(golds, numeric, strict=True)]
    harmless = set(given).union(*map(numbers_in, golds))
    claimed: set[Decimal] = set()
    for sentence in _SENTENCE_END.split(_WORKING.sub(" ", text)):
        numbers = numbers_in(sentence)
        claimed = claimed | numbers if numbers <= harmless else set()
    return [
        _has_phrase(text, gold) if value is None else value in claimed
        for gold, value in zip(golds, values, strict=True)
    ]
