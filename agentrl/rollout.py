"""Environment x chat x engine -> episodes."""

import asyncio
import logging
import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from agentrl.chat.template import Chat
from agentrl.engines.engine import Engine, Sampling
from agentrl.environment import Environment
from agentrl.episode import Episode, Json, Message, Reply, StopReason, Task, Turn
from agentrl.errors import InputError, RunError, brief
from agentrl.rewards.scorer import Scorer
from agentrl.settings import RolloutSettings
from agentrl.tooling.schemas import refusal

log = logging.getLogger(__name__)

# Gives the next turn, from its prompt, the most tokens that it may have, and the conversation so far.
Speaker = Callable[[tuple[int, ...], int, Sequence[Message], Sequence[Json]], Awaitable[Turn]]


@dataclass(frozen=True)
class Rollouts:
    make_env: Callable[[], Environment]
    chat: Chat
    scorer: Scorer
    settings: RolloutSettings

    async def play(self, task: Task, speak: Speaker, thinking: bool = False) -> Episode:
        """One episode. Its ids only ever grow: what was sampled is never decoded and encoded again."""
        env, limits = self.make_env(), self.settings
        start = await env.reset(task)
        messages, tools = list(start.messages), tuple(tool.schema() for tool in start.tools)
        ids = self._fitting(task, self.chat.prompt_ids(messages, tools, thinking))
        turns: list[Turn] = []
        replies: list[Reply] = []
        rewards: dict[str, float] = defaultdict(float)
        stop = StopReason.CONTEXT
        while len(ids) < limits.max_tokens:
            room = min(limits.max_new_tokens, limits.max_tokens - len(ids))
            turn = await speak(ids, room, messages, tools)
            reply = self.chat.read(turn)
            turns.append(turn)
            replies.append(reply)
            messages.append(reply.message())
            if turn.finish == "length":
                stop = StopReason.LENGTH
                break
            step = await env.step(reply)
            for name, value in step.rewards.items():
                if not math.isfinite(value):
                    raise ValueError(f"the reward {name} is {value}")
                rewards[name] += value
            history, new = list(messages), [self._cut(message) for message in step.messages]
            messages += new
            if step.done or len(turns) == limits.turns:
                stop = StopReason.DONE if step.done else StopReason.TURNS
                break
            if not new:
                raise ValueError("a step that is not done must give a message")
            ids += turn.output_ids + self.chat.observation_ids(turn, history, new, tools, thinking)
        return Episode(task, tuple(messages), tuple(turns), stop, dict(rewards), replies=tuple(replies), tools=tools)

    async def sample(
        self, engine: Engine, tasks: Sequence[Task], size: int, seed: str, greedy: bool = False
    ) -> list[list[Episode]]:
        """A scored group of episodes for each task, all played at once.

        An episode whose machinery fails is tried again, then left out of its group. It never scores 0.
        """
        failures: list[Exception] = []

        async def one(slot: int, member: int, retry: bool = True) -> Episode | None:
            seeds = random.Random(f"{seed}/{slot}/{member}")
            temperature = 0.0 if greedy else self.settings.temperature
            # One choice for the group, whose members must be comparable.
            thinking = (0.5 if greedy else random.Random(f"{seed}/{slot}").random()) < self.settings.thinking

            def speak(ids: tuple[int, ...], room: int, *_: object) -> Awaitable[Turn]:
                return engine.generate(ids, Sampling(temperature, room, self.chat.stop_ids, seeds.getrandbits(31)))

            try:
                return await self.play(tasks[slot], speak, thinking)
            except Exception as error:
                if retry and not isinstance(error, RunError):  # an engine has made its own tries
                    return await one(slot, member, retry=False)
                failures.append(error)
                return None

        played = await asyncio.gather(*(one(slot, member) for slot in range(len(tasks)) for member in range(size)))
        engine.rest()
        if failures:
            cause = failures[0] if isinstance(failures[0], RunError | InputError) else brief(failures[0])
            if 2 * len(failures) > len(played):
                raise RunError(f"{len(failures)} of {len(played)} episodes failed: {cause}") from failures[0]
            log.warning("Dropped %d of %d episodes: %s", len(failures), len(played), cause)
        scored = iter(await self.scorer([episode for episode in played if episode]))
        return [[next(scored) for e in played[start : start + size] if e] for start in range(0, len(played), size)]

    async def demonstrate(self, task: Task) -> Episode:
        """The environment's own solution, played through the same loop as a model's."""
        script = iter(self.make_env().demonstrate(task))

        async def speak(ids: tuple[int, ...], room: int, messages: Sequence[Message], tools: Sequence[Json]) -> Turn:
            if (reply := next(script, None)) is None:
                raise InputError(f"the demonstration of task {task.id} ends before its episode does")
            whole = self.chat.reply_ids(reply, messages, tools)
            return Turn(ids, whole[:room], (0.0,) * len(whole[:room]), "stop" if len(whole) <= room else "length", 0)

        return await self.play(task, speak)

    async def check(self, tasks: Sequence[Task]) -> None:
        """Refuse now a task that could not start later."""
        unsolvable = []
        for task in {id(task): task for task in tasks}.values():
            try:
                start = await self.make_env().reset(task)
                tools = [tool.schema() for tool in start.tools]
                ids = self.chat.prompt_ids(start.messages, tools)
            except Exception as error:
                raise InputError(f"task {task.id} can't start: {brief(error)}") from error
            self._fitting(task, ids)
            for call in task.calls if tools and task.calls else ():
                if call.name not in (tool.name for tool in start.tools):
                    raise InputError(
                        f"task {task.id} expects a call to {call.name}, which is not offered. See --tools."
                    )
                if reason := refusal(call, tools):
                    unsolvable.append(f"task {task.id}: {call.name}: {reason}")
        if unsolvable:
            log.warning(
                "%d expected calls don't fit their tool's schema. The first: %s", len(unsolvable), unsolvable[0]
            )

    def _fitting(self, task: Task, ids: tuple[int, ...]) -> tuple[int, ...]:
        if len(ids) >= self.settings.max_tokens:
            raise InputError(
                f"the prompt of task {task.id} is too long: {len(ids)} tokens, of {self.settings.max_tokens} for the "
                "episode. Shorten it, or raise --rollout.max_tokens as far as the model and the server allow."
            )
        return ids

    def _cut(self, message: Message) -> Message:
        text, limit = message["content"], self.settings.observation_chars
        if message["role"] != "tool" or len(text) <= limit:
            return message
        return {**message, "content": f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"}
