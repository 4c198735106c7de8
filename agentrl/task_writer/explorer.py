"""Makes one episode's chain of calls, in which each uses a value from the result before it."""

import random
from collections.abc import Hashable, Mapping, Sequence

from agentrl.environment import Tool
from agentrl.episode import Call, Json, Message, Reply, StopReason
from agentrl.rollout.sources import ReplySource, Said
from agentrl.task_writer.access import Access
from agentrl.task_writer.examples import Examples
from agentrl.task_writer.facts import Fact
from agentrl.task_writer.knowledge import Knowledge, MadeCall
from agentrl.task_writer.words import Scalar, Words, split_name, subject_of
from agentrl.task_writer.writer import MAX_SHOWN_TOOLS, Writer
from agentrl.tools.schemas import call_error

WRITERS_SHARE = 0.3  # of the later calls, times the share of its earlier ones that worked
AFTER_CHANGE_SHARE = 0.3  # of the chains that go on after a change
OPTIONAL_SHARE = 0.3  # of the calls that pass an optional argument, where a value for it is known
_LED_BY_WRITER = "led by the writer"


class Explorer(ReplySource):
    """Known values fill what they can, which costs nothing, and the writer makes up the rest. It also chooses some of
    the later calls by itself, and so finds links that no name shows."""

    def __init__(
        self,
        first: Tool,
        accesses: Mapping[str, Access],
        max_calls: int,
        knowledge: Knowledge,
        writer: Writer,
        examples: Examples,
        rng: random.Random,
    ) -> None:
        self.chain: list[MadeCall] = []
        self._first = first
        self._accesses = accesses
        self._max_calls = max_calls
        self._knowledge = knowledge
        self._writer = writer
        self._examples = examples
        self._rng = rng
        self._call: Call | None = None  # the one whose result is due
        self._ways: list[Hashable] = []  # by which it was made

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said | StopReason:
        if self._call:
            step = MadeCall.of(self._call, messages[-1]["content"], self._accesses[self._call.name].changes)
            self._settle(step.worked)
            self.chain.append(step)
            if not step.worked or len(self.chain) == self._max_calls:
                return StopReason.DONE

        self._call = await (self._follow_up() if self.chain else self._fill(self._first, {}))
        allowed = [access.tool.schema() for access in self._unused()]
        if not self._call or call_error(self._call, allowed):
            self._settle(worked=False)
            return StopReason.DONE
        return Said(Reply(calls=(self._call,)))

    def _settle(self, worked: bool) -> None:
        while self._ways:
            self._knowledge.note(self._ways.pop(), worked)

    def _unused(self) -> list[Access]:
        used = {step.call.name for step in self.chain}
        return [access for name, access in self._accesses.items() if name not in used]

    async def _follow_up(self) -> Call | None:
        last = self.chain[-1]
        if last.changes and self._rng.random() > AFTER_CHANGE_SHARE:
            return None
        tools = [access.tool for access in self._unused() if access.tool.parameters.get("properties")]
        offered = self._new_facts(last)
        if tools and offered and self._rng.random() < WRITERS_SHARE * self._knowledge.chance(_LED_BY_WRITER):
            shown = self._rng.sample(tools, MAX_SHOWN_TOOLS) if len(tools) > MAX_SHOWN_TOOLS else tools
            call = await self._writer.next_call(self.chain, shown, self._rng.getrandbits(31))
            if call and any(fact.value in call.arguments.values() for fact in offered):
                self._ways.append(_LED_BY_WRITER)
                return call
            self._knowledge.note(_LED_BY_WRITER, worked=False)

        if last.changes:  # what it has just made or changed can be changed again, or looked at
            owner = subject_of(last.call.name)
            arguments = last.call.arguments.items()
            offered += [Fact(owner, split_name(key), value) for key, value in arguments if isinstance(value, Scalar)]
        links: dict[tuple[str, str, Words], list[Fact]] = {}
        for tool in tools:
            for parameter in tool.parameters.get("properties", {}):
                names = self._knowledge.names_for(tool.name, parameter)
                for fact in offered:
                    if fact.name in names:
                        links.setdefault((tool.name, parameter, fact.name), []).append(fact)
        if not links:
            return None

        [link] = self._rng.choices(list(links), [self._knowledge.chance(link) for link in links])
        self._ways.append(link)
        name, parameter, _ = link
        return await self._fill(self._accesses[name].tool, {parameter: self._rng.choice(links[link]).value})

    def _new_facts(self, step: MadeCall) -> list[Fact]:
        """Those that a request can point to, and that are no echo of an argument."""
        passed = [value for earlier in self.chain for value in earlier.call.arguments.values()]
        return [fact for fact in step.facts if fact.is_unique and fact.value not in passed]

    async def _fill(self, tool: Tool, arguments: Json) -> Call | None:
        properties = tool.parameters.get("properties", {})
        required = tool.parameters.get("required", ())
        missing = []
        for parameter, schema in properties.items():
            if parameter in arguments or (parameter not in required and self._rng.random() > OPTIONAL_SHARE):
                continue
            if isinstance(schema, dict) and schema.get("enum"):
                arguments[parameter] = self._rng.choice(schema["enum"])
                continue
            avoided = list(arguments.values())
            if self._accesses[tool.name].changes:  # or a member would be moved to the branch that they are in
                avoided += self._knowledge.seen_with(avoided)
            if known := self._knowledge.pick(tool.name, parameter, self._rng, avoided):
                self._ways.append((tool.name, parameter, known[0]))
                arguments[parameter] = known[1]
            elif parameter in required:
                missing.append(parameter)

        self._ways.append(tool.name)
        if missing:
            made_up = await self._examples.take(tool, missing, self._rng)
            if made_up is None:
                return None
            arguments |= made_up
        return Call(tool.name, {name: arguments[name] for name in properties if name in arguments})
