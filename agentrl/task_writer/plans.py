"""From a chain of calls to the tasks that it solves, each with a stiff but exact draft of its request."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agentrl.episode import Call
from agentrl.system.files import strict_json
from agentrl.system.files.strict_json import scalars_in
from agentrl.task_writer.facts import Fact
from agentrl.task_writer.knowledge import Knowledge, MadeCall
from agentrl.task_writer.words import HANDLES, Scalar, Words, kind_of, mentions, spelled, split_name, subject_of

MAX_ANSWER_WORDS = 5

_VERBS_WITH_TO = ("assign", "change", "move", "rename", "send", "set", "ship", "transfer", "update")
# A reply would put these in other words: a flag, a moment, a long fraction, a link, or a secret's stand-in.
_UNFIT_ANSWER = re.compile(
    r"\A(true|false|yes|no|ok|none|null|success)\Z|\d[T ]\d\d:|\.\d{5}|://|\$[A-Z_]{3}", re.IGNORECASE
)


@dataclass(frozen=True)
class Link:
    """An argument that the request does not state, since an earlier step's result has it."""

    step: int
    fact: Fact


@dataclass(frozen=True)
class Plan:
    """A task without its wording. With no `answer`, the last call is what is checked."""

    steps: tuple[MadeCall, ...]
    links: tuple[Mapping[str, Link], ...]  # for each step, by parameter
    answer: Fact | None

    @property
    def calls(self) -> tuple[Call, ...]:
        return tuple(step.call for step in self.steps)

    @property
    def answers(self) -> tuple[str, ...]:
        return (spelled(self.answer.value),) if self.answer else ()

    @property
    def needed(self) -> list[Link]:
        """All that must be read from the results."""
        links = [link for links in self.links for link in links.values()]
        return [*links, Link(len(self.steps) - 1, self.answer)] if self.answer else links

    @property
    def stated(self) -> list[Scalar]:
        """The values that the request must hold."""
        values = [link.fact.selector.value for link in self.needed if link.fact.selector]
        for step, links in zip(self.steps, self.links, strict=True):
            values += scalars_in([value for name, value in step.call.arguments.items() if name not in links])
        return values

    def draft(self) -> str:
        sentences = [self._order(index) for index, step in enumerate(self.steps) if step.changes]
        last = len(self.steps) - 1
        if self.answer:
            verb = "is" if kind_of(" ".join(self.answer.key[-1:])) == self.answer.key[-1:] else "are"
            sentences.append(f"what {verb} {self._value(Link(last, self.answer), is_asked=True)}?")
        elif not self.steps[last].changes:
            sentences.append(self._order(last))
        text = " Then ".join(sentences)
        return text[0].upper() + text[1:]

    def hint(self) -> str:
        """Names the calls, and where their arguments come from. It gives away no result."""
        parts = []
        for step, links in zip(self.steps, self.links, strict=True):
            arguments = [
                f"the {name} from the result of {self.steps[links[name].step].call.name}"
                if name in links
                else f"{name} {_quoted(value)}"
                for name, value in step.call.arguments.items()
            ]
            parts.append(step.call.name + (f" with {' and '.join(arguments)}" if arguments else ""))
        ending = f" Answer with the {' '.join(self.answer.key) or 'result'} that it gives." if self.answer else ""
        return f"Call {', then '.join(parts)}.{ending}"

    def _value(self, link: Link, is_asked: bool = False) -> str:
        """Such as "the author of the book with title 'Emma'". An id stands for its thing, unless it is asked for."""
        fact = link.fact
        subject = subject_of(self.steps[link.step].call.name)
        thing = self._thing(link.step, fact.selector if fact.owner == subject else None)
        if fact.owner != subject:
            thing = f"the {' '.join(fact.owner)}{_selected(fact.selector)} of {thing}"
        label = fact.key if is_asked else _label(fact)
        if not label or kind_of(" ".join(label)) == fact.owner[-len(label) :]:
            return thing
        return f"the {' '.join(label)} of {thing}"

    def _thing(self, index: int, selector: Fact | None = None) -> str:
        """What a step's result is about, such as "the loan with title 'Emma' of the member with name 'Ana'"."""
        step = self.steps[index]
        subject = subject_of(step.call.name)
        if step.changes:
            return f"that {' '.join(subject)}{_selected(selector)}"
        itself, others = self._arguments(index, "of")
        return (itself or f"the {' '.join(subject)}") + _selected(selector) + others

    def _order(self, index: int) -> str:
        name = self.steps[index].call.name
        words = split_name(name)
        itself, others = self._arguments(index, "to" if words[0] in _VERBS_WITH_TO else "for")
        if itself and len(words) > len(subject_of(name)):
            return f"{' '.join(words[: -len(subject_of(name))])} {itself}{others}."
        return f"{' '.join(words)}{f' for {itself}' if itself else ''}{others}."

    def _arguments(self, index: int, preposition: str) -> tuple[str, str]:
        """The argument that names the tool's own subject, if any, and the others."""
        call, links = self.steps[index].call, self.links[index]
        subject = subject_of(call.name)
        itself = ""
        linked: list[str] = []
        given: list[str] = []
        is_given_first = False
        for parameter, value in call.arguments.items():
            kind, words = kind_of(parameter), " ".join(split_name(parameter))
            is_own = not itself and tuple(word for word in kind if word not in HANDLES) in ((), subject)
            if parameter in links and is_own:
                itself = self._value(links[parameter])
            elif parameter in links:
                says_role = kind != links[parameter].fact.name  # as with from_city and to_city
                linked.append(self._value(links[parameter]) + (f" as the {words}" if says_role else ""))
            elif is_own and kind[-1:] and kind[-1] in HANDLES:
                itself = f"the {' '.join(subject)} with {kind[-1]} {_quoted(value)}"
            else:
                is_given_first |= not linked
                given.append(f"{words} {_quoted(value)}")
        if itself and preposition == "to" and is_given_first:  # the first argument is what the thing goes to
            return itself, f" to {' and '.join(given)}" + (f", with {' and '.join(linked)}" if linked else "")
        others = f" {preposition} {' and '.join(linked)}" if linked else ""
        if given:
            joint = ", with" if linked else " with" if itself else " for"
            others += f"{joint} {' and '.join(given)}"
        return itself, others


