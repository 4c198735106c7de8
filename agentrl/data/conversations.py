"""A recorded conversation as a task: the model is to give one of its replies."""

from collections.abc import Sequence

from agentrl.episode import Call, Json, Message, Reply, Task


def reply_of(message: Message) -> Reply:
    calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", ()))
    return Reply(message["content"], calls, message.get("reasoning_content") or None)


def joined(messages: Sequence[Message]) -> list[Message]:
    """Replies that follow each other are one turn."""
    result: list[Message] = []
    for message in messages:
        if result and message["role"] == result[-1]["role"] == "assistant":
            last = result.pop()
            calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
            text = f"{last['content']}\n{message['content']}".strip()
            message = last | {"content": text} | ({"tool_calls": calls} if calls else {})
        result.append(message)
    return result


def name_results(messages: Sequence[Message]) -> None:
    """Some templates show a result under its tool's name. Ids repeat in real logs, so only the last turn's count."""
    waiting: list[Json] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))
        elif waiting:
            ids = [call.get("id") for call in waiting]
            call = waiting.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
            message.setdefault("name", call["function"]["name"])


def _row(messages: Sequence[Message], at: int) -> Json:
    calls = [call["function"] for call in messages[at].get("tool_calls", ())]
    return {"messages": list(messages[:at]), "calls": calls, "single_turn": True}


def conversation_row(messages: Sequence[Message], at: int | None = None) -> Json:
    """Cut before the last reply with calls, or else before the last reply. The rest is kept, for the warm start."""
    name_results(messages := messages if at else joined(messages))
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant" and i]
    if not replies:
        return {"messages": list(messages)}
    at = at or max(replies, key=lambda i: ("tool_calls" in messages[i], i))
    return _row(messages, at) | {"continuation": list(messages[at:])}


def recording(task: Task) -> list[Message]:
    """The whole conversation of a task that was cut from one. Empty for any other task."""
    return joined([*task.messages, *task.extra["continuation"]]) if task.extra.get("continuation") else []


def turn_rows(task: Task, row: Json) -> list[Json]:
    """A row for each reply of the task's conversation, or else its own row."""
    messages, rest = recording(task), {key: value for key, value in row.items() if key != "continuation"}
    replies = [i for i, m in enumerate(messages) if i and m["role"] == "assistant"]
    return [
        rest | _row(messages, at) | {"id": f"{task.id}/{turn}", "reply": messages[at]["content"]}
        for turn, at in enumerate(replies, 1)
    ] or [row]
