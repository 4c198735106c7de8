"""The numbers that a text claims. Whole numbers, decimals, fractions and percentages are compared exactly."""

import re
from collections.abc import Iterator, Sequence, Set
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from agentrl.rollout.rewards.prose import (
    ANSWER_MARKER,
    HEDGE,
    SENTENCE_END,
    is_asked,
    is_denied,
    is_rejected,
    normalize,
    without_text_commands,
)

_NUMBER_PATTERN = r"""
    (?<![\dA-Za-z_]) (?<!\d[.:])                  # not inside a word, a decimal or a time
    -?
    (?: \d{1,3} (?:,\d{3})+ (?!\d) (?:\.\d+)?     # 17,885.5
      | \d+ (?:\.\d+)?                            # 17885.5
      | \.\d+                                     # .5
    )
    (?: e[-+]?\d{1,3} )?                          # an exponent
    (?![.:]?\d)                                   # nor the start of a longer number or a time
"""
_FRACTION = r"""
    (?<![\dA-Za-z_/^]) (?<!\d[.:,])
    (?P<sign>-?) (?: (?P<whole>\d{1,30}) [ ] )? (?P<numerator>\d{1,30}) / (?P<denominator>[1-9]\d{0,29})
    (?![.:,/]?\d)                                 # nor a date
"""
_NUMBER = re.compile(_NUMBER_PATTERN, re.VERBOSE)
_QUANTITY = re.compile(
    rf"(?: {_FRACTION} | (?P<number>{_NUMBER_PATTERN}) ) (?P<percent> [ ]?% | [ ]per[ ]?cent\b )?", re.VERBOSE
)
_UNIT = re.compile(r" ?°[cf]?| ?[a-z]{2,20}(?:[ /][a-z]{1,20}){0,3}| [mgslh](?:/[a-z]{1,3})?")
_NO_UNIT = re.compile(r"\b(?:pi|or|not|sqrt|squared|cubed|factorial|[xyz]{2,3})\b")

_LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,|\\ )\s?(?=\d{3}(?!\d))")
_SPACED_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d\s)[1-9]\d{0,2}(?: \d{3}){1,9}(?!\d)")
_SCALE_EXPONENTS = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SCALE = re.compile(rf"(?<=\d) ?({'|'.join(_SCALE_EXPONENTS)})\b")
# From LaTeX and typography to plain arithmetic, in this order.
_REWRITES = [
    (re.compile(r"\\(?:left|right|displaystyle)\b|\\[!,;]"), ""),
    (re.compile(r"\\([$%])"), r"\1"),
    (re.compile(r"\\times|\\cdot|·"), "×"),
    (re.compile(r"\\div"), "÷"),
    (re.compile(r"\^\{?\\circ\}?|\\degree"), "°"),
    (re.compile(r"(?<=\d) ?(?=\\[dt]?frac)"), " "),
    (re.compile(r"\\[dt]?frac ?(?:\{(-?\d{1,30})\}|(\d)) ?(?:\{(\d{1,30})\}|(\d))"), r"\1\2/\3\4"),
    (re.compile(r"(?<![^\s(])–(?=[$€£¥]?\d)|\b(?:negative|(?<=\bis )minus) (?=[$€£¥]?\d)"), "-"),
    (re.compile(r"-[$€£¥](?=\.?\d)"), "-"),
    (re.compile(r"(?<=[a-z]) ?\^(?:\{[23]\}|[23](?!\d))"), ""),  # a unit's power, as in m^2
]
_POWER_OF_TEN = re.compile(r"(?<=\d) ?[×x*] ?10\^(?:\{([-+]?\d{1,3})\}|([-+]?\d{1,3})(?!\d))")

# A number that these signs touch is not claimed itself, as in 4π, √9 and 2^4.
_BOUND_BEFORE = re.compile(r"(?:√\(?|sqrt ?[({]?|frac\{|\}\{|\^[{(]?|±|\\pm ?|(?:π|pi ?)/)\Z")
_BOUND_AFTER = re.compile(r" ?(?:π|\\?pi\b|√|\\?sqrt|\^)|[xyzi]\b|\}\{")
_BOUND_BEFORE_CHARS = 8

# Arithmetic that is shown before its result, such as "245 × 73 =". A chain is consumed even where no result follows,
# or each of its operands would start a search of its own.
_OPERAND = r"-?[\d(][\d.,()]*+"
_OPERATOR = r"(?:\*\*|[-+*/×÷^x])"
_EQUALS = r"(?:=|is\b|equals\b|等于)"
_CHAIN = re.compile(rf"(?<![\d.,()]){_OPERAND}(?:(?:\s*+{_OPERATOR}\s*+{_OPERAND})++(?P<equals>\s*+{_EQUALS})?)?")

