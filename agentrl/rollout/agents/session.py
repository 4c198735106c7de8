"""The model's side of one episode of an agent: it answers the agent's requests, and remembers the tokens."""

import asyncio
import dataclasses
import hashlib
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, TypeVar

from agentrl.config.settings import RolloutSettings
from agentrl.episode import StopReason
from agentrl.rollout.agents.branches import Exchange, continued_prompt, find_parent, first_difference
from agentrl.rollout.chat_api.completion import Prompt, build_grammar, build_prompt, shown_tools
from agentrl.rollout.chat_api.replies import Answer, ReplyReader
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion, ContextFull, Listener
from agentrl.rollout.sources import Extras, TokenSource
from agentrl.system.secrets import redacted
from agentrl.system.timeouts.ticks import TICKS

T = TypeVar("T")

# An agent that is refused at a limit may still hand in its result. One that goes on asking for this long is stopped.
INSISTING_SECONDS = 2.0


@dataclass(eq=False)
class _Attempt:
    """The work on one request. It goes on if the client hangs up, so that a retry can have its result."""

    request: ChatRequest
    task: asyncio.Task[list[Exchange]] = field(init=False)
    clients: list[Listener | None] = field(default_factory=list)  # one for each that waits
    was_delivered: bool = False
    place: int | None = None  # how many exchanges there were when a part of it was last streamed


def _without_keys(request: ChatRequest) -> ChatRequest:
    return dataclasses.replace(
        request,
        messages=redacted(request.messages),
        tools=redacted(request.tools),
        answer_format=redacted(request.answer_format),
    )


async def all_or_first_error(replies: Iterable[Awaitable[T]]) -> list[T]:
    """If one fails, the others are cancelled."""
    tasks = [asyncio.ensure_future(reply) for reply in replies]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class AgentSession(ABC):
    """Answers one episode's requests. Only answers that reach the agent become part of the episode."""

    def __init__(self, settings: RolloutSettings) -> None:
        self.exchanges: list[Exchange] = []  # in the order in which they were delivered
        self.limit_reached: StopReason | None = None  # if the latest request was refused for that
        self.last_refusal: ApiError | None = None
        self.engine_error: Exception | None = None
        self.difference: str | None = None  # why a request first began a new branch
        self.has_insisted_on_a_turn = False
        self.ends_with_its_turns = False  # so that the back-off of an agent that will only insist is not waited out

        self._settings = settings
        self._last_active = time.monotonic()
        self._attempts: list[_Attempt] = []
        self._turns_taken = 0
        self._is_over = asyncio.Event()  # nothing that the agent may still do can change the episode
        self._refused_at_limit: tuple[float, int] | None = None  # since when, and the size of that request

    async def wait(self, end: asyncio.Future[Any]) -> bool:
        """Waits for the agent's `end`. False if the episode is over without it, or it is silent for too long.

        Waiting for the model is no silence. Sending requests that are refused is.
        """
        over = asyncio.ensure_future(self._is_over.wait())
        silent_ticks = 0
        try:
            while silent_ticks < TICKS and not end.done() and not over.done():
                tick_began = time.monotonic()
                await asyncio.wait([end, over], timeout=self._settings.timeout / TICKS, return_when="FIRST_COMPLETED")
                is_busy = any(attempt.clients for attempt in self._attempts)
                silent_ticks = 0 if is_busy or self._last_active > tick_began else silent_ticks + 1
        finally:
            over.cancel()
        streamed = [attempt.task for attempt in self._attempts if attempt.place is not None]
        if end.done() and streamed:
            await asyncio.wait(streamed)
        return end.done()

    async def complete(
        self, request: ChatRequest, listener: Listener | None = None, is_retry: bool = False
    ) -> list[Completion]:
        """A request that repeats another gets a new sample, unless it `is_retry` or the other's answer was lost."""
        request = _without_keys(request)
        attempt = self._attempt_to_reuse(request, is_retry)
        if attempt is None:
            attempt = _Attempt(request)
            attempt.task = asyncio.create_task(self._run(attempt, is_streamed=listener is not None))
            self._attempts.append(attempt)

        attempt.clients.append(listener)
        try:
            exchanges = await asyncio.shield(attempt.task)
        except ApiError as error:
            self._note_refusal(request, error)
            if attempt in self._attempts:
                self._attempts.remove(attempt)
            raise
        finally:
            attempt.clients.remove(listener)

        self._last_active = time.monotonic()
        self._refused_at_limit = None
        if not attempt.was_delivered and attempt.place is None:
            self._record(exchanges, len(self.exchanges))
        attempt.was_delivered = True
        return [exchange.answer.completion for exchange in exchanges]

    async def _run(self, attempt: _Attempt, is_streamed: bool) -> list[Exchange]:
        """An agent may act on the beginning of a stream, and hang up. So that reply is finished, and counts."""

        def tell(completion: Completion) -> None:
            for listener in filter(None, attempt.clients):
                attempt.place = len(self.exchanges)
                self._last_active = time.monotonic()
                listener(completion)

        exchanges = await self._exchange(attempt.request, tell if is_streamed else None)
        if attempt.place is not None:
            self._record(exchanges, len(self.exchanges) if attempt.clients else attempt.place)
        return exchanges

    def _record(self, exchanges: list[Exchange], place: int) -> None:
        """The first of a request's replies goes last, which makes it the episode's own unless another is continued."""
        self.exchanges[place:place] = reversed(exchanges)

    @abstractmethod
    def count_tokens(self, request: ChatRequest) -> int:
        """The length of the request's prompt. Asking for it takes no turn."""

    def close(self) -> None:
        """Stops the sampling of answers that nobody waits for."""
        for attempt in self._attempts:
            if not attempt.task.cancel() and not attempt.task.cancelled():
                attempt.task.exception()  # marks it as seen

    def _note_refusal(self, request: ChatRequest, error: ApiError) -> None:
        self.last_refusal = error
        if self.engine_error:
            self._is_over.set()
        if not self.limit_reached:
            return
        now, size = time.monotonic(), len(repr(request.messages))
        since, refused_size = self._refused_at_limit or (now, size)
        if self.limit_reached is StopReason.CONTEXT and size < refused_size:  # it is trimming, and may yet fit
            since, refused_size = now, size
        self._refused_at_limit = (since, refused_size)
        is_out_of_turns = self.limit_reached is StopReason.TURNS
        if now - since >= INSISTING_SECONDS or (is_out_of_turns and self.ends_with_its_turns):
            self.has_insisted_on_a_turn = is_out_of_turns
            self._is_over.set()

    def _attempt_to_reuse(self, request: ChatRequest, is_retry: bool) -> _Attempt | None:
        equal = [attempt for attempt in self._attempts if attempt.request == request]
        for attempt in equal:
            if not attempt.was_delivered and not attempt.clients:
                return attempt
        return equal[-1] if equal and is_retry else None

    async def _exchange(self, request: ChatRequest, listener: Listener | None) -> list[Exchange]:
        turns = self._settings.turns
        if self._turns_taken >= turns:
            self.limit_reached = StopReason.TURNS
            raise ApiError(f"this episode has had its {turns} turns (--rollout.turns)", code="out_of_turns")

        self.limit_reached = None
        self._turns_taken += 1
        try:
            return await self._answer(request, listener)
        except ApiError:
            self._turns_taken -= 1  # a refused request is no turn
            raise

    @abstractmethod
    async def _answer(self, request: ChatRequest, listener: Listener | None) -> list[Exchange]:
        """Asks the model for the request's replies. Raises ApiError, having noted a full context or a failed engine."""