def _label(fact: Fact) -> Words:
    return fact.key[:-1] if fact.is_id else fact.key


def _selected(selector: Fact | None) -> str:
    return f" with {' '.join(selector.key)} {_quoted(selector.value)}" if selector else ""


def _quoted(value: Any) -> str:
    if isinstance(value, dict):
        return f"({', '.join(f'{key} {_quoted(item)}' for key, item in value.items())})"
    if isinstance(value, list):
        return f"[{', '.join(map(_quoted, value))}]"
    return f"'{value}'" if isinstance(value, str) else strict_json.dumps(value)


def plans_of(chain: Sequence[MadeCall], knowledge: Knowledge) -> Iterator[Plan]:
    """For each beginning of the chain that has no needless call: one for each answer, and one without any."""
    links: list[dict[str, Link]] = []
    for index, step in enumerate(chain):
        if not step.worked:
            return
        links.append(_find_links(chain[:index], links, step.call, knowledge))
        used = {link.step for step_links in links for link in step_links.values()}
        if not all(earlier.changes or place in used for place, earlier in enumerate(chain[:index])):
            continue

        if step.changes and _changes_nothing(links[-1]):
            return

        steps = tuple(chain[: index + 1])
        fit = [fact for fact in step.facts if not step.changes and _is_fit_answer(fact)]
        new = [fact for fact in fit if not any(mentions(earlier.result, fact.value) for earlier in steps[:-1])]
        if fit and not new:  # the call has shown nothing new
            continue
        for answer in [*new, None]:
            plan = Plan(steps, tuple(links), answer)
            if not any(mentions(plan.draft(), link.fact.value) for link in plan.needed):
                yield plan


def _find_links(
    earlier: Sequence[MadeCall], earlier_links: Sequence[Mapping[str, Link]], call: Call, knowledge: Knowledge
) -> dict[str, Link]:
    """Links are read off the values, whoever chose them."""
    passed = [
        (value, links.get(name))
        for step, links in zip(earlier, earlier_links, strict=True)
        for name, value in step.call.arguments.items()
    ]
    found = {}
    for parameter, value in call.arguments.items():
        names = knowledge.names_for(call.name, parameter)
        sources = [link for other, link in passed if other == value] or [
            Link(index, fact)
            for index, step in reversed(list(enumerate(earlier)))
            for fact in step.facts
            if fact.is_unique and fact.value == value and fact.name in names
        ]
        if sources and sources[0]:
            found[parameter] = sources[0]
    return found


def _changes_nothing(links: Mapping[str, Link]) -> bool:
    """Whether a record is given a value that it has already."""
    records = [(link.step, link.fact.selector) for link in links.values()]
    return len(set(records)) < len(records) and not all(link.fact.is_id for link in links.values())


def _is_fit_answer(fact: Fact) -> bool:
    """Whether a reply can be checked for it."""
    text = spelled(fact.value)
    return fact.is_unique and not _UNFIT_ANSWER.search(text) and len(text.split()) <= MAX_ANSWER_WORDS
