"""Functions as tools that run in this process, so that a closure sees what it has closed over."""

import asyncio
import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from agentrl.config.settings import ToolSettings
from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.system.cleanup import at_cleanup
from agentrl.system.timeouts.faults import CallTimeout
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.tools.functions import ToolHandler, to_json_value, typed_handler
from agentrl.tools.state import current_state

AnyTool = Tool | Callable[..., Any]


def as_tools(tools: Iterable[AnyTool], settings: ToolSettings | None = None) -> list[Tool]:
    """Raises InputError for a function that has no schema. With `settings`, all share its number of workers."""
    timeout = settings.timeout if settings else ToolSettings.timeout
    slots = asyncio.Semaphore(settings.workers) if settings else contextlib.nullcontext()

    def as_tool(function: Callable[..., Any]) -> Tool:
        handler = _handler_of(function)
        run = functools.partial(_call, handler, inspect.iscoroutinefunction(function), timeout, slots)
        return Tool(handler.function["name"], handler.function["description"], handler.function["parameters"], run)

    return [tool if isinstance(tool, Tool) else as_tool(tool) for tool in tools]


@functools.lru_cache(maxsize=256)  # an environment may pass its functions at every step
def _handler_of(function: Callable[..., Any]) -> ToolHandler:
    return typed_handler(function, "tools")


at_cleanup(_handler_of.cache_clear)


async def _call(
    handler: ToolHandler, is_async: bool, timeout: float, slots: AbstractAsyncContextManager[Any], arguments: Json
) -> Any:
    """As in a worker, the function gets copies, and a call that fails leaves the episode's state as it was."""
    arguments = copy.deepcopy(arguments)
    state = current_state()
    async with state.lock if handler.stateful else contextlib.nullcontext(), slots:
        if handler.stateful:
            arguments["state"] = own_state = copy.deepcopy(state.values)
        supervisor = Supervisor(timeout)
        try:
            name = f"the tool {handler.function['name']}"
            result = to_json_value(await supervisor.call(name, handler.run, arguments, on_loop=is_async))
        except CallTimeout:
            raise TimeoutError(f"timed out after {timeout:g} seconds") from None
        finally:
            supervisor.stop()

        if handler.stateful:
            values = to_json_value(own_state)
            state.values.clear()
            state.values.update(values)
    return result
