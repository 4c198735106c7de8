"""Where an episode's replies come from: an engine, a model behind an API, or a record."""

import dataclasses
import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentrl.chat.codec import describe_length
from agentrl.chat.hints import Hint
from agentrl.chat.masks import Grammar
from agentrl.chat.template import Chat
from agentrl.config.settings import RolloutSettings
from agentrl.engines.clients.interface import Llm, LlmContextFull, LlmRequest
from agentrl.engines.engine import Engine, SamplingParams
from agentrl.episode import Json, Message, Reply, StopReason, Task, Turn
from agentrl.errors import InputError

Ids = tuple[int, ...]

# A search samples one reply from its likeliest tokens, with their odds flattened, and takes the other replies greedily.
# A token that the policy gives one chance in a thousand then comes up once in thirty.
SEARCH_HEAT = 2.0  # times the sampling temperature
SEARCH_TOP_K = 6


@dataclass(frozen=True)
class Aid:
    """Help for the rollouts of a task that the policy has not solved by itself. The default is none."""

    hint: str | None = None
    search_turns: int = 0  # above 0, the rollouts search, each in one of the first so many turns


class Said(NamedTuple):
    """One turn of the model, as text and, if its source has any, as tokens."""

    reply: Reply
    turn: Turn = Turn((), (), (), "stop", policy_version=0)


class ReplySource(ABC):
    """The model's side of one episode."""

    aid = Aid()

    @abstractmethod
    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said | StopReason:
        """The reply to the conversation so far, or why there can be none."""


class SavedSource(ReplySource):
    """Replies that were given before, whatever the environment says now. Predictions have no `turns`."""

    def __init__(self, replies: Sequence[Reply], turns: Sequence[Turn] = ()) -> None:
        self._remaining = deque(map(Said, replies, turns) if turns else map(Said, replies))
        self._when_used_up = StopReason.CONTEXT if turns else StopReason.TURNS

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said | StopReason:
        return self._remaining.popleft() if self._remaining else self._when_used_up


class ApiSource(ReplySource):
    """A model behind an API. It gives text and no tokens, so its episodes can't be trained on as they are."""

    def __init__(self, llm: Llm, temperature: float, max_new_tokens: int) -> None:
        self.llm = llm
        self.temperature = temperature
        self._max_new_tokens = max_new_tokens
        self._history: list[Message] = []  # with the replies as the API gave them

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said | StopReason:
        is_first = not self._history
        self._history += messages[len(self._history) :]
        request = LlmRequest(tuple(self._history), self.temperature, self._max_new_tokens, tools)
        try:
            answer = await self.llm.complete(request)
        except LlmContextFull:
            if is_first:
                raise
            return StopReason.CONTEXT
        self._history.append(answer.api_message)
        return Said(answer.reply, answer.turn())


class PromptTooLong(InputError):
    """A task's first prompt leaves no room for a reply."""

    @classmethod
    def of(cls, task: Task, length: int, limits: RolloutSettings) -> "PromptTooLong":
        return cls(
            f"the prompt of task {task.id} is too long: {describe_length(length, limits.max_tokens)} tokens, of "
            f"{limits.max_tokens} for the episode. Shorten it, or raise --rollout.max_tokens as far as the model and "
            "the server allow."
        )


@dataclass(frozen=True)
class Framing:
    """How one episode's messages become tokens."""

    task: Task
    chat: Chat
    limits: RolloutSettings
    thinking: bool = False
    seed: str = ""


class Extras(NamedTuple):
    """What an agent's request may ask of a reply besides. They are fields of `SamplingParams`."""

    grammar: Grammar | None = None
    top_logprobs: int = 0
    on_progress: Callable[[Turn], None] | None = None


class TokenSource(ReplySource):
    """Replies as token ids. The ids only ever grow: what was sampled is never decoded and encoded again."""

    def __init__(self, framing: Framing) -> None:
        self.framing = framing
        self._seeds = random.Random(framing.seed)
        self._last: Turn | None = None
        self._covered = 0  # how many messages the last turn's ids hold

    @abstractmethod
    async def write(
        self, ids: Ids, room: int, seed: int, messages: Sequence[Message], tools: Sequence[Json], extras: Extras
    ) -> Turn:
        """At most `room` tokens in reply to the prompt `ids`, which shows `messages` and `tools`."""

    async def next_reply(self, messages: Sequence[Message], tools: Sequence[Json]) -> Said | StopReason:
        limits = self.framing.limits
        ids = self._prompt(messages, tools)
        room = min(limits.max_new_tokens, limits.max_tokens - len(ids))
        if room < 1:
            if self._last is None:
                raise PromptTooLong.of(self.framing.task, len(ids), limits)
            return StopReason.CONTEXT

        self._last = await self.write(ids, room, self._seeds.getrandbits(31), messages, tools, Extras())
        self._covered = len(messages) + 1
        return Said(self.framing.chat.read(self._last, tools), self._last)

    def _prompt(self, messages: Sequence[Message], tools: Sequence[Json]) -> Ids:
        chat, thinking, last = self.framing.chat, self.framing.thinking, self._last
        if last is None:
            return chat.prompt_ids(messages, tools, thinking)
        history, observations = messages[: self._covered], messages[self._covered :]
        return last.prompt_ids + last.output_ids + chat.observation_ids(last, history, observations, tools, thinking)


class EngineSource(TokenSource):
    """Samples from the policy. `slot` is the task's place in its batch, and `member` the episode's in its group."""

    def __init__(
        self, framing: Framing, engine: Engine, temperature: float, aid: Aid, slot: int = 0, member: int = 0
    ) -> None:
        super().__init__(framing)
        self.aid = aid
        self._engine = engine
        self._temperature = temperature
        self._slot = slot
        self._member = member
        self._hint = Hint(aid.hint, framing.chat, framing.thinking, framing.limits.max_tokens)
        self._turns_begun = 0

    async def write(
        self, ids: Ids, room: int, seed: int, messages: Sequence[Message], tools: Sequence[Json], extras: Extras
    ) -> Turn:
        shown = self._hint.put_into(ids, messages, tools)
        room = min(room, self.framing.limits.max_tokens - len(shown))
        sampling = SamplingParams(
            self._temperature, room, self.framing.chat.stop_ids, seed, self._slot, **extras._asdict()
        )
        if self.aid.search_turns:
            heat = SEARCH_HEAT if self._turns_begun == self._member % self.aid.search_turns else 0.0
            sampling = dataclasses.replace(sampling, temperature=heat * self._temperature, top_k=SEARCH_TOP_K)
        self._turns_begun += 1
        return dataclasses.replace(await self._engine.generate(shown, sampling), prompt_ids=ids)


class WrittenSource(TokenSource):
    """Gives the replies of another source, such as a demonstration, the tokens that a model would sample for them."""

    def __init__(self, framing: Framing, source: ReplySource) -> None:
        super().__init__(framing)
        self._source = source

    async def write(
        self, ids: Ids, room: int, seed: int, messages: Sequence[Message], tools: Sequence[Json], extras: Extras
    ) -> Turn:
        said = await self._source.next_reply(messages, tools)
        if isinstance(said, StopReason):
            raise InputError(f"the demonstration of task {self.framing.task.id} ends before its episode does")
        reply_ids = self.framing.chat.reply_ids(said.reply, messages, tools, self.framing.thinking)
        output_ids = reply_ids[:room]
        logprobs = (0.0,) * len(output_ids)
        return Turn(ids, output_ids, logprobs, "stop" if output_ids == reply_ids else "length", policy_version=0)
