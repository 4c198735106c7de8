"""Whether a text states an answer. A list of guesses states none.

Each answer goes to one checker: `math` (see `expressions` and `numbers`), `choice`, `text` or `exact`.
"""

import re
import string
from collections.abc import Sequence, Set
from decimal import Decimal

from agentrl.chat.latex import boxed_contents
from agentrl.data.dates import other_spellings
from agentrl.rollout.rewards.choice import chosen_letters, read_letters
from agentrl.rollout.rewards.expressions import answer_quantity, states_math
from agentrl.rollout.rewards.numbers import numbers_in, read_quantity
from agentrl.rollout.rewards.prose import normalize, without_text_commands

_ANSWER_TAGS = re.compile(r"<answer>((?:[^<]|<(?!/?answer>))*+)</answer>")

_CODE = re.compile(r"0\d.*|\d+(?:[-/.]\d+){2,}|\d+-\d+|[A-Za-z]-?\d+|\(\d{3}\) ?[\d -]+|\+[\d -]+")  # 02134, dates, B12
_LATEX = re.compile(r"\\[a-zA-Z]{2}|\\[{%]|[\^√π]")
_PATH_OR_PROSE = re.compile(r"\A[A-Za-z]:\\|(?<![\\\w])[A-Za-z]{3,} [A-Za-z]{2,} ")
_FORMULA = re.compile(r"(?:[-+*/=<>(){}\[\],.|!$\d ]|(?<![A-Za-z])(?:sqrt|pi|[a-z])(?![A-Za-z]))+")
_OPERATION = re.compile(r"\w\)? ?[-+*/=<>] ?[-(]?\w|\d\)?, ?[-(]?\d|[-(]\d|\d(?:[xyzi]|pi)\b")

_LETTER = r"[^\W\u2e80-\ud7ff]"  # but no Chinese one, since its words have no spaces between them
_INSIDE_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}")
_INSIDE_NUMBER = re.compile(r"(?<=\d[.,])\d|(?<=\d)[.,]\d|(?<=(?<![\w ])-)\d(?!\d?:)|(?<= -)\d(?!\d?:)")
_ARTICLE = re.compile(r"\A(?:the|an?) (?=.)")


def states_answers(
    text: str,
    answers: Sequence[str],
    given: Set[Decimal] = frozenset(),
    aliases: Sequence[str] = (),
    checker: str = "auto",
    choices: Sequence[str] = (),
) -> list[bool]:
    """For each answer, whether `text` states it.

    Args:
        given: Numbers that the model was shown. They may stand beside an answer.
        aliases: Other right forms of the first answer.
        checker: By default, each answer's form decides.
        choices: The options of a multiple-choice question, by whose text a reply may also choose.
    """
    text = _within_answer_tags(normalize(text))
    forms = [(index, normalize(answer).strip()) for index, answer in enumerate(answers)]
    forms += [(0, normalize(alias).strip()) for alias in aliases]

    # A number in one answer is no rival to another.
    allowed = set(given)
    if len(answers) > 1:
        allowed.update(*(numbers_in(answer) for answer in answers))

    stated = [False] * len(answers)
    math_forms: dict[int, list[str]] = {}
    letters: dict[int, set[str]] = {}
    for index, form in forms:
        kind = checker_for(form) if checker == "auto" else checker
        if kind == "math":
            math_forms.setdefault(index, []).append(form)
        elif kind == "choice" and read_letters(form):
            letters[index] = read_letters(form)
        elif kind == "exact":
            stated[index] |= _is_exactly(text, form)
        else:
            phrases = [form, *other_spellings(form)]
            stated[index] |= any(_has_phrase(text, phrase, only_in_boxes=len(answers) == 1) for phrase in phrases)

    if math_forms:
        for index, is_stated in zip(math_forms, states_math(text, list(math_forms.values()), allowed), strict=True):
            stated[index] |= is_stated
    if letters:
        right = set().union(*letters.values())
        chosen = chosen_letters(text, right, len(choices)) or _chosen_by_text(text, choices, allowed)
        for index, own_letters in letters.items():
            stated[index] |= own_letters <= chosen <= right
    return stated


def checker_for(answer: str) -> str:
    """The checker that an answer's form calls for."""
    if read_letters(answer):
        return "choice"
    if _CODE.fullmatch(answer) or (_PATH_OR_PROSE.search(answer) and "\\text" not in answer):
        return "text"
    plain = without_text_commands(answer)
    if answer_quantity(answer) or _LATEX.search(plain) or (_FORMULA.fullmatch(plain) and _OPERATION.search(plain)):
        return "math"
    return "text"


def _within_answer_tags(text: str) -> str:
    """Where a reply has <answer> tags, only what is inside them counts."""
    tagged = [content.strip() for content in _ANSWER_TAGS.findall(text) if content.strip()]
    return " or ".join(tagged) or text


def _chosen_by_text(text: str, choices: Sequence[str], given: Set[Decimal]) -> set[str]:
    """The letters of the options whose text the reply has, other than as a part of a longer option's."""
    found = {}
    for letter, choice in zip(string.ascii_uppercase, choices, strict=False):
        kind = "math" if read_quantity(choice) else "text"
        if choice.strip() and states_answers(text, [choice], given, checker=kind)[0]:
            found[letter] = choice.casefold()
    return {
        letter for letter, own in found.items() if not any(own != other and own in other for other in found.values())
    }


def _is_exactly(text: str, answer: str) -> bool:
    """Whether the reply, or each of its boxes, is only the answer. Case, an article and end marks don't count."""

    def reduce(words: str) -> str:
        return _ARTICLE.sub("", " ".join(without_text_commands(words).casefold().split()).strip(" .!。*\"'`"))

    return all(reduce(claim) == reduce(answer) for claim in boxed_contents(text) or [text])


def _has_phrase(text: str, phrase: str, only_in_boxes: bool) -> bool:
    """Whether the phrase occurs in whole words, in upper or lower case."""
    boxes = boxed_contents(text)
    if boxes and only_in_boxes:
        text = "\n".join(boxes)
    text = without_text_commands(text).casefold()
    phrase = without_text_commands(phrase).casefold()

    start = text.find(phrase)
    while start >= 0:
        edges = (start, start + len(phrase))
        if not any(_INSIDE_WORD.match(text, edge) or _INSIDE_NUMBER.match(text, edge) for edge in edges):
            return True
        start = text.find(phrase, start + 1)
    return False
