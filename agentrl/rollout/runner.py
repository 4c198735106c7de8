"""Plays and scores batches of episodes. Each is played by `EnvSession.play`, or else by the user's agent."""

import asyncio
import contextlib
import dataclasses
import logging
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from agentrl.chat.template import Chat
from agentrl.config.settings import RolloutSettings
from agentrl.data.conversations import merge_replies, recorded_conversation
from agentrl.data.turns import is_replayed
from agentrl.engines.clients.interface import Llm
from agentrl.engines.engine import Engine
from agentrl.episode import Episode, Groups, Reply, StopReason, Task
from agentrl.errors import Failure, InputError
from agentrl.rollout.failures import DropLog, with_retry
from agentrl.rollout.outcome import settled
from agentrl.rollout.preflight import invalid_expected_calls, try_starting
from agentrl.rollout.recorded import RecordedEnv, before_last_reply
from agentrl.rollout.rewards.scorer import unused_weight
from agentrl.rollout.session import EnvSession, EnvSpec, score
from agentrl.rollout.sources import (
    Aid,
    ApiSource,
    EngineSource,
    Framing,
    PromptTooLong,
    SavedSource,
    TokenSource,
    WrittenSource,
)
from agentrl.rollout.tool_errors import ToolWatch
from agentrl.tools.calls import offered_tools

if TYPE_CHECKING:
    from agentrl.rollout.agents.player import AgentPlayer

log = logging.getLogger(__name__)

PlayedGroups = dict[int, list[Episode | Failure]]  # by slot: the task's place in its batch


@dataclass(frozen=True)
class _Warnings:
    """What a runner has told the user so far."""

    drops: DropLog = field(default_factory=DropLog)
    tools: ToolWatch = field(default_factory=ToolWatch)
    topics: set[str] = field(default_factory=set)

    def once(self, topic: str, warning: str) -> None:
        if topic not in self.topics:
            self.topics.add(topic)
            log.warning("%s", warning)


class _Runner:
    """Turns tasks into episodes, wherever the replies come from."""

    env_specs: Mapping[str, EnvSpec]  # by the tasks' `env`
    settings: RolloutSettings
    agent: "AgentPlayer | None"  # with one, the environment's `step` plays only demonstrations
    _warnings: _Warnings

    async def play(
        self, task: Task, source: TokenSource | ApiSource, seed: str | None = None, is_last_try: bool = True
    ) -> Episode:
        """One episode, not yet scored. `seed` is for a simulated user."""
        spec = self.env_specs[task.env]
        if self.agent:
            episode = await self.agent.play(task, source, spec, is_last_try)
        else:
            async with spec.open(task, self.settings, seed) as session:
                episode = await session.play(source)
        return dataclasses.replace(episode, hint=source.aid.hint, searched=source.aid.search_turns > 0)

    async def _play_slots(
        self,
        tasks: Mapping[int, Task],
        members: range,
        seed: str,
        new_source: Callable[[int, int], TokenSource | ApiSource],
        side_by_side: int | None,
        engine: Engine | None = None,
    ) -> PlayedGroups:
        """Plays each member of each slot with a source of its own. One that fails is tried again, and then dropped."""
        places = [(slot, member) for slot in tasks for member in members]
        unplayed = iter(places)
        played: dict[tuple[int, int], Episode | Failure] = {}
        tried: set[tuple[int, int]] = set()

        async def attempt(slot: int, member: int) -> Episode:
            is_last_try = (slot, member) in tried
            tried.add((slot, member))
            return await self.play(tasks[slot], new_source(slot, member), f"{seed}/{slot}/{member}", is_last_try)

        async def play_in_turn() -> None:
            # The engine counts this as one episode throughout, so that timing can't change what it batches.
            with engine.episode() if engine else contextlib.nullcontext():
                for slot, member in unplayed:
                    played[slot, member] = await with_retry(tasks[slot], partial(attempt, slot, member))

        await asyncio.gather(*(play_in_turn() for _ in places[: side_by_side or None]))
        return {slot: [played[slot, member] for member in members] for slot in tasks}

    async def _scored(self, played: PlayedGroups) -> PlayedGroups:
        scored = iter(await score(self.env_specs, [outcome for group in played.values() for outcome in group]))
        return {slot: [next(scored) for _ in group] for slot, group in played.items()}

    def without_failures(self, played: PlayedGroups) -> list[list[Episode]]:
        """A whole batch's groups, in order. Warns of what went wrong, and raises if most episodes were dropped."""
        groups = []
        failures = []
        agent_turns = self.settings.turns if self.agent else None
        for outcomes in settled([played[slot] for slot in sorted(played)], agent_turns):
            groups.append([outcome for outcome in outcomes if isinstance(outcome, Episode)])
            failures += [outcome for outcome in outcomes if isinstance(outcome, Failure)]
        self._warnings.drops.report(failures, total=sum(map(len, played.values())))
        self._warnings.tools.see(episode for group in groups for episode in group)

        warning = unused_weight(spec.scorer for spec in self.env_specs.values())
        if warning:
            self._warnings.once("weight", warning)
        return groups


