"""A recorded conversation as a task: the model is to give one of its replies.

The conversation is cut before that reply. What comes before is the prompt, and the rest is the `continuation`.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence

from agentrl.data.reply_text import has_call_text
from agentrl.episode import Call, Json, Message, Reply, Task


def conversation_row(messages: Sequence[Message], cut: int | None = None) -> Json:
    """The native row that asks for the reply at index `cut`. It keeps the continuation, for the warm start.

    By default that is the last reply with calls, or else the last reply. One with a weight of 0 is never asked for.
    """
    if cut is None:
        messages = merge_replies(messages)
    messages = match_tool_results(messages)

    replies = _reply_indices(messages)
    if not replies:
        return _row_without_trained_reply(messages)

    if cut is None:
        replies_with_calls = [index for index in replies if "tool_calls" in messages[index]]
        cut = max(replies_with_calls or replies)
    row = _row_for_reply(messages, cut)
    return row | {"continuation": list(messages[len(row["messages"]) :])}


def recorded_conversation(task: Task) -> list[Message]:
    """The whole conversation of a task that was cut from one, if it has a reply to learn. Otherwise empty."""
    continuation = task.extra.get("continuation")
    if not continuation or has_only_context(task):
        return []
    return merge_replies([*task.messages, *continuation])


def has_only_context(task: Task) -> bool:
    """Whether the task is a recorded conversation in which every reply has a weight of 0."""
    continuation = task.extra.get("continuation")
    return bool(continuation) and not any(map(is_trained, [*task.messages[1:], *task.extra["continuation"]]))


def turn_rows(task: Task, row: Json) -> list[Json]:
    """A row for each reply of the task's conversation. `row` is the task's own, which any other task keeps."""
    messages = recorded_conversation(task)
    replies = _reply_indices(messages)
    if not replies:
        return [row]

    shared_fields = {key: value for key, value in row.items() if key != "continuation"}
    rows = []
    for turn, index in enumerate(replies, 1):
        turn_row = shared_fields | _row_for_reply(messages, index)
        if index != replies[-1]:  # only the last reply states the conversation's answer
            turn_row.pop("answers", None)
            turn_row.pop("answer", None)
        turn_row["id"] = f"{task.id}/{turn}"
        turn_row["reply"] = messages[index]["content"]
        rows.append(turn_row)
    return rows


def reply_of(message: Message) -> Reply:
    """An assistant's message as a `Reply`."""
    calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))
    return Reply(message["content"], calls, message.get("reasoning_content") or None)


def is_trained(message: Message) -> bool:
    """Whether the message is a reply to learn from, and not only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def has_tool_calls(messages: Iterable[Message]) -> bool:
    """Whether any of the messages makes a call."""
    return any("tool_calls" in message for message in messages)


def merge_replies(messages: Sequence[Message]) -> list[Message]:
    """The conversation with replies that follow each other merged into one turn, unless their weights differ."""
    merged: list[Message] = []
    for message in messages:
        follows_reply = merged and message["role"] == "assistant" and merged[-1]["role"] == "assistant"
        if follows_reply and is_trained(message) == is_trained(merged[-1]):
            merged[-1] = _merge_two_replies(merged[-1], message)
        else:
            merged.append(message)
    return merged


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Templates refuse or drop a second system message. So those at the start are joined.

    A later one becomes the user's words where it stands. Moved to the start, it would change every earlier prompt.
    """
    merged: list[Message] = []
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        if role != "system":
            merged += run
            continue
        texts = [message["content"] for message in run]
        if not merged:
            merged.append({"role": "system", "content": _paragraphs(texts)})
        elif merged[-1]["role"] == "user":
            merged[-1] = {"role": "user", "content": _paragraphs([merged[-1]["content"], *texts])}
        elif any(texts):
            merged.append({"role": "user", "content": _paragraphs(texts)})
    return merged


def _paragraphs(texts: Sequence[str]) -> str:
    return "\n\n".join(text for text in texts if text)


def name_tool_results(messages: Sequence[Message]) -> None:
    """Gives each tool result the name of its tool, in place, since some templates show it."""
    for place, (_, call) in _answered_calls(messages).items():
        messages[place].setdefault("name", call["function"]["name"])


def match_tool_results(messages: Sequence[Message]) -> list[Message]:
    """The conversation with each turn's results named, and in the order of its calls.

    Most templates show no ids, so only its place or its name tells whose a result is.
    """
    name_tool_results(messages)
    answered = _answered_calls(messages)
    ordered = list(messages)
    for place, source in zip(answered, sorted(answered, key=lambda place: answered[place][0]), strict=True):
        ordered[place] = messages[source]
    return ordered


def _answered_calls(messages: Sequence[Message]) -> dict[int, tuple[int, Json]]:
    """By the index of each result: its call's number among all the conversation's calls, and that call.

    Call ids repeat in real logs, so a result is matched only with the calls of the turn just before it.
    """
    answered = {}
    numbers = itertools.count()
    unanswered: dict[int, Json] = {}
    for place, message in enumerate(messages):
        if message["role"] != "tool":
            unanswered = {next(numbers): call for call in message.get("tool_calls", ())}
        elif unanswered:
            number = _find_call(message, unanswered)
            answered[place] = (number, unanswered.pop(number))
    return answered


def _find_call(result: Message, calls: Mapping[int, Json]) -> int:
    """The call that has the result's id, or else its tool's name, or else the first."""
    for index, call in calls.items():
        if call.get("id") is not None and call["id"] == result.get("tool_call_id"):
            return index
    for index, call in calls.items():
        if call["function"]["name"] == result.get("name"):
            return index
    return next(iter(calls))


def _merge_two_replies(first: Message, second: Message) -> Message:
    merged = dict(first)
    merged["content"] = f"{first['content']}\n{second['content']}".strip()
    calls = [*first.get("tool_calls", ()), *second.get("tool_calls", ())]
    if calls:
        merged["tool_calls"] = calls
    if second.get("reasoning_content"):
        merged["reasoning_content"] = f"{first.get('reasoning_content') or ''}\n{second['reasoning_content']}".strip()
    return merged


def _reply_indices(messages: Sequence[Message]) -> list[int]:
    """Where the replies to learn from stand. One that opens the conversation is left out, since it has no prompt."""
    return [index for index in range(1, len(messages)) if is_trained(messages[index])]


def _row_without_trained_reply(messages: Sequence[Message]) -> Json:
    """It asks for a reply in place of the first untrained one, and knows no right one."""
    for index in range(1, len(messages)):
        if messages[index]["role"] == "assistant":
            return {"messages": list(messages[:index]), "continuation": list(messages[index:])}
    return {"messages": list(messages)}


def _row_for_reply(messages: Sequence[Message], index: int) -> Json:
    reply = messages[index]
    calls: list[Json] | None = [call["function"] for call in reply.get("tool_calls", ())]
    if has_call_text(reply["content"]):
        calls = None  # it makes a call that can't be read, so the right ones are unknown

    while index > 1 and messages[index - 1]["role"] == "assistant":  # a prompt can't end with an untrained reply
        index -= 1
    return {"messages": list(messages[:index]), "calls": calls, "single_turn": True}