# What a model says about its own work, as in "I used 2 tools".
_EFFORT = (
    r"\d{1,3} (?:[a-z]{1,12} )?(?:tools?|calls?|steps?|times|attempts?|tries|searche?s?|quer(?:y|ies)|decimals?)\b"
)
_OWN_EFFORT = re.compile(
    r"\b(?:i(?:'ve| have)? (?:[a-z]{1,12} )?(?:used|made|called|ran|needed|tried|checked|verified)|using|rounded)"
    rf"(?: [a-z]{{1,12}}){{0,3}} {_EFFORT}(?:(?:,| and| in) {_EFFORT}){{0,3}}",
    re.IGNORECASE,
)
_EFFORT_AFTER_RESULT = re.compile(
    r"\A((?:it is |it's )?[^a-z]{1,40}?)\b(?:we|it|this|that) (?:took|needed|used|required)"
    rf"(?: [a-z]{{1,12}})? {_EFFORT}"
)
_LINE_OF_A_LIST = re.compile(r"^([-*• ]*+[\d.,/]*\d)[* ]*+\n(?=[-*• ]*+[\d.,/]++[* ]*+$)", re.MULTILINE)
_OR_IN_WORDS = re.compile(r"\d,? or |\bor \$?-?\d")  # beside the only number, as in "4 or five"
_NOUN = re.compile(r" (?!(?:is|was|and|too|then|as|if|in|also|now)\b)([a-z]{2,20})")
_CONCLUSION = re.compile(r"\b(?:answer|result|total|so|therefore|thus|hence|but|however|no|not|sorry|also|may|mean)\b")

_ROUNDING_DECIMALS = 6  # with this many, a decimal stands for a fraction, as in Math-Verify


class Quantity(NamedTuple):
    """A number as it is written."""

    value: Decimal | Fraction
    is_percent: bool = False

    def states(self, answer: "Quantity") -> bool:
        """50% states 50 and 0.5, and both state 50%."""
        if self.is_percent == answer.is_percent:
            return _is_same(self.value, answer.value)
        percentage, other = (self, answer) if self.is_percent else (answer, self)
        return _is_same(percentage.value, other.value) or _is_same(percentage.value / 100, other.value)

    def latex(self) -> str:
        digits = f"{self.value:f}" if isinstance(self.value, Decimal) else str(self.value)
        return rf"{digits}\%" if self.is_percent else digits

    def approximates(self, answer: "Quantity") -> bool:
        """Whether it is a decimal that rounds the fraction `answer`, as 0.67 does 2/3."""
        if not isinstance(self.value, Decimal) or not isinstance(answer.value, Fraction):
            return False
        value = self.value.scaleb(-2) if self.is_percent else self.value
        return _rounds(value, answer.value, least_decimals=2)


class _Mention(NamedTuple):
    quantity: Quantity
    digits: set[Decimal]  # the numbers that it is written with: two for a fraction
    is_bound: bool  # it is a part of an expression
    span: tuple[int, int]  # in its sentence
    noun: str | None  # what it counts


def numbers_in(text: str) -> set[Decimal]:
    """The values of all numbers in the text."""
    return {_decimal(number) for number in _NUMBER.findall(_plain_arithmetic(text))}


def read_quantity(text: str, with_unit: bool = False) -> Quantity | None:
    """The value of a text that is one number, such as "$1,200" or "\\frac{2}{3}". A unit may follow `with_unit`."""
    text = _with_exponents(_plain_arithmetic(text)).strip().strip("$€£¥ ").removesuffix(".")
    match = _QUANTITY.match(text)
    if not match:
        return None
    rest = text[match.end() :]
    if rest and not (with_unit and _UNIT.fullmatch(rest) and not _NO_UNIT.search(rest)):
        return None
    return _quantity(match)


def claimed_numbers(text: str, answers: Sequence[Quantity], allowed: Set[Decimal]) -> list[bool]:
    """For each answer, whether the text has it with no rival in its sentence or a later one.

    A rival is a number that is no answer, no operand of shown working ("245 × 73 ="), not `allowed`, and no part of an
    aside. So "3 or 4" states neither 3 nor 4.
    """
    text = _LINE_OF_A_LIST.sub(r"\1 and ", _plain_arithmetic(text))
    if _guesses_in_turn(text, answers):
        return [False] * len(answers)
    text = _with_exponents(_without_working(without_effort(text)))
    claimed = [False] * len(answers)
    announced: _Mention | None = None  # the number after "The answer is"

    for sentence in SENTENCE_END.split(text.replace("?", "??")):  # a question keeps its mark
        mentions = list(_mentions(sentence))
        if not mentions or (announced and len(answers) == 1 and _is_aside(sentence, mentions, announced)):
            continue
        announced = mentions[-1] if ANSWER_MARKER.search(sentence) else None

        has_rival = len(mentions) == 1 and _OR_IN_WORDS.search(sentence) is not None
        for mention in mentions:
            stated = [index for index, answer in enumerate(answers) if _mention_states(mention, answer, allowed)]
            for index in stated:
                if is_rejected(sentence, *mention.span):
                    claimed[index] = False
                elif not claimed[index]:
                    claimed[index] = not is_denied(sentence, *mention.span) and not is_asked(sentence, mention.span[1])
            is_harmless = mention.digits <= allowed or any(map(mention.quantity.approximates, answers))
            if not stated and not is_harmless and not has_rival:
                has_rival = not is_rejected(sentence, *mention.span)
        if has_rival:
            claimed = [False] * len(answers)
    return claimed