@dataclass(frozen=True)
class ApiRunner(_Runner):
    """Plays episodes with a model behind an API."""

    env_specs: Mapping[str, EnvSpec]
    llm: Llm
    settings: RolloutSettings
    side_by_side: int  # the most episodes at once
    agent: "AgentPlayer | None" = None
    _warnings: _Warnings = field(default_factory=_Warnings)

    async def sample(self, tasks: Sequence[Task], group_size: int, seed: str, greedy: bool) -> list[list[Episode]]:
        """A scored group for each task, without the episodes that were dropped."""
        if self.agent:  # before anything is paid for
            await self.agent.check(self.env_specs, tasks)
        else:
            async for _ in try_starting(self.env_specs, tasks, self.settings, check=lambda session: None):
                pass

        def new_source(slot: int, member: int) -> ApiSource:
            return ApiSource(self.llm, 0.0 if greedy else self.settings.temperature, self.settings.max_new_tokens)

        played = await self._play_slots(dict(enumerate(tasks)), range(group_size), seed, new_source, self.side_by_side)
        groups = self.without_failures(await self._scored(played))

        cut_off = [episode.stop is StopReason.LENGTH for group in groups for episode in group]
        if any(cut_off):
            log.warning(
                "%d of %d episodes ended with a reply that was cut off at %d tokens. For a fair baseline, above all "
                "of a model that reasons, raise --rollout.max_new_tokens.",
                sum(cut_off),
                len(cut_off),
                self.settings.max_new_tokens,
            )
        return groups


