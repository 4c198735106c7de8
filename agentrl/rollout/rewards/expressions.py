"""Whether a reply states answers in mathematics. We find what it claims, and Math-Verify tells what is equal.

Math-Verify's own search takes one expression from a reply, so it pays for "3 or 4". Here every claim must be right.
"""

import functools
import re
from collections.abc import Sequence, Set
from decimal import Decimal
from typing import NamedTuple

from agentrl.chat.latex import Box, find_boxes
from agentrl.rollout.rewards.numbers import Quantity, claimed_numbers, numbers_in, read_quantity, without_effort
from agentrl.rollout.rewards.prose import ANSWER_MARKER, HEDGE, SENTENCE_END, is_asked, is_denied
from agentrl.system.workers import TimeLimited

MAX_CLAIM_CHARS = 1000
MAX_CLAIMS = 8  # distinct ones in a reply
CPU_SECONDS = 5  # for one comparison

_math_verify = TimeLimited("agentrl.rollout.rewards.math_worker", CPU_SECONDS)

_SPAN = re.compile(
    r"""
      \$\$ (?P<display> [^$]{1,1000}+ ) \$\$
    | (?<!\\) \$ (?P<inline> [^\s$] [^$\n]{0,1000}+ ) (?<![\s\\]) \$ (?!\d)       # but no "$5 and $6"
    | \\[(\[] (?P<bracketed> (?: [^\\] | \\[^()\[\]] ){1,1000}+ ) \\[)\]]
    | (?P<bare> (?:
          \\(?:text|mathrm|begin|end|operatorname) \{ [^{}]{0,80} \}
        | \\[a-zA-Z]++ | \\[{},!;%\\ ]
        | (?<![A-Za-z']) (?: sqrt|pi|sin|cos|tan|log|ln|exp|[xyz]{2,3}|[A-Za-z] ) (?![A-Za-z'])
        | \.(?=\d) | [-+*/^_=<>≤≥±(){}\[\]|,%&√π∞°×·\d ]
      )++ )
    """,
    re.VERBOSE,
)
_HAS_MATH = re.compile(r"[\d√π∞]|\\[a-z]|\bpi\b|[a-z] ?[-+*/^=] ?[a-z]")
_LEADING_WORD = re.compile(r"\A[aAI] (?=[\d\\])")
_APPROXIMATION = re.compile(r"(?:≈|\\approx|\b(?:about|approximately|roughly)\b) ?\$?-?\d++\.\d++")
_SYMBOL = re.compile(r"[√π]|\\(?:sqrt|pi|[dt]?frac|log|ln|sin|cos|tan|binom|pm)(?![a-z])")
_JOINED_BY_OR = re.compile(r"[\s$,*\\()\[\]]{0,12}(?:or|或)(?: [a-z]{1,12}){0,3}[\s$,*\\()\[\]]{0,12}")
_NO_WORKING = re.compile(r",\D|[<>]|!\Z|\bor\b")  # before a "=", as in "x = 3, x = 4" and "x <= 4"
_SPACING = re.compile(r"\s+|\\(?:left|right)\b|\\[!,;]|\$")
_AROUND_BOX_CHARS = 200
_MAX_WORDS_AFTER_HEDGE = 5  # as in "or maybe the answer is really 5"


class _Expression(NamedTuple):
    """An expression in a reply."""

    text: str
    start: int
    end: int


def states_math(text: str, answers: Sequence[Sequence[str]], allowed: Set[Decimal]) -> list[bool]:
    """For each answer, given as its forms, whether the text states it. `allowed` numbers may stand beside them."""
    boxes = [box for box in find_boxes(text) if box.content]
    if len(boxes) >= len(answers):
        return _judge_boxes(text, boxes, answers, allowed)
    for box in boxes:  # only some answers are boxed, or they share a box
        text = text.replace(text[box.start : box.end], box.content.center(box.end - box.start), 1)

    quantities = [[answer_quantity(form) for form in forms] for forms in answers]
    rational = [quantity for forms in quantities for quantity in forms if quantity]
    claimed = dict(zip(rational, claimed_numbers(text, rational, allowed), strict=True))
    in_prose = [any(claimed[quantity] for quantity in forms if quantity) for forms in quantities]

    claims = _final_claims(text, allowed)
    if all(quantity for forms in quantities for quantity in forms):
        # The last expression decides only if it is more than arithmetic, such as √9 or 4 + π.
        if not claims or not _SYMBOL.search(claims[-1]) or read_quantity(claims[-1], with_unit=True):
            return in_prose
        if any(in_prose) and not numbers_in(claims[-1]) & {quantity.value for quantity in rational}:
            return in_prose
        return _judge_claims(claims, answers, allowed)
    return [first or second for first, second in zip(in_prose, _judge_claims(claims, answers, allowed), strict=True)]


def answer_quantity(answer: str) -> Quantity | None:
    """The value of an answer that is one number. LaTeX may give it a unit, which a reply need not repeat."""
    return read_quantity(answer, with_unit="\\" in answer)


