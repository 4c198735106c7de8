"""Plays a logged conversation with a model in the assistant's place."""

import dataclasses
import re
from collections.abc import Sequence
from decimal import Decimal

from agentrl.config.settings import RolloutSettings
from agentrl.data.gold import expected_calls
from agentrl.data.turns import RecordedCall, RecordedTurn, is_replayed, recorded_turns, required_calls
from agentrl.environment import Step, Tool
from agentrl.episode import Call, Message, Reply, Task
from agentrl.rollout.rewards.numbers import numbers_in
from agentrl.system.files import strict_json
from agentrl.tools.calls import no_handler, offered_tools, run_calls
from agentrl.tools.effects import LoadedTool
from agentrl.tools.in_process import AnyTool

_PHRASE = re.compile(r"\D{3,60}")  # a value that a reply can quote. One with digits counts by its numbers.


class LogReplay:
    """The user and the tools of a logged conversation, for an environment's `step` and `succeeded`.

    The user's next message is given once the model has done what the recorded assistant did in that turn. Otherwise
    it would not fit, and the episode ends. A call runs if one of `tools` has its name, and else gets its recorded
    result. One that has none ends the episode.
    """

    def __init__(self, task: Task, tools: Sequence[AnyTool] = ()) -> None:
        self.tools: Sequence[Tool] = offered_tools(task, tools)
        self._task = task
        self._live = {tool.name for tool in self.tools if tool.run is not no_handler}
        self._harmless = self._live & {tool.name for tool in tools if isinstance(tool, LoadedTool) and tool.read_only}
        self._turns = recorded_turns(task.extra["continuation"])
        self._has_gold = bool(required_calls(self._turns))
        self._shown = numbers_in(" ".join(message["content"] for message in task.messages))
        self._asked = task.messages[-1]["content"]
        self._has_strayed = False
        self._is_complete = False
        self._begin_turn()

    @staticmethod
    def fits(task: Task) -> bool:
        """Whether the task is a logged conversation."""
        return is_replayed(task)

    def succeeded(self) -> bool | None:
        """Whether the model has done all turns. None if the log has no call, and so nothing to check."""
        return self._is_complete if self._has_gold else None

    async def step(self, reply: Reply) -> Step:
        if not reply.calls:
            self._has_strayed |= self._is_due(self._open) or not self._says_enough(reply.content)
            return self._end_turn([])

        matched = self._take(reply.calls)
        results = await self._results(reply.calls, matched)
        if results is None:
            is_last_reply = self._turn.message is None and not self._turns and not self._is_due(self._open)
            self._is_complete = is_last_reply and not self._has_strayed
            return Step(done=True)
        self._shown |= numbers_in(" ".join(result["content"] for result in results))
        self._answered += [(matched[index], results[index]["content"]) for index in sorted(matched)]
        if self._turn.message is None and not self._is_due(self._open):
            return self._end_turn(results)
        return Step(results)

    def _begin_turn(self) -> None:
        self._turn: RecordedTurn = self._turns.pop(0)
        self._open = list(self._turn.calls)  # that the model has not made
        self._answered: list[tuple[RecordedCall, str]] = []  # with the results that it got

    def _end_turn(self, results: list[Message]) -> Step:
        if self._has_strayed or not self._turns:
            self._is_complete = not self._has_strayed
            return Step(results, done=True)
        following = self._turn.following
        self._asked = " ".join(message["content"] for message in following)
        self._shown |= numbers_in(self._asked)
        self._begin_turn()
        return Step([*results, *following])

    @staticmethod
    def _is_due(calls: Sequence[RecordedCall]) -> bool:
        return any(recorded.is_required for recorded in calls)

    def _take(self, calls: Sequence[Call]) -> dict[int, RecordedCall]:
        """By the index of each call, the open one that it is. Of equal ones that is the first which is required."""
        schemas = [tool.schema() for tool in self.tools]
        matched = {}
        for index, call in enumerate(calls):
            candidates = sorted((each for each in self._open if each.call.name == call.name), key=_mistakes_last)
            wanted = dataclasses.replace(self._task, calls=tuple(each.call for each in candidates), extra={})
            for recorded, expected in zip(candidates, expected_calls(wanted, schemas), strict=True):
                if expected.met_by(call):
                    matched[index] = recorded
                    self._open.remove(recorded)
                    break
        extra = {call.name for index, call in enumerate(calls) if index not in matched}
        self._has_strayed |= not extra <= self._harmless
        return matched

    async def _results(self, calls: Sequence[Call], matched: dict[int, RecordedCall]) -> list[Message] | None:
        """None, and nothing is run, unless every call can be answered.

        A recorded result is true only of the state in which it was recorded: after the calls before it, and no others.
        """
        first_due = min((each.stage for each in self._open if each.is_required), default=None)
        results: dict[int, Message] = {}
        for index, call in enumerate(calls):
            if call.name in self._live or (call.error and self._live):
                continue
            recorded = matched.get(index)
            if recorded and first_due is not None and recorded.stage > first_due:
                self._has_strayed = True
            if recorded is None or recorded.result is None or self._has_strayed:
                return None
            results[index] = {"role": "tool", "name": call.name, "content": recorded.result}

        live = [index for index in range(len(calls)) if index not in results]
        results |= zip(live, await run_calls([calls[index] for index in live], self.tools), strict=True)
        return [results[index] for index in range(len(calls))]

    def _says_enough(self, text: str) -> bool:
        """Whether it tells most of what the recorded message took from the turn's results, and makes up less.

        A result that a live tool has given otherwise is not looked at.
        """
        if not text.strip():
            return False
        recorded = self._turn.message or ""
        results = [result for each, result in self._answered if result == each.result and each.is_required]
        known = f"{self._asked} {[each.call.arguments for each in self._turn.calls]}"
        numbers = (numbers_in(recorded) & numbers_in(" ".join(results))) - numbers_in(known)
        phrases = {text.casefold() for result in results for text in _texts_in(result) if _PHRASE.fullmatch(text)}
        phrases = {phrase for phrase in phrases if _has(recorded, phrase) and not _has(known, phrase)}
        if not numbers and not phrases:
            return True

        said: set[Decimal] = numbers_in(text)
        stated = len(numbers & said) + sum(_has(text, phrase) for phrase in phrases)
        made_up = said - self._shown - numbers_in(recorded)
        return 2 * stated > len(numbers) + len(phrases) and len(made_up) < stated


def limits_for(task: Task, limits: RolloutSettings) -> RolloutSettings:
    """Wide enough for a model to do what the log shows, one call at a time, and to see each result whole."""
    if not is_replayed(task):
        return limits
    turns = recorded_turns(task.extra["continuation"])
    replies = sum(len(turn.calls) + 1 for turn in turns)
    longest = max(len(message["content"]) for message in task.extra["continuation"])
    return dataclasses.replace(
        limits, turns=limits.turns + replies, observation_chars=max(limits.observation_chars, longest)
    )


def _mistakes_last(recorded: RecordedCall) -> bool:
    return not recorded.is_required


def _has(text: str, phrase: str) -> bool:
    text = text.casefold()
    return phrase in text and re.search(rf"(?<![a-z]){re.escape(phrase)}(?![a-z])", text) is not None


def _texts_in(result: str) -> list[str]:
    """The texts in a result that is JSON, or else the result itself."""
    try:
        values = strict_json.scalars_in(strict_json.loads(result))
    except ValueError:
        values = [result]
    return [value.strip() for value in values if isinstance(value, str)]
