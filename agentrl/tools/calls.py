"""From a reply's calls to the messages that answer them."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from agentrl.environment import Tool
from agentrl.episode import Call, Json, Message, Task
from agentrl.errors import InputError, RunError, suggest
from agentrl.system.files import strict_json
from agentrl.tools.effects import LoadedTool
from agentrl.tools.in_process import AnyTool, as_tools
from agentrl.tools.schemas import call_error
from agentrl.tools.state import tools_may_run
from agentrl.tools.validation import has_patterns

REPLAY_KEY = "replay"  # in a row: it is a logged conversation
INFERRED_KEY = "inferred"  # in a row's schema: it was guessed from calls


async def observe(call: Call, tools: Sequence[Tool]) -> Any:
    """Check one call and run it. Returns what the model sees: the result as a JSON value, or {"error": ...}."""
    matching = [tool for tool in tools if tool.name == call.name]
    schemas = [tool.schema() for tool in matching]
    if any(has_patterns(tool.parameters) for tool in matching):  # other episodes must not wait for a slow one
        reason = await asyncio.to_thread(call_error, call, schemas)
    else:
        reason = call_error(call, schemas)
    if reason:
        return {"error": reason}
    if not tools_may_run.get():
        return "ok"

    try:
        result = await matching[0].run(call.arguments)
        return strict_json.loads(strict_json.dumps(result))
    except RunError:  # our machinery failed, not the tool: the model must not be scored on it
        raise
    except Exception as error:
        message = str(error) or type(error).__name__
        return {"error": message.encode(errors="replace").decode()}  # a lone surrogate can't be tokenized


async def run_calls(calls: Sequence[Call], tools: Sequence[AnyTool]) -> list[Message]:
    """Check and run the calls side by side. Returns one tool message for each, in call order.

    `tools` may hold `@tool` functions, which then run in this process.
    """
    ready = as_tools(tools)
    results = await asyncio.gather(*(observe(call, ready) for call in calls))

    messages = []
    for call, result in zip(calls, results, strict=True):
        content = result if isinstance(result, str) else strict_json.dumps(result)
        messages.append({"role": "tool", "name": call.name, "content": content})
    return messages


async def no_handler(arguments: Any) -> Any:
    """The `run` of a tool that has only a schema."""
    raise LookupError("this tool has no handler")


def offered_tools(task: Task, tools: Sequence[AnyTool]) -> Sequence[Tool]:
    """The tools that the model is offered for a task. By default, all of `tools`.

    A task may list names, which pick from `tools`, and schemas of its own, which are run by the tool of the same name.
    """
    if task.tools is None:
        return as_tools(tools)
    loaded = {tool.name: tool for tool in as_tools(tools)}
    if task.extra.get(REPLAY_KEY) is True:  # a log's get_current_weather is not ours, which would make up its results
        loaded = {name: tool for name, tool in loaded.items() if not (isinstance(tool, LoadedTool) and tool.is_builtin)}
    return [_resolve_tool(entry, loaded) for entry in task.tools]


def _resolve_tool(entry: Json | str, loaded: Mapping[str, Tool]) -> Tool:
    if isinstance(entry, str):
        if entry not in loaded:
            raise InputError(f"it asks for the tool {entry}, which is not loaded.{suggest(entry, loaded)}")
        return loaded[entry]

    function = entry["function"]
    name = function["name"]
    if function.get(INFERRED_KEY) and name in loaded:
        return loaded[name]
    run = loaded[name].run if name in loaded else no_handler
    return Tool(name, function.get("description", ""), function.get("parameters", {}), run)
