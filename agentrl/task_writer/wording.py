"""Whether a request says what its plan's draft does."""

import re
from collections import Counter
from collections.abc import Sequence

from agentrl.task_writer.plans import Plan
from agentrl.task_writer.words import CHANGING_VERBS, HANDLES, kind_of, mentions, singular, spelled

STEM_CHARS = 4

_ASSISTANTS_VOICE = re.compile(r"(I['’]ll|I will|Sure|Certainly|Here is|Here['’]s)\b")
_SECOND_QUESTION = re.compile(
    r"\b(?:and|then),? (?:then |also )?(?:the|what|which|who|its|tell|give|show|find)\b", re.IGNORECASE
)
_SMALL_WORDS = frozenset(
    kind_of(
        "a an the of for to in on at with and then all this which who whose what is are was be has have do "
        "does it its s i me my we you your can could would will please tell give show find out get let know need want "
        "like d m help provide check look up about named called titled associated hi hello thanks specific "
        "number how many much"
    )
)


def loses_or_leaks(request: str, plan: Plan) -> str | None:
    """Why no policy could be fairly scored on this request, if so."""
    if _ASSISTANTS_VOICE.match(request):
        return "the request is an assistant's reply"
    if any(mentions(request, link.fact.value) for link in plan.needed):
        return "the request gives away a result"
    if not all(isinstance(value, bool) or mentions(request, value, match_case=True) for value in plan.stated):
        return "the request lacks a value that the calls need"
    if not set(re.findall(r"\d+", request)) <= set(re.findall(r"\d+", plan.draft())):
        return "the request has a number of its own"
    return None


def is_plainly_faithful(request: str, plan: Plan) -> bool:
    """Whether it keeps the draft's words, each as often, and adds only small ones."""
    if any(isinstance(value, bool) for value in plan.stated):
        return request == plan.draft()
    if plan.answer and len(_SECOND_QUESTION.findall(request)) > len(_SECOND_QUESTION.findall(plan.draft())):
        return False  # "the A of the B" has become "the A and the B", of which only one is checked
    asked = plan.answer.key if plan.answer else ()
    words, drafted = _words(request, plan), _words(plan.draft(), plan)
    if CHANGING_VERBS.intersection(words) - set(drafted):
        return False
    added = _stems([word for word in words if word not in _SMALL_WORDS | HANDLES]).keys() - _stems(drafted)
    needed = _stems([word for word in drafted if word not in _SMALL_WORDS | HANDLES]) | _stems(asked)
    return not added and needed <= _stems(words)


def _words(text: str, plan: Plan) -> Sequence[str]:
    for value in sorted(map(spelled, plan.stated), key=len, reverse=True):
        text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", " ", text)
    return kind_of(text)


def _stems(words: Sequence[str]) -> Counter[str]:
    return Counter(singular(word)[:STEM_CHARS] for word in words)