@dataclass(frozen=True)
class RolloutRunner(_Runner):
    """Plays episodes in the tokens of a chat template, so that they can be trained on."""

    env_specs: Mapping[str, EnvSpec]
    chat: Chat
    settings: RolloutSettings
    agent: "AgentPlayer | None" = None
    _warnings: _Warnings = field(default_factory=_Warnings)

    # Sampling

    async def sample(
        self, engine: Engine, tasks: Sequence[Task], group_size: int, seed: str, greedy: bool = False
    ) -> list[list[Episode]]:
        """A scored group for each task, without the episodes that were dropped."""
        played = await self.play_groups(engine, dict(enumerate(tasks)), range(group_size), seed, greedy)
        return self.without_failures(played)

    async def play_groups(
        self,
        engine: Engine,
        tasks: Mapping[int, Task],
        members: range,
        seed: str,
        greedy: bool,
        keep_cache: bool = False,
        aids: Mapping[int, Aid] | None = None,
    ) -> PlayedGroups:
        """Plays and scores some `members` of some slots of a batch. None depends on which others are played.

        With `keep_cache`, more members may follow, and the caller tells the engine when it is idle. `aids` are
        by slot.
        """
        temperature = 0.0 if greedy else self.settings.temperature

        def new_source(slot: int, member: int) -> EngineSource:
            # Thinking is on or off for the whole group, whose members must be comparable.
            thinking_draw = 0.5 if greedy else random.Random(f"{seed}/{slot}").random()
            thinking = thinking_draw < self.settings.thinking
            framing = Framing(tasks[slot], self.chat, self.settings, thinking, f"{seed}/{slot}/{member}")
            return EngineSource(framing, engine, temperature, aids[slot] if aids else Aid(), slot, member)

        limits = [spec.most_open for spec in self.env_specs.values() if spec.most_open and not self.agent]
        side_by_side = self.settings.concurrency or min(limits, default=None)
        played = await self._play_slots(tasks, members, seed, new_source, side_by_side, engine)
        if not keep_cache:
            engine.idle()
        return await self._scored(played)

    # Demonstrations

    async def demonstrate_groups(self, task_groups: Sequence[Sequence[Task]], history: bool = True) -> Groups:
        """The demonstration of each task, grouped as the tasks are. A group in which one fails is left out."""

        async def play_group(tasks: Sequence[Task]) -> list[Episode] | InputError:
            try:
                return [await self.demonstrate(task, history) for task in tasks]
            except InputError as error:  # the data's fault, which no second try mends
                return error

        tries = [with_retry(tasks[0], partial(play_group, tasks)) for tasks in task_groups]
        groups = []
        failures = []
        for outcome in await asyncio.gather(*tries):
            if isinstance(outcome, InputError):
                raise outcome
            if isinstance(outcome, Failure):
                failures.append(outcome)
            else:
                groups.append(outcome)
        self._warnings.drops.report(failures, len(task_groups), "demonstrations")
        self._warnings.tools.see(episode for group in groups for episode in group)
        return groups

    async def demonstrate(self, task: Task, history: bool = True) -> Episode:
        """The task's recorded conversation or the environment's own solution, played as a model's replies are.

        Without `history`, replies that stand in the task's own messages are only context.
        """
        spec = self.env_specs[task.env]
        messages = recorded_conversation(task)
        async with spec.open(task, self.settings) as session:
            if not messages:
                return await self._play_demonstration(session)
            tools = offered_tools(task, session.env.tools)

        parallel_calls = self.chat.dialect.parallel
        if history:
            make_env = partial(RecordedEnv, messages, tools, parallel_calls)
        else:
            continuation = merge_replies(task.extra["continuation"])
            make_env = partial(RecordedEnv, continuation, tools, parallel_calls, task.messages)
        unlimited = dataclasses.replace(self.settings, turns=sys.maxsize, max_new_tokens=sys.maxsize)
        async with EnvSpec(make_env, spec.scorer).open(task, unlimited) as session:
            episode = await self._play_demonstration(session)
            return await session.env.call("mask_untrained", episode)

    async def _play_demonstration(self, session: EnvSession) -> Episode:
        replies = list(await session.env.call("demonstrate", session.task))
        if not self.chat.dialect.parallel:
            replies = [part for reply in replies for part in _one_call_each(reply)]
        thinking = any(reply.reasoning for reply in replies)
        framing = Framing(session.task, self.chat, session.settings, thinking)
        episode = await session.play(WrittenSource(framing, SavedSource(replies)))

        pairs = zip(replies, episode.replies, strict=False)
        if any(written.reasoning and played.reasoning is None for written, played in pairs):
            self._warnings.once(
                "reasoning", "The chat template can't show reasoning before a call, so it is not trained."
            )
        return episode

    # Before the work begins

    async def check(self, tasks: Sequence[Task]) -> None:
        """Refuses now a task that could not start later."""
        for _, error in await self.find_too_long(tasks):
            raise error

    async def find_too_long(self, tasks: Sequence[Task]) -> list[tuple[Task, InputError]]:
        """Tries each task, and raises for any fault but a long prompt. Only an agent knows its prompts."""
        distinct_tasks = list({id(task): task for task in tasks}.values())
        if self.agent:
            await self.agent.check(self.env_specs, distinct_tasks)
            return []

        def measure(session: EnvSession) -> tuple[EnvSession, int]:
            # A logged conversation must fit whole, or a model that plays it right would run out of tokens.
            recorded = before_last_reply(session.task, self.chat.dialect.parallel) if is_replayed(session.task) else []
            return session, len(self.chat.prompt_ids([*session.messages, *recorded], session.tools))

        too_long: list[tuple[Task, InputError]] = []
        invalid_calls = []
        async for session, length in try_starting(self.env_specs, distinct_tasks, self.settings, measure):
            if length >= self.settings.max_tokens:
                too_long.append((session.task, PromptTooLong.of(session.task, length, self.settings)))
            invalid_calls += invalid_expected_calls(session.task, session.tools)
        if invalid_calls:
            log.warning(
                "%d expected calls don't fit their tool's schema. The first: %s", len(invalid_calls), invalid_calls[0]
            )
        return too_long

    async def first_prompt(self, task: Task) -> tuple[int, ...]:
        """The ids with which an episode of the task begins."""
        async with self.env_specs[task.env].open(task, self.settings) as session:
            await session.start()
            return self.chat.prompt_ids(session.messages, session.tools)


def _one_call_each(reply: Reply) -> list[Reply]:
    """For a template that writes one call a turn."""
    first = dataclasses.replace(reply, calls=reply.calls[:1])
    return [first, *(Reply(calls=(call,)) for call in reply.calls[1:])]