class PolicySession(AgentSession):
    """The answers come as tokens, and keep their ids."""

    def __init__(self, source: TokenSource) -> None:
        super().__init__(source.framing.limits)
        self._source = source
        self._chat = source.framing.chat
        self._seed = source.framing.seed
        self._thinking = source.framing.thinking
        self._prompts: Counter[bytes] = Counter()  # how often each was sampled from, by its digest

    def count_tokens(self, request: ChatRequest) -> int:
        prompt, _ = self._prompt_and_parent(_without_keys(request))
        return len(prompt.ids)

    def _prompt_and_parent(self, request: ChatRequest) -> tuple[Prompt, Exchange | None]:
        parent = find_parent(self.exchanges, request)
        prompt = continued_prompt(self._chat, request, parent, self._thinking) if parent else None
        if prompt is None:
            return build_prompt(self._chat, request, self._thinking), None
        return prompt, parent

    async def _answer(self, request: ChatRequest, listener: Listener | None) -> list[Exchange]:
        prompt, parent = self._prompt_and_parent(request)
        if self.exchanges and not parent and not self.difference:
            self.difference = first_difference(self.exchanges[-1], request)
        try:
            room = prompt.room(request, self._settings.max_new_tokens, self._settings.max_tokens)
        except ContextFull:
            self.limit_reached = StopReason.CONTEXT
            raise

        grammar = build_grammar(self._chat, request, prompt)

        async def sample(index: int) -> Answer:
            repeat, digest = self._digest(prompt.ids)
            seed = int.from_bytes(digest[:4]) >> 1
            reader = ReplyReader(self._chat, request, prompt, digest[4:16].hex(), index, listener)
            extras = Extras(grammar, request.top_logprobs or 0, reader.on_progress if listener else None)
            turn = await self._source.write(prompt.ids, room, seed, request.messages, shown_tools(request), extras)
            return reader.finish(dataclasses.replace(turn, repeat=repeat), grammar)

        try:
            answers = await all_or_first_error(map(sample, range(request.replies)))
        except Exception as error:
            self.engine_error = error
            raise ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from error

        if parent:  # so that memory holds a long conversation's messages once
            shared = parent.request.messages
            request = dataclasses.replace(request, messages=shared + request.messages[len(shared) :])
        return [Exchange(request, answer, parent) for answer in answers]

    def _digest(self, prompt_ids: tuple[int, ...]) -> tuple[int, bytes]:
        """How often the prompt was sampled from before, and what gives this turn its seed and its id.

        Those so don't depend on the order in which parallel requests arrive.
        """
        prompt_digest = hashlib.sha256(repr(prompt_ids).encode()).digest()
        self._prompts[prompt_digest] += 1
        count = self._prompts[prompt_digest]
        return count - 1, hashlib.sha256(f"{self._seed}/{count}".encode() + prompt_digest).digest()
