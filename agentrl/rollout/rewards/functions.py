"""Calls one reward term on a batch of episodes, so that a failure costs only the episodes that cause it."""

import asyncio
import inspect
import logging
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from agentrl.episode import Episode
from agentrl.errors import Failure, InputError, brief, user_traceback
from agentrl.system.timeouts.faults import CallFault, CallTimeout
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.system.timeouts.ticks import ticks

log = logging.getLogger(__name__)

QUICK_SECONDS = 0.1  # calls that are quicker than this are made one after another
MAX_THREADS = 64
_NOT_A_LIST = "it must return a list, with a score for each episode."

Parts = dict[str, float]  # an episode's score by name. A plain number has one part, which is named as the term.
Outcome = Parts | Exception


class Grade(NamedTuple):
    """What one term makes of one episode. Without parts, the term does not apply to it."""

    parts: Parts
    reason: str | None = None


@runtime_checkable
class Term(Protocol):
    """One summand of the reward: a function, a reward model or a judge."""

    name: str

    @property
    def may_have_parts(self) -> bool:
        """Whether a score may come under other names than the term's."""

    async def grade(self, episodes: Sequence[Episode]) -> list[Grade | Failure]:
        """For each episode its grade, or why it has none. A failure never counts as a score of 0."""


class FunctionTerm:
    """A reward function under its name. If its parameter is named `episode`, it takes one at a time, or else a batch.

    A user's function runs under `timeout`. Our own have None, and are simply called.
    """

    def __init__(self, name: str, function: Callable[..., Any], timeout: float | None) -> None:
        self.name = name
        self._function = function
        self._timeout = timeout
        self._signature = inspect.signature(function)
        self._takes_one = list(self._signature.parameters)[:1] == ["episode"]
        self._is_async = inspect.iscoroutinefunction(function)
        if not _takes_episodes(self._signature):
            raise InputError(
                f"the reward {name}{self._signature} must take one argument. Write `def {name}(episode)`, and read "
                "episode.answer for the reply and episode.task for the row. `(episodes)` takes a list."
            )

    @property
    def may_have_parts(self) -> bool:
        """Whether it may return a dict: it is the user's, and its annotation does not promise plain numbers."""
        annotation = self._signature.return_annotation
        if self._timeout is None:
            return False
        words = set(re.findall(r"\w+", inspect.formatannotation(annotation)))
        return not words <= {"float", "int", "bool", "None", "Optional", "list", "Sequence", "collections", "abc"}

    async def grade(self, episodes: Sequence[Episode]) -> list[Grade | Failure]:
        if self._takes_one:
            outcomes = await self._score_singly(episodes)
        else:
            outcomes = await self._score_together(episodes)

        results: list[Grade | Failure] = []
        for episode, outcome in zip(episodes, outcomes, strict=True):
            results.append(self._failure(episode, outcome) if isinstance(outcome, Exception) else Grade(outcome))
        return results

    async def _score_singly(self, episodes: Sequence[Episode]) -> list[Outcome]:
        outcomes = await self._side_by_side(episodes)
        for index, outcome in enumerate(outcomes):
            if _is_worth_retrying(outcome):  # alone, in case the function can't run beside itself
                outcomes[index] = await self._score_one(episodes[index])
        return outcomes

    async def _score_together(self, episodes: Sequence[Episode]) -> list[Outcome]:
        scores = await self._score_batch(episodes)
        if _is_worth_retrying(scores):
            scores = await self._score_batch(episodes)
        if not isinstance(scores, Exception):
            return list(scores)
        if len(episodes) == 1:
            return [scores]

        # Batches of one show which episodes it fails on. The rest go together again, since it may compare them.
        outcomes = await self._side_by_side(episodes)
        sound = [index for index, outcome in enumerate(outcomes) if not isinstance(outcome, Exception)]
        if len(sound) > 1:
            scores = await self._score_batch([episodes[index] for index in sound])
            if isinstance(scores, Exception):
                log.warning("The reward %s failed on a batch, so each episode was scored alone.", self.name)
            else:
                for index, score in zip(sound, scores, strict=True):
                    outcomes[index] = score
        return outcomes

    async def _side_by_side(self, episodes: Sequence[Episode]) -> list[Outcome]:
        """Scores each episode by a call of its own.

        Sync calls are made in order for as long as they are quick, which keeps a function that draws random numbers
        repeatable. Once one is slow, the rest overlap.
        """
        if self._timeout is None:
            return [await self._score_one(episode) for episode in episodes]
        if self._is_async:
            return await asyncio.gather(*(self._score_one(episode) for episode in episodes))

        threads = asyncio.Semaphore(MAX_THREADS)

        async def score(episode: Episode) -> Outcome:
            async with threads:
                return await self._score_one(episode)

        calls: list[Awaitable[Outcome]] = []
        all_quick = True
        for episode in episodes:
            call = asyncio.create_task(score(episode))
            calls.append(call)
            if all_quick:
                for tick in ticks(QUICK_SECONDS):
                    if not call.done():
                        await asyncio.wait([call], timeout=tick)
                all_quick = call.done()
        return await asyncio.gather(*calls)

    async def _score_one(self, episode: Episode) -> Outcome:
        if not self._takes_one:
            scores = await self._score_batch([episode])
            return scores if isinstance(scores, Exception) else scores[0]
        try:
            return self._parts(await self._call(episode))
        except Exception as error:
            return error

    async def _score_batch(self, episodes: Sequence[Episode]) -> list[Parts] | Exception:
        try:
            scores = await self._call(episodes)
            parts = (
                []
                if isinstance(scores, Mapping) or not isinstance(scores, Iterable)
                else [self._parts(score) for score in scores]
            )
            if len(parts) != len(episodes):
                raise ValueError(_NOT_A_LIST)
            return parts
        except Exception as error:
            return error

    async def _call(self, argument: Episode | Sequence[Episode]) -> Any:
        if self._timeout is None:
            return self._function(argument)

        supervisor = Supervisor(self._timeout)
        try:
            return await supervisor.call(f"the reward {self.name}", self._function, argument)
        finally:
            supervisor.stop()

    def _parts(self, score: Any) -> Parts:
        named = score if isinstance(score, Mapping) else {self.name: score}
        parts = {}
        for name, value in named.items():
            if value is None:
                continue
            if not isinstance(name, str) or not math.isfinite(float(value)):
                raise ValueError("a score is a finite number, None, or a dict of those by name")
            parts[name] = float(value)
        return parts

    def _failure(self, episode: Episode, error: Exception) -> Failure:
        if isinstance(error, CallFault):
            return Failure(episode.task.id, str(error))
        reason = f"the reward {self.name} failed: {brief(error)}"
        if not self._takes_one and ("'list' object" in str(error) or _NOT_A_LIST in str(error)):
            reason += ' To get one episode at a time, name the parameter "episode".'
        return Failure(episode.task.id, reason, user_traceback(error))


def _takes_episodes(signature: inspect.Signature) -> bool:
    """TRL's `(completions, **kwargs)` would take them too, and score them as if they were texts."""
    try:
        signature.bind("episodes")
    except TypeError:
        return False
    first, *others = signature.parameters
    return not others or first not in ("completions", "prompts")


def _is_worth_retrying(outcome: object) -> bool:
    """A call that has used up its time gets no more."""
    return isinstance(outcome, Exception) and not isinstance(outcome, CallTimeout)
