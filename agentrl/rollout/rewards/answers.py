"""Whether a text states an answer. It must assert the answer, and offer no other.

Each answer goes to one checker: `math` (see `expressions` and `numbers`), `choice`, `text` (see `phrases`) or `exact`.
"""

import re
import string
from collections.abc import Sequence, Set
from decimal import Decimal

from agentrl.chat.latex import boxed_contents, find_boxes
from agentrl.rollout.rewards.choice import chosen_letters, read_letters
from agentrl.rollout.rewards.expressions import answer_quantity, states_math
from agentrl.rollout.rewards.lists import lists_items, lists_numbers
from agentrl.rollout.rewards.numbers import numbers_in, read_quantity
from agentrl.rollout.rewards.phrases import states_phrase
from agentrl.rollout.rewards.prose import (
    ANSWER_MARKER,
    GIVING_UP,
    SENTENCE_END,
    is_denied,
    normalize,
    without_text_commands,
)

_ANSWER_TAGS = re.compile(r"<answer>((?:[^<]|<(?!/?answer>))*+)</answer>", re.IGNORECASE)
_NOT_AND_SPACE = re.compile(r"(?<!\bor )\b(not)\s{1,4}(?=\w)", re.IGNORECASE)
_UNDERSCORED = re.compile(r"(?<![^\s(\"*])(_{1,3})([^\s_][^_\n]{0,200}+)\1(?!\w)")  # Markdown's emphasis

# "I don't know" is about the answer unless it has an object of its own, as in "I don't know their prices".
_NO_OBJECT = r"(?: (?:it|that|this|the|your|answer|question|which|one|what|is|about|though|really|for|sure|at|all))*+"
_SHRUG = re.compile(
    rf"(?:{GIVING_UP.pattern})(?={_NO_OBJECT}(?! ?\w)| (?:if|whether|that) (?:it|that|this)\b| but\b)", re.IGNORECASE
)
_UNKNOWN_THING = re.compile(rf"(?:{GIVING_UP.pattern})(?:(?![.!?]\s|,? but |, so )[^;。\n])*+", re.IGNORECASE)

_CODE = re.compile(r"0\d.*|\d+(?:[-/.]\d+){2,}|\d+-\d+|[A-Za-z]-?\d+|\(\d{3}\) ?[\d -]+|\+[\d -]+")  # 02134, dates, B12
_LATEX = re.compile(r"\\[a-zA-Z]{2}|\\[{%]|[\^√π]")
_PATH_OR_PROSE = re.compile(r"\A[A-Za-z]:\\|(?<![\\\w])[A-Za-z]{3,} [A-Za-z]{2,} ")
_FORMULA = re.compile(r"(?:[-+*/=<>(){}\[\],.|!$\d ]|(?<![A-Za-z])(?:sqrt|pi|[a-z])(?![A-Za-z]))+")
_OPERATION = re.compile(r"\w\)? ?[-+*/=<>] ?[-(]?\w|\d\)?, ?[-(]?\d|[-(]\d|\d(?:[xyzi]|pi)\b")

_ARTICLE = re.compile(r"\A(?:the|an?) (?=.)")


def states_answers(
    text: str,
    answers: Sequence[str],
    given: Set[Decimal] = frozenset(),
    aliases: Sequence[str] = (),
    checker: str = "auto",
    choices: Sequence[str] = (),
    prompts: Sequence[str] = (),
) -> list[bool]:
    """For each answer, whether `text` states it.

    Args:
        given: Numbers that the model was shown. They may stand beside an answer.
        aliases: Other right forms of the first answer.
        checker: By default, each answer's form decides.
        choices: The options of a multiple-choice question, by whose text a reply may also choose.
        prompts: The task's messages. A copy of one states nothing, and the options that they name are rivals.
    """
    forms = [(index, normalize(answer).strip()) for index, answer in enumerate(answers)]
    forms += [(0, normalize(alias).strip()) for alias in aliases]
    prompts = [normalize(prompt).strip() for prompt in prompts]
    text = _within_answer_tags(normalize(text), len(answers))
    for prompt in prompts:
        if " " in prompt and all(prompt != form for _, form in forms):
            text = text.replace(prompt, "\n")
    text = _NOT_AND_SPACE.sub(r"\1 ", text)
    if not any("_" in form for _, form in forms):
        text = _UNDERSCORED.sub(r"\2", text)
    if not any(GIVING_UP.search(form) for _, form in forms):
        text = "" if _gives_up(text) else _UNKNOWN_THING.sub("", text)
    if lists_items(text, answers) or any(is_denied(text, box.start, box.end) for box in find_boxes(text)):
        return [False] * len(answers)

    # Or a reply would be paid for listing the options of the question.
    allowed = set() if lists_numbers(text) else set(given)
    # A number in one answer is no rival to another.
    if len(answers) > 1:
        allowed.update(*(numbers_in(answer) for answer in answers))

    stated = [False] * len(answers)
    math_forms: dict[int, list[str]] = {}
    phrases: dict[int, list[str]] = {}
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
            phrases.setdefault(index, []).append(form)

    for index, own_forms in phrases.items():
        others = [form for other, form in forms if other != index]
        stated[index] |= states_phrase(text, own_forms, others, "\n".join(reversed(prompts)))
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


def _within_answer_tags(text: str, answer_count: int) -> str:
    """Where a reply has <answer> tags, only what is inside them counts. More tags than answers are guesses."""
    tagged = dict.fromkeys(content.strip() for content in _ANSWER_TAGS.findall(text) if content.strip())
    return (" or " if len(tagged) > answer_count else " and ").join(tagged) or text


def _gives_up(text: str) -> bool:
    """Whether the reply says that it does not know, and then announces no answer."""
    *earlier, rest = _SHRUG.split(text)
    if not earlier:
        return False
    later_sentences = "".join(SENTENCE_END.split(rest, maxsplit=1)[1:])
    return not ANSWER_MARKER.search(later_sentences) and not boxed_contents(later_sentences)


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