def _guesses_in_turn(text: str, answers: Sequence[Quantity]) -> bool:
    """Whether the same words are said of an answer and of another number, as in "It is 30. It is 31."."""
    verdicts: dict[tuple[str, ...], set[bool]] = {}
    for sentence in SENTENCE_END.split(text):
        mentions = list(_mentions(sentence))
        if len(mentions) == 1 and "=" not in sentence:
            start, end = mentions[0].span
            words = tuple(re.findall(r"[^\W\d]+", f"{sentence[:start]} {sentence[end:]}"))
            verdicts.setdefault(words, set()).add(any(map(mentions[0].quantity.states, answers)))
    return any(len(found) > 1 for words, found in verdicts.items() if words and words != ("step",))


def _without_working(text: str) -> str:
    return _CHAIN.sub(lambda chain: " " if chain["equals"] else chain[0], text)


def without_effort(text: str) -> str:
    """Leaves out the count of a model's own tools or steps, unless the text has no other number."""
    rest = _EFFORT_AFTER_RESULT.sub(r"\1", _OWN_EFFORT.sub(" ", text))
    return rest if _NUMBER.search(rest) else text


def _plain_arithmetic(text: str) -> str:
    text = _SPACED_THOUSANDS.sub(_with_commas, normalize(text).casefold())
    text = without_text_commands(_LATEX_THOUSANDS.sub(",", text))
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return _SCALE.sub(lambda scale: f"e{_SCALE_EXPONENTS[scale[1]]}", text)


def _with_commas(digits: re.Match[str]) -> str:
    """For "1 000". Unless a group starts with 0, it may be a list, as "5 100" is."""
    return digits[0].replace(" ", ",") if " 0" in digits[0] else digits[0]


def _with_exponents(text: str) -> str:
    return _POWER_OF_TEN.sub(r"e\1\2", text)


def _mentions(sentence: str) -> Iterator[_Mention]:
    for match in _QUANTITY.finditer(sentence):
        start, end = match.span()
        is_bound = _BOUND_BEFORE.search(sentence, max(0, start - _BOUND_BEFORE_CHARS), start)
        is_bound = is_bound or _BOUND_AFTER.match(sentence, end)
        noun = _NOUN.match(sentence, end)
        digits = {_decimal(number) for number in _NUMBER.findall(match[0])}
        yield _Mention(_quantity(match), digits, bool(is_bound), (start, end), noun[1] if noun else None)


def _mention_states(mention: _Mention, answer: Quantity, allowed: Set[Decimal]) -> bool:
    if mention.is_bound:
        return False
    if isinstance(mention.quantity.value, Fraction) and isinstance(answer.value, Decimal):
        is_whole = answer.value == answer.value.to_integral_value()
        if is_whole or mention.digits <= allowed:  # a division that is still to be done, or the question repeated
            return False
    return mention.quantity.states(answer)


def _is_aside(sentence: str, mentions: Sequence[_Mention], announced: _Mention) -> bool:
    """Whether a sentence after the announced answer only counts other things, and takes nothing back."""
    if HEDGE.search(sentence) or _CONCLUSION.search(sentence):
        return False
    return all(mention.noun not in (None, announced.noun) for mention in mentions)


def _quantity(match: re.Match[str]) -> Quantity:
    if match["number"]:
        return Quantity(_decimal(match["number"]), bool(match["percent"]))
    value = int(match["whole"] or 0) + Fraction(int(match["numerator"]), int(match["denominator"]))
    return Quantity(-value if match["sign"] else value, bool(match["percent"]))


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _is_same(first: Decimal | Fraction, second: Decimal | Fraction) -> bool:
    if isinstance(first, Fraction) and isinstance(second, Decimal):
        first, second = second, first
    if isinstance(first, Decimal) and isinstance(second, Fraction):
        return first == second or _rounds(first, second, _ROUNDING_DECIMALS)
    return first == second


def _rounds(decimal: Decimal, fraction: Fraction, least_decimals: int) -> bool:
    """Whether the decimal is the fraction to as many places as it has, and has that many significant ones."""
    _, digits, exponent = decimal.as_tuple()
    if not least_decimals <= -int(exponent) <= 100 or not least_decimals - 2 <= len(digits) <= 100:
        return False
    places = min(-int(exponent), 15)  # a float's further digits are noise
    return abs(Fraction(decimal) - fraction) <= Fraction(1, 2 * 10**places)
