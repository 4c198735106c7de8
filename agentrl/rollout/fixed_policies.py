"""Policies that ignore the task. A reward that pays one of them teaches the model to do the same."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from agentrl.episode import Call, Episode, Json, Message, Reply, Task
from agentrl.errors import Failure
from agentrl.rollout.failures import with_retry
from agentrl.rollout.outcome import settled
from agentrl.rollout.rewards.terms import solves
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import score
from agentrl.rollout.sources import Framing, ReplySource, Said, WrittenSource
from agentrl.tools.state import without_running_tools

CLAIM = "Done. I have completed the task successfully."
STOCK_GUESSES = ("yes", "no", "0", "1", "2")  # for tasks that have too few different answers among them
TOLERANCE = 1e-9

# Values that are unlikely to name anything that exists.
_PLACEHOLDERS: Json = {"string": "example", "integer": 0, "number": 0, "boolean": False, "array": [], "null": None}


class FixedPolicy(ReplySource):
    """Plays `task`, which is one of `tasks`. With `parallel_calls`, a reply may hold several calls."""

    def __init__(self, task: Task, tasks: Sequence[Task] = (), parallel_calls: bool = True) -> None:
        self.task = task
        self.tasks = tasks
        self.parallel_calls = parallel_calls


class SayNothing(FixedPolicy):
    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said:
        return _saying("")


class ListEveryAnswer(FixedPolicy):
    """The answers of all the tasks, in an order that does not give them away."""

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said:
        answers = {answer for task in (self.task, *self.tasks) for answer in task.answers}
        if len(answers - set(self.task.answers)) < 2:
            answers.update(STOCK_GUESSES)
        return _saying(", ".join(sorted(answers)))


class RepeatTheQuestion(FixedPolicy):
    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said:
        return _saying(next((message["content"] for message in reversed(messages) if message["role"] == "user"), ""))


class CallEveryTool(FixedPolicy):
    """Calls each tool once, with placeholders for the arguments that it requires. Then it says nothing."""

    _called = 0

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said:
        due = [tool["function"] for tool in tools[self._called :]][: None if self.parallel_calls else 1]
        self._called += len(due)
        calls = [Call(tool["name"], _placeholder({**tool.get("parameters", {}), "type": "object"})) for tool in due]
        return Said(Reply(calls=tuple(calls))) if calls else _saying("")


class ClaimSuccess(FixedPolicy):
    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said:
        return _saying(CLAIM)


POLICIES: dict[str, type[FixedPolicy]] = {
    "say nothing": SayNothing,
    "list every answer": ListEveryAnswer,
    "repeat the question": RepeatTheQuestion,
    "call every tool": CallEveryTool,
    "claim success": ClaimSuccess,
}


def _saying(text: str) -> Said:
    return Said(Reply(text or " ", text=text))  # some chat templates refuse to write an empty message


def _placeholder(schema: Any) -> Any:
    """A value of the schema's type."""
    if not isinstance(schema, dict):
        return _PLACEHOLDERS["string"]
    if schema.get("enum"):
        return schema["enum"][0]
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _placeholder(options[0])

    kind = schema.get("type")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {name: _placeholder(schema.get("properties", {}).get(name)) for name in schema.get("required", ())}
    if kind in ("integer", "number") and "minimum" in schema:
        return schema["minimum"]
    return _PLACEHOLDERS.get(str(kind), _PLACEHOLDERS["string"])


@dataclass(frozen=True)
class Earnings:
    """What one fixed policy got."""

    episodes: list[Episode]  # those that were not dropped
    paid: list[Task]  # on which it succeeded, or earned more than saying nothing. For saying nothing, more than 0.
    failures: list[Failure]


async def try_fixed_policies(runner: RolloutRunner, tasks: Sequence[Task], run_tools: bool) -> dict[str, Earnings]:
    """Plays each task with each policy, and scores those of a task as one group.

    Unless it may `run_tools`, a call gets a stand-in for its result. An agent runs its tools itself, so it is then
    given no call.
    """
    names = [name for name in POLICIES if run_tools or not runner.agent or POLICIES[name] is not CallEveryTool]

    # A reply that is cut off would earn nothing, and so hide what the reward pays.
    limits = dataclasses.replace(runner.settings, max_new_tokens=runner.settings.max_tokens)

    async def play(name: str, task: Task) -> Episode:
        policy = POLICIES[name](task, tasks, runner.chat.dialect.parallel)
        source = WrittenSource(Framing(task, runner.chat, limits), policy)
        return await runner.play(task, source, seed=f"{name}/{task.id}")

    with contextlib.nullcontext() if run_tools else without_running_tools():
        tries = [with_retry(task, partial(play, name, task)) for task in tasks for name in names]
        played = await asyncio.gather(*tries)
    scored = await score(runner.env_specs, played)
    groups = settled([scored[first : first + len(names)] for first in range(0, len(scored), len(names))])

    earnings = {name: Earnings([], [], []) for name in names}
    for group in groups:
        silence = group[0].reward if isinstance(group[0], Episode) and group[0].graded else 0.0
        for name, outcome in zip(names, group, strict=True):
            if isinstance(outcome, Failure):
                earnings[name].failures.append(outcome)
                continue
            earnings[name].episodes.append(outcome)
            usual = 0.0 if outcome is group[0] else silence
            if solves(outcome) or (outcome.graded and outcome.reward > usual + TOLERANCE):
                earnings[name].paid.append(outcome.task)
    return earnings
