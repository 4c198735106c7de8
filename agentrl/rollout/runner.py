"""Plays episodes: the engine samples a reply, the environment answers it, and the chat template joins the two."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import random
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from agentrl.chat.hints import Hint
from agentrl.chat.template import Chat
from agentrl.config.settings import RolloutSettings
from agentrl.data.conversations import merge_replies, recorded_conversation
from agentrl.engines.engine import Engine, SamplingParams
from agentrl.episode import Episode, Groups, Json, Message, Reply, StopReason, Task, Turn
from agentrl.errors import Failure, InputError
from agentrl.rollout.agents.session import PolicySession
from agentrl.rollout.failures import DropLog, with_retry
from agentrl.rollout.preflight import invalid_expected_calls, try_starting
from agentrl.rollout.recorded import RecordedEnv
from agentrl.rollout.rewards.scorer import unused_weight
from agentrl.rollout.session import EnvSession, EnvSpec, score
from agentrl.rollout.tool_errors import ToolWatch
from agentrl.tools.calls import offered_tools

if TYPE_CHECKING:
    from agentrl.rollout.agents.player import AgentPlayer

log = logging.getLogger(__name__)

# Gives the next turn, from its prompt's ids, the most tokens that it may have, and the episode so far.
GenerateTurn = Callable[[tuple[int, ...], int, EnvSession], Awaitable[Turn]]

PlayedGroups = dict[int, list[Episode | Failure]]  # by slot: the task's place in its batch

# A search samples one reply from its likeliest tokens, with their odds flattened, and takes the other replies greedily.
# A token that the policy gives one chance in a thousand then comes up once in thirty.
SEARCH_HEAT = 2.0  # times the sampling temperature
SEARCH_TOP_K = 6


@dataclass(frozen=True)
class Aid:
    """Help for the rollouts of a task that the policy has not solved by itself. The default is none."""

    hint: str | None = None
    search_turns: int = 0  # above 0, the rollouts search, each in one of the first so many turns


@dataclass(frozen=True)
class RolloutRunner:
    """Turns tasks into episodes."""

    env_specs: Mapping[str, EnvSpec]  # by the tasks' `env`
    chat: Chat
    settings: RolloutSettings
    agent: "AgentPlayer | None" = None  # with one, the environment plays only demonstrations
    _drops: DropLog = field(default_factory=DropLog)
    _tool_watch: ToolWatch = field(default_factory=ToolWatch)
    _warned_of: set[str] = field(default_factory=set)  # topics

    async def play(self, session: EnvSession, generate: GenerateTurn, thinking: bool = False) -> Episode:
        """One episode, not yet scored. Its ids only ever grow: what was sampled is never decoded and encoded again."""
        settings = session.settings
        await session.start()
        ids = self.chat.prompt_ids(session.messages, session.tools, thinking)
        self._check_length(session.task, len(ids))

        turns: list[Turn] = []
        while len(ids) < settings.max_tokens:
            max_new_tokens = min(settings.max_new_tokens, settings.max_tokens - len(ids))
            turn = await generate(ids, max_new_tokens, session)
            turns.append(turn)

            reply = self.chat.read(turn, session.tools)
            observations = await session.advance(reply, cut_off=turn.finish == "length")
            if session.stop:
                break

            history = session.messages[: -len(observations)]
            ids += turn.output_ids + self.chat.observation_ids(turn, history, observations, session.tools, thinking)
        return await session.finish(turns, otherwise=StopReason.CONTEXT)

    # Sampling

    async def sample(
        self, engine: Engine, tasks: Sequence[Task], group_size: int, seed: str, greedy: bool = False
    ) -> list[list[Episode]]:
        """A scored group of episodes for each task, played side by side.

        An episode whose machinery fails is tried again, then left out of its group. It never scores 0.
        """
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
        places = [(slot, member) for slot in tasks for member in members]
        unplayed = iter(places)
        played: dict[tuple[int, int], Episode | Failure] = {}

        async def play_in_turn() -> None:
            # The engine counts this as one episode throughout, so that timing can't change what it batches.
            # It must not wait for agents, which may be waiting for each other, as for a pool of connections.
            with contextlib.nullcontext() if self.agent else engine.episode():
                for slot, member in unplayed:
                    aid = aids[slot] if aids else Aid()
                    play = partial(self._sample_episode, engine, tasks[slot], seed, slot, member, greedy, aid)
                    played[slot, member] = await with_retry(tasks[slot], play)

        side_by_side = min(len(places), self.settings.concurrency or len(places))
        await asyncio.gather(*(play_in_turn() for _ in range(side_by_side)))
        if not keep_cache:
            engine.idle()

        scored = await score(self.env_specs, [played[key] for key in places])
        groups: PlayedGroups = {slot: [] for slot in tasks}
        for (slot, _), outcome in zip(places, scored, strict=True):
            groups[slot].append(outcome)
        return groups

    def without_failures(self, played: PlayedGroups) -> list[list[Episode]]:
        """The groups in their tasks' order. Warns of what went wrong, and raises if most episodes were dropped."""
        groups = []
        failures = []
        for slot in sorted(played):
            groups.append([outcome for outcome in played[slot] if isinstance(outcome, Episode)])
            failures += [outcome for outcome in played[slot] if isinstance(outcome, Failure)]
        self._drops.report(failures, total=sum(map(len, played.values())))
        self._tool_watch.see(episode for group in groups for episode in group)

        warning = unused_weight(spec.scorer for spec in self.env_specs.values())
        if warning:
            self._warn_once("weight", warning)
        return groups

    async def _sample_episode(
        self, engine: Engine, task: Task, seed: str, slot: int, member: int, greedy: bool, aid: Aid
    ) -> Episode:
        temperature = 0.0 if greedy else self.settings.temperature
        episode_seed = f"{seed}/{slot}/{member}"
        turn_seeds = random.Random(episode_seed)
        # Thinking is on or off for the whole group, whose members must be comparable.
        thinking_draw = 0.5 if greedy else random.Random(f"{seed}/{slot}").random()
        thinking = thinking_draw < self.settings.thinking

        hint = Hint(aid.hint, self.chat, thinking, self.settings.max_tokens)
        turn_numbers = itertools.count()

        async def sample_turn(
            ids: tuple[int, ...], room: int, turn_seed: int, messages: Sequence[Message], tools: Sequence[Json]
        ) -> Turn:
            shown = hint.put_into(ids, messages, tools)
            room = min(room, self.settings.max_tokens - len(shown))
            sampling = SamplingParams(temperature, room, self.chat.stop_ids, turn_seed, slot)
            if aid.search_turns:
                heat = SEARCH_HEAT if next(turn_numbers) == member % aid.search_turns else 0.0
                sampling = dataclasses.replace(sampling, temperature=heat * temperature, top_k=SEARCH_TOP_K)
            return dataclasses.replace(await engine.generate(shown, sampling), prompt_ids=ids)

        def generate(ids: tuple[int, ...], room: int, session: EnvSession) -> Awaitable[Turn]:
            return sample_turn(ids, room, turn_seeds.getrandbits(31), session.messages, session.tools)

        if self.agent:
            agent_session = PolicySession(self.chat, self.settings, sample_turn, episode_seed, thinking)
            episode = await self.agent.play(task, agent_session)
        else:
            async with self.env_specs[task.env].open(task, self.settings, episode_seed) as session:
                episode = await self.play(session, generate, thinking)
        return dataclasses.replace(episode, hint=aid.hint, searched=aid.search_turns > 0)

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
        self._drops.report(failures, len(task_groups), "demonstrations")
        self._tool_watch.see(episode for group in groups for episode in group)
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
        remaining = iter(replies)

        async def generate(ids: tuple[int, ...], max_new_tokens: int, session: EnvSession) -> Turn:
            reply = next(remaining, None)
            if reply is None:
                raise InputError(f"the demonstration of task {session.task.id} ends before its episode does")
            reply_ids = self.chat.reply_ids(reply, session.messages, session.tools, thinking)
            output_ids = reply_ids[:max_new_tokens]
            logprobs = (0.0,) * len(output_ids)
            return Turn(ids, output_ids, logprobs, "stop" if output_ids == reply_ids else "length", policy_version=0)

        episode = await self.play(session, generate, thinking)
        pairs = zip(replies, episode.replies, strict=False)
        if any(written.reasoning and played.reasoning is None for written, played in pairs):
            self._warn_once("reasoning", "The chat template can't show reasoning before a call, so it is not trained.")
        return episode

    def _warn_once(self, topic: str, warning: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            log.warning("%s", warning)

    # Before the work begins

    async def check(self, tasks: Sequence[Task]) -> None:
        """Refuses now a task that could not start later."""
        for _, error in await self.find_too_long(tasks):
            raise error

    async def find_too_long(self, tasks: Sequence[Task]) -> list[tuple[Task, InputError]]:
        """Tries each task, and raises for any fault but a long prompt. An agent can't be tried without the model."""
        if self.agent:
            return []

        def measure(session: EnvSession) -> tuple[EnvSession, int]:
            return session, len(self.chat.prompt_ids(session.messages, session.tools))

        too_long = []
        invalid_calls = []
        distinct_tasks = list({id(task): task for task in tasks}.values())
        async for session, length in try_starting(self.env_specs, distinct_tasks, self.settings, measure):
            try:
                self._check_length(session.task, length)
            except InputError as error:
                too_long.append((session.task, error))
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

    def _check_length(self, task: Task, length: int) -> None:
        if length >= self.settings.max_tokens:
            raise InputError(
                f"the prompt of task {task.id} is too long: {length} tokens, of {self.settings.max_tokens} for the "
                "episode. Shorten it, or raise --rollout.max_tokens as far as the model and the server allow."
            )


def _one_call_each(reply: Reply) -> list[Reply]:
    """For a template that writes one call a turn."""
    first = dataclasses.replace(reply, calls=reply.calls[:1])
    return [first, *(Reply(calls=(call,)) for call in reply.calls[1:])]
