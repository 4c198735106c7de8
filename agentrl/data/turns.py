"""A logged conversation as a task of several turns. A turn is all that the assistant did after a user's message."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from agentrl.data.conversations import is_trained, match_tool_results, merge_replies, reply_of
from agentrl.episode import Call, Json, Message, Task
from agentrl.tools.calls import REPLAY_KEY
from agentrl.tools.results import reported_error

_PROSE_WORDS = 12


class RecordedCall(NamedTuple):
    call: Call
    result: str | None  # None if the log ends before it
    stage: int  # which of its turn's replies made it
    is_required: bool  # False for a mistake, and for a note to a tool such as `think`, which answers nothing


@dataclass
class RecordedTurn:
    """Its calls, the message that closed it, and what the user said next."""

    calls: list[RecordedCall] = field(default_factory=list)
    message: str | None = None  # None if it ended with its calls
    following: list[Message] = field(default_factory=list)


def is_replayed(task: Task) -> bool:
    """Whether the task is played against its recorded conversation."""
    extra = task.extra
    return extra.get(REPLAY_KEY) is True and bool(extra.get("continuation")) and not extra.get("single_turn")


def replayed_row(messages: Sequence[Message]) -> Json:
    """The native row that starts before the first reply to learn, and asks for all the calls from there on."""
    messages = match_tool_results(merge_replies(messages))
    replies = [index for index in range(1, len(messages)) if is_trained(messages[index])]
    if not replies:
        raise ValueError(f'a row with "{REPLAY_KEY}" needs a reply of the assistant to a message')
    start = replies[0]
    while start > 1 and messages[start - 1]["role"] == "assistant":
        start -= 1
    continuation = _with_mistakes_untrained(messages[start:])
    while continuation[-1]["role"] == "user":
        continuation.pop()

    row: Json = {"messages": messages[:start], "continuation": continuation}
    calls = required_calls(recorded_turns(continuation))
    if calls:  # without any, "no call is right" would pay every text
        row["calls"] = [{"name": call.name, "arguments": call.arguments} for call in calls]
    return row


def recorded_turns(continuation: Sequence[Message]) -> list[RecordedTurn]:
    """They end at the first call without a result, since the log can't say how it would have gone on."""
    turns = [RecordedTurn()]
    for index, message in enumerate(continuation):
        if message["role"] in ("user", "system"):
            turns[-1].following.append(message)
        if message["role"] != "assistant":
            continue
        if turns[-1].following:
            turns.append(RecordedTurn())

        calls = reply_of(message).calls
        results = _results_after(continuation, index)
        is_answered = len(results) == len(calls)
        for number, call in enumerate(calls):
            result = results[number] if is_answered else None
            is_thought = result == "" and bool(call.arguments) and all(map(_is_prose, call.arguments.values()))
            turns[-1].calls.append(RecordedCall(call, result, index, is_trained(message) and not is_thought))
        turns[-1].message = None if calls else message["content"]
        if calls and not is_answered:
            break
    return turns


def required_calls(turns: Sequence[RecordedTurn]) -> list[Call]:
    return [recorded.call for turn in turns for recorded in turn.calls if recorded.is_required]


def calls_due(task: Task, messages: Sequence[Message]) -> int:
    """How many of the task's calls the user has asked for by the end of these messages, which are an episode's."""
    turns = recorded_turns(task.extra["continuation"])
    said = sum(message["role"] == "user" for message in messages) - _count_users(task.messages)
    reached = 1
    while reached < len(turns) and said > 0:
        said -= _count_users(turns[reached - 1].following)
        reached += 1
    return len(required_calls(turns[:reached]))


def asks_for_own_words(task: Task) -> bool:
    """Whether a right call has a long text that the recorded assistant has made up, and no other would repeat."""
    texts = [value for call in task.calls or () for value in call.arguments.values() if _is_prose(value)]
    messages = [*task.messages, *task.extra["continuation"]] if texts else []
    return any(all(text not in message["content"] for message in messages) for text in texts)


def _is_prose(value: object) -> bool:
    return isinstance(value, str) and len(value.split(maxsplit=_PROSE_WORDS)) >= _PROSE_WORDS


def _count_users(messages: Sequence[Message]) -> int:
    return sum(message["role"] == "user" for message in messages)


def _results_after(messages: Sequence[Message], index: int) -> list[str]:
    results = []
    while (index := index + 1) < len(messages) and messages[index]["role"] == "tool":
        results.append(messages[index]["content"])
    return results


def _with_mistakes_untrained(messages: Sequence[Message]) -> list[Message]:
    """A reply is a mistake if its calls gave only errors, and the same tools were called again within the turn."""
    marked = list(messages)
    called_later: set[str] = set()
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "user":
            called_later = set()
        names = {call["function"]["name"] for call in messages[index].get("tool_calls", ())}
        results = _results_after(messages, index) if names else []
        if results and all(map(reported_error, results)) and names <= called_later:
            marked[index] = messages[index] | {"weight": 0}
        called_later |= names
    return marked
