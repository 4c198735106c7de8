"""How release 0.1.0 judged answers. It only tells a changed rule from a changed run, so its faults must stay."""

import re
import unicodedata
from decimal import Decimal

from agentrl.episode import Episode
from agentrl.rollout.rewards.numbers import NUMBER, without_working
from agentrl.rollout.rewards.prose import SENTENCE_END

_NUMBER = re.compile(NUMBER, re.VERBOSE)
_LETTER = r"[^\W\u2e80-\ud7ff]"


def answers_stated_then(episode: Episode) -> list[bool]:
    """A phrase had to occur in whole words, and a number with no rival in its sentence or a later one."""
    answers = [_normalize(answer).strip() for answer in episode.task.answers]
    allowed = _numbers(" ".join(answers))
    in_calls: set[Decimal] = set()
    for message in episode.messages:
        if message["role"] == "assistant":
            in_calls |= _numbers(str(message.get("tool_calls")))
        else:
            allowed |= _numbers(message["content"]) - in_calls

    text = _normalize(episode.answer)
    claimed: set[Decimal] = set()
    for sentence in SENTENCE_END.split(without_working(text)):
        numbers = _numbers(sentence)
        if numbers <= allowed:
            claimed |= numbers
        else:
            claimed.clear()

    stated = []
    for answer in answers:
        if _NUMBER.fullmatch(answer) and not re.match(r"0\d", answer):
            stated.append(_numbers(answer) <= claimed)
        else:
            word_edge = rf"(?!(?<={_LETTER}){_LETTER})"
            stated.append(re.search(word_edge + re.escape(answer) + word_edge, text) is not None)
    return stated


def _numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(_normalize(text))}


def _normalize(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").casefold()
    return " ".join(word for word in text.split(" ") if word)