def _judge_boxes(
    text: str, boxes: Sequence[Box], answers: Sequence[Sequence[str]], allowed: Set[Decimal]
) -> list[bool]:
    """A box outweighs the numbers around it, except those that are offered in its place."""
    claims = [box.content for box in boxes]

    before = text[max(0, boxes[0].start - _AROUND_BOX_CHARS) : boxes[0].start]
    for span in _spans(before)[-1:]:
        if _JOINED_BY_OR.fullmatch(before, span.end):
            claims.append(span.text)

    after = _APPROXIMATION.sub(" ", text[boxes[-1].end :][:_AROUND_BOX_CHARS].replace("$", " "))
    for sentence in SENTENCE_END.split(after):
        hedge = HEDGE.search(sentence)
        if not hedge:
            continue
        for span in _spans(sentence[hedge.end() :])[:1]:
            if len(sentence[hedge.end() :][: span.start].split()) <= _MAX_WORDS_AFTER_HEDGE:
                claims.append(span.text)
    return _judge_claims(claims, answers, allowed)


def _judge_claims(claims: Sequence[str], answers: Sequence[Sequence[str]], allowed: Set[Decimal]) -> list[bool]:
    """Every claim must be one of the answers, or all together must be the one answer that is a list."""
    claims = list(dict.fromkeys(claims))
    stated = [False] * len(answers)
    if len(claims) > MAX_CLAIMS:
        return stated

    for claim in claims:
        matches = [any(_is_equal(form, claim, allowed) for form in forms) for forms in answers]
        if not any(matches):
            return [len(claims) > 1 and _is_listed(forms, claims) for forms in answers]
        stated = [first or second for first, second in zip(stated, matches, strict=True)]
    return stated


def _is_listed(forms: Sequence[str], claims: Sequence[str]) -> bool:
    lists = [form for form in forms if re.search(r",|\\pm|±", form) and not read_quantity(form)]
    return any(_is_equivalent(form, ", ".join(claims)) for form in lists)


def _is_equal(answer: str, claim: str, allowed: Set[Decimal]) -> bool:
    if len(claim) > MAX_CLAIM_CHARS:
        return False
    quantity = answer_quantity(answer)
    if not quantity:
        return _is_equivalent(answer, claim)

    working, _, result = claim.rpartition("=")
    if _NO_WORKING.search(working):
        result = claim
    if _is_unsolved(result, quantity.value, allowed):
        return False
    claim_quantity = read_quantity(result, with_unit=True)
    if claim_quantity:
        return claim_quantity.states(quantity)
    return _is_equivalent(quantity.latex(), result)


def _is_unsolved(claim: str, value: object, allowed: Set[Decimal]) -> bool:
    """Whether the claim only repeats the question's sum, such as 245 × 73, where a whole number is asked for."""
    if not isinstance(value, Decimal) or value != value.to_integral_value():
        return False
    numbers = numbers_in(claim)
    return bool(numbers) and value not in numbers and numbers <= allowed


@functools.lru_cache(maxsize=4096)  # a reward, a success and a verdict each ask, and a group's replies are alike
def _is_equivalent(answer: str, claim: str) -> bool:
    """A claim that can't be compared within the time limit is wrong."""
    if _SPACING.sub("", answer) == _SPACING.sub("", claim):
        return True
    if len(claim) > MAX_CLAIM_CHARS:
        return False
    try:
        return _math_verify(" ".join(answer.strip("$ ").split()), " ".join(claim.split()))
    except TimeoutError:
        return False


def _final_claims(text: str, allowed: Set[Decimal]) -> list[str]:
    """The expressions with which a reply without a box ends: those of its last sentence that has any."""
    text = _APPROXIMATION.sub(" ", without_effort(text))
    spans = _spans(text)
    spans = _announced(text, spans) or spans
    if not spans:
        return []
    end = len(text[: spans[-1].end].rstrip())
    if is_denied(text, spans[-1].start, end) or is_asked(text, end):
        return []

    claims = [spans[-1].text]
    for index in reversed(range(len(spans) - 1)):
        span = spans[index]
        between = text[span.end : spans[index + 1].start]
        if SENTENCE_END.search(between) or len(claims) > MAX_CLAIMS:
            break
        is_working = "=" in span.text or numbers_in(span.text) <= allowed
        if not is_working or HEDGE.search(between) or between.strip() in (",", "and", ", and"):
            claims.insert(0, span.text)
    return claims


def _announced(text: str, spans: Sequence[_Expression]) -> list[_Expression]:
    """The spans in the sentence after the last "The answer is", unless the reply goes on to doubt them."""
    markers = list(ANSWER_MARKER.finditer(text))
    if not markers:
        return []
    later = [span for span in spans if span.end > markers[-1].end()]
    for index in range(1, len(later)):
        if SENTENCE_END.search(text, later[index - 1].end, later[index].start):
            return later if HEDGE.search(text, later[index - 1].end) else later[:index]
    return later


def _spans(text: str) -> list[_Expression]:
    """Expressions between LaTeX's delimiters, and runs of mathematical signs between words."""
    spans = []
    for match in _SPAN.finditer(text):
        assert match.lastgroup
        content = match[match.lastgroup].strip()
        if match.lastgroup == "bare":
            content = _trim(content)
        if content and (_HAS_MATH.search(content) or (match.lastgroup != "bare" and len(content) > 1)):
            start = match.start() + len(match[0]) - len(match[0].lstrip())
            spans.append(_Expression(content, start, match.end()))
    return spans


def _trim(run: str) -> str:
    """A run of signs without the punctuation and the Markdown of the prose around it."""
    run = _LEADING_WORD.sub("", run.strip(" ,*_")).rstrip("( ,").lstrip(") ,")
    openers = run.count("(") + run.count("[")
    closers = run.count(")") + run.count("]")
    if closers > openers:
        return run.removesuffix(")")
    if openers > closers:
        return run.removeprefix("(")
    return run
