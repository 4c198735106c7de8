"""From a reply's calls to the messages that answer them."""

import asyncio
from collections.abc import Sequence
from typing import Any

from agentrl import strict_json
from agentrl.environment import Tool
from agentrl.episode import Call, Message, Task
from agentrl.errors import RunError
from agentrl.tooling.schemas import refusal


async def observe(call: Call, tools: Sequence[Tool]) -> Any:
    """The call's result as a JSON value, or {"error": ...}."""
    if reason := refusal(call, [tool.schema() for tool in tools]):
        return {"error": reason}
    try:
        result = await next(tool for tool in tools if tool.name == call.name).run(call.arguments)
        return strict_json.loads(strict_json.dumps(result))
    except RunError:  # our machinery, not the tool: the model must not be scored on it
        raise
    except Exception as error:
        return {"error": (str(error) or type(error).__name__).encode(errors="replace").decode()}


async def run_calls(calls: Sequence[Call], tools: Sequence[Tool]) -> list[Message]:
    """Check and run the calls side by side. Returns one tool message for each, in call order."""
    results = await asyncio.gather(*(observe(call, tools) for call in calls))
    return [
        {"role": "tool", "name": call.name, "content": result if isinstance(result, str) else strict_json.dumps(result)}
        for call, result in zip(calls, results, strict=True)
    ]


def offered_tools(task: Task, tools: Sequence[Tool]) -> Sequence[Tool]:
    """The task's own schemas, run by the tools of the same names. A task without any is offered all."""

    async def missing(arguments: Any) -> Any:
        raise LookupError("this tool has no handler")

    if task.tools is None:
        return tools
    runs = {tool.name: tool.run for tool in tools}
    functions = [schema["function"] for schema in task.tools]
    return [
        Tool(f["name"], f.get("description", ""), f.get("parameters", {}), runs.get(f["name"], missing))
        for f in functions
    ]
