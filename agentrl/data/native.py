"""The native task row, to which every other format is rewritten.

    {"id": ..., "messages": [...], "tools": [...], "calls": [...], "answers": [...]}

Only "messages" is required, and other keys go to `Task.extra`. The readers raise a ValueError that names the field.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from agentrl.episode import Call, Json, Message, Task
from agentrl.system.files import strict_json
from agentrl.tools.schemas import listed_tools, read_schema

Item = TypeVar("Item")

ROLES = ("system", "user", "assistant", "tool")
# In an exported row: the other keys of the task that was played. They stand apart, so that none of them is taken for a
# part of the row's layout, here or by another trainer.
TASK_KEYS_KEY = "task_keys"
SPLIT_KEY = "split_key"  # rows that share it are held out together
_TASK_KEYS = ("id", "messages", "tools", "calls", "answers")


def task_from_row(row: Any, default_id: str, env: str = "", check_tools: bool = True) -> Task:
    """Checks a native row, and makes its task. The tools of a stored one were checked by the release that wrote it."""
    messages = read_list(row, "messages", read_message) if isinstance(row, dict) else None
    if not messages:
        raise ValueError('a row is an object with "messages", a list that is not empty')
    if messages[-1]["role"] == "assistant":
        raise ValueError("messages end with the assistant's, so the model has nothing to reply to")
    tools = None
    if row.get("tools") is not None:
        listed = listed_tools(list(read_list(row, "tools", lambda tool: tool) or ()))
        tools = read_list({"tools": listed}, "tools", lambda tool: _read_tool(tool, check_tools))

    extra = {key: value for key, value in row.items() if key not in _TASK_KEYS}
    if "continuation" in extra:
        extra["continuation"] = list(read_list(row, "continuation", read_message) or ())

    return Task(
        id=default_id if row.get("id") is None else str(row["id"]),
        messages=messages,
        tools=tools,
        calls=read_list(row, "calls", read_call),
        answers=read_list(row, "answers", read_answer) or (),
        extra=extra,
        env=env,
    )


def task_to_row(task: Task) -> Json:
    """The native row that `task_from_row` reads back as this task."""
    row: Json = {"id": task.id, "messages": list(task.messages)}
    if task.tools is not None:
        row["tools"] = list(task.tools)
    if task.calls is not None:
        row["calls"] = [call_to_json(call) for call in task.calls]
    if task.answers:
        row["answers"] = list(task.answers)
    row.update(task.extra)
    return row


def read_list(row: Json, key: str, read: Callable[[Any], Item]) -> tuple[Item, ...] | None:
    """The list under `key`, with `read` applied to each item. None if there is none. It may stand in a JSON string."""
    values = row.get(key)
    if values is None:
        return None

    if isinstance(values, str) and values.lstrip().startswith("["):
        try:
            values = strict_json.loads(values)
        except ValueError as error:
            raise ValueError(f"{key}: not valid JSON: {error}") from None
    if not isinstance(values, list | tuple):
        raise ValueError(f"{key} must be a list")

    result = []
    for index, value in enumerate(values):
        try:
            result.append(read(value))
        except ValueError as error:
            raise ValueError(f"{key}[{index}]: {error}") from None
    return tuple(result)


def read_message(message: Any) -> Message:
    """Checks a message in OpenAI's format, and normalises it in place: text as a string, arguments as objects."""
    role = message.get("role") if isinstance(message, dict) else None
    if role == "developer":  # OpenAI's newer name
        message["role"] = "system"
    elif role == "function":  # OpenAI's older name
        message["role"] = "tool"
    elif role not in ROLES:
        raise ValueError(f'a message is an object whose "role" is one of {", ".join(ROLES)}')

    if message.get("function_call"):  # OpenAI's older form
        message["tool_calls"] = [message.pop("function_call")]
    calls = read_list(message, "tool_calls", _read_tool_call) if message.get("tool_calls") else None
    if calls:
        message["content"] = message.get("content") or ""
        message["tool_calls"] = list(calls)
    else:
        message.pop("tool_calls", None)

    if not isinstance(message.get("content"), str):
        raise ValueError('"content" must be a string')
    return message


def read_call(value: Any) -> Call:
    """A call from {"name": ..., "arguments": ...}, which may stand under "function", as OpenAI has it."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a call is an object with a "name" and "arguments"')

    if function.get("type") == "tool_call" and "args" in function:  # LangChain's
        function = {"name": function["name"], "arguments": function["args"]}
    if "arguments" not in function:
        unknown_keys = function.keys() - {"name", "id", "type"}
        if unknown_keys:
            raise ValueError(f'a call has "arguments", not "{min(unknown_keys)}"')

    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        try:
            arguments = strict_json.loads(arguments or "{}")
        except ValueError as error:
            raise ValueError(f'a call\'s "arguments" are not valid JSON: {error}') from None
    if not isinstance(arguments, dict):
        raise ValueError('"arguments" must be an object')
    return Call(function["name"], arguments)


def call_to_json(call: Call) -> Json:
    """The call as {"name": ..., "arguments": ...}, with its "error" if it has one."""
    value: Json = {"name": call.name, "arguments": call.arguments}
    if call.error:
        value["error"] = call.error
    return value


def _read_tool_call(value: Any) -> Json:
    """An entry of a message's "tool_calls". One in OpenAI's form keeps its other keys, such as "id"."""
    function = call_to_json(read_call(value))
    if "function" in value:
        return {**value, "function": function}
    if value.get("type") == "tool_call" and "id" in value:
        return {"id": value["id"], "type": "function", "function": function}
    return {"type": "function", "function": function}


def _read_tool(tool: Any, check: bool) -> Json | str:
    """A tool's name, or its schema."""
    return tool if isinstance(tool, str) else read_schema(tool, check)


def read_answer(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float) or not str(value).strip():
        raise ValueError("an answer is a number or a string that is not empty")
    return str(value)
