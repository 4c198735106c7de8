"""What the calls so far have shown: which values exist, and which parameters take them."""

import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from agentrl.environment import Tool
from agentrl.episode import Call
from agentrl.system.files import strict_json
from agentrl.task_writer.facts import Fact, has_failed, is_empty, read_facts
from agentrl.task_writer.words import HANDLES, Scalar, Words, kind_of, subject_of

MAX_VALUES = 1000  # that are kept of one name
MAX_LOOK_UPS = 200
TOLD_CHARS = 400  # of a result


@dataclass(frozen=True)
class MadeCall:
    """A call that really ran."""

    call: Call
    result: str
    changes: bool  # whether its tool changes things
    facts: tuple[Fact, ...]

    @classmethod
    def of(cls, call: Call, result: str, changes: bool) -> "MadeCall":
        return cls(call, result, changes, () if has_failed(result) else tuple(read_facts(call.name, result)))

    @property
    def worked(self) -> bool:
        return not has_failed(self.result) and (self.changes or not is_empty(self.result))

    def told(self) -> str:
        """As a line of a prompt."""
        result = " ".join(self.result.split())[:TOLD_CHARS]
        return f"{self.call.name}({strict_json.dumps(self.call.arguments)}) gave: {result}"


class Knowledge:
    """Names suggest which values a parameter takes. Calls confirm that, or show what no name suggests."""

    def __init__(self) -> None:
        # By `Fact.name`. Each value has the tool that only echoed it, if it is known in no other way.
        self._values: defaultdict[Words, dict[Scalar, str | None]] = defaultdict(dict)
        self._taken: defaultdict[tuple[str, str], set[Words]] = defaultdict(set)  # by tool and parameter
        self._tries: Counter[Hashable] = Counter()
        self._successes: Counter[Hashable] = Counter()
        self.look_ups: dict[str, MadeCall] = {}  # those that worked before anything was changed

    def learn(self, chain: Sequence[MadeCall]) -> None:
        """What follows a change exists only in that episode."""
        for step in chain:
            if step.worked:
                self._learn_parameters(step.call)
            if step.changes or not step.worked:
                return
            if len(self.look_ups) < MAX_LOOK_UPS:
                self.look_ups[repr(step.call)] = step
            for fact in step.facts:
                values = self._values[fact.name]
                if len(values) >= MAX_VALUES or isinstance(fact.value, bool):
                    continue
                is_echo = fact.value in step.call.arguments.values()
                values[fact.value] = values.get(fact.value, step.call.name) if is_echo else None

    def note(self, way: Hashable, worked: bool) -> None:
        """Counts a try of one way to make a call."""
        self._tries[way] += 1
        self._successes[way] += worked

    def chance(self, way: Hashable) -> float:
        """How likely a way is to work. An untried one gets the benefit of the doubt."""
        return (self._successes[way] + 1) / (self._tries[way] + 1)

    def names_for(self, tool: str, parameter: str) -> list[Words]:
        """The names of the values that the parameter may take."""
        own = Fact(subject_of(tool), kind_of(parameter), "").name
        names = {own, *self._taken[tool, parameter]}
        if not self._values.get(own):
            if own[-1] in HANDLES:
                names.add(own[:-1])  # author_name takes an author
            else:
                names |= {own[1:], *((*own, handle) for handle in HANDLES)}  # to_city a city, and city a city's name
        return sorted(names)

    def can_fill(self, tool: Tool) -> bool:
        """Whether values are known for all that it requires."""
        return all(
            any(self._values.get(name) for name in self.names_for(tool.name, parameter))
            for parameter in tool.parameters.get("required", ())
        )

    def seen_with(self, values: Collection[object]) -> set[Scalar]:
        """The other values of the records that have one of these."""
        found: set[Scalar] = set()
        for step in self.look_ups.values():
            records = {fact.selector for fact in step.facts if fact.is_unique and fact.value in values}
            found |= {fact.value for fact in step.facts if fact.selector in records}
        return found

    def pick(
        self, tool: str, parameter: str, rng: random.Random, avoided: Collection[object]
    ) -> tuple[Words, Scalar] | None:
        """A value that is known to exist, with its name. Names that have failed are seldom tried again."""
        names = [name for name in self.names_for(tool, parameter) if self._values.get(name)]
        chances = [self.chance((tool, parameter, name)) for name in names]
        if not names or rng.random() > 2 * max(chances):
            return None
        [name] = rng.choices(names, chances)
        values = [value for value, echo in self._values[name].items() if echo != tool and value not in avoided]
        return (name, rng.choice(values)) if values else None

    def _learn_parameters(self, call: Call) -> None:
        """Equal numbers are mostly chance, so only strings count."""
        for parameter, value in call.arguments.items():
            if isinstance(value, str) and not value.isdigit():
                self._taken[call.name, parameter] |= {name for name, values in self._values.items() if value in values}
