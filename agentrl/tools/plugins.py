"""Turns every kind of plugin into a Tool."""

import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.config.settings import ToolSettings
from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files.reading import builtin_folder
from agentrl.tools.effects import LoadedTool, Reach, server_effects
from agentrl.tools.mcp_servers import McpCall, McpServer
from agentrl.tools.mocks import mock_handler
from agentrl.tools.pool import WorkerPool
from agentrl.tools.schemas import read_schema
from agentrl.tools.sources import ToolSource, find_sources


class _SourcedTool(NamedTuple):
    tool: Tool
    source: ToolSource


class _ToolOrigin(NamedTuple):
    name: str
    where: str


@contextlib.contextmanager
def open_tools(names: Sequence[str], settings: ToolSettings, ready: Sequence[Tool] = ()) -> Iterator[list[Tool]]:
    """Load tools for the length of a `with` block. Their processes end with it.

    Gives the built-in tools, those that `names` (the values of --tools) lead to, and the `ready` ones, in this order.
    """
    if settings.builtin:
        names = [str(builtin_folder("tools")), *names]
    sources = _distinct_sources(names)

    # The names in schema files are checked before any code runs.
    schema_sources = [source for source in sources if "function" in source]
    _require_unique_names([_ToolOrigin(source["function"]["name"], source["where"]) for source in schema_sources])

    with contextlib.ExitStack() as stack:
        loaded = _load_tools(sources, settings, stack)

        # The names of decorated functions and of MCP tools are known only once they are loaded.
        origins = [_ToolOrigin(entry.tool.name, entry.source["where"]) for entry in loaded]
        origins += [_ToolOrigin(tool.name, f"the tool {tool.name}") for tool in ready]
        _require_unique_names(origins)

        yield [entry.tool for entry in loaded] + list(ready)


def _distinct_sources(names: Sequence[str]) -> list[ToolSource]:
    """A source that several names lead to counts once."""
    sources = {}
    for name in names:
        for source in find_sources(name):
            sources[repr(source)] = source
    return list(sources.values())


def _require_unique_names(origins: Sequence[_ToolOrigin]) -> None:
    taken_by: dict[str, str] = {}
    for name, where in origins:
        if name in taken_by:
            message = f"{where}: the name {name} is taken by {taken_by[name]}"
            if taken_by[name].startswith(str(builtin_folder("tools"))):
                message += ". To go without the built-in tools, pass --tool.builtin false."
            raise InputError(message)
        taken_by[name] = where


def _load_tools(
    sources: Sequence[ToolSource], settings: ToolSettings, stack: contextlib.ExitStack
) -> list[_SourcedTool]:
    """The tools of all sources, in the sources' order. Their workers last as long as `stack`."""
    loaded = [_mock_tool(source) for source in sources if source["kind"] == "mock"]

    # All Python handlers share one pool.
    python_sources = [source for source in sources if source["kind"] not in ("mock", "mcp")]
    if python_sources:
        pool = WorkerPool(python_sources, settings)
        stack.callback(pool.close)
        loaded += _pool_tools(pool, python_sources)

    for source in sources:
        if source["kind"] == "mcp":
            server = stack.enter_context(contextlib.closing(McpServer(source, settings)))
            for function in server.functions:
                name = function["name"]
                loaded.append(_make_tool(function, McpCall(server, name), source, *server_effects(server, name)))

    return sorted(loaded, key=lambda entry: sources.index(entry.source))


def _mock_tool(source: ToolSource) -> _SourcedTool:
    try:
        run = mock_handler(source["table"], source["function"])
    except ValueError as error:
        raise InputError(f"{source['where']}: {error}") from None
    return _make_tool(source["function"], run, source, Reach.EPISODE)


def _pool_tools(pool: WorkerPool, sources: Sequence[ToolSource]) -> list[_SourcedTool]:
    """The tools that a pool loaded from its `sources`."""
    tools = []
    for source, descriptions in zip(sources, pool.tools, strict=True):
        for description in descriptions:
            run = functools.partial(pool.call, description.function["name"], description.stateful)
            reach = Reach.EPISODE if description.stateful else Reach.OUTSIDE
            tools.append(_make_tool(description.function, run, source, reach))
    return tools


def _make_tool(
    function: Json,
    run: Callable[[Json], Awaitable[Any]],
    source: ToolSource,
    reach: Reach,
    read_only: bool | None = None,
) -> _SourcedTool:
    try:
        function = read_schema(function)["function"]
    except ValueError as error:
        raise InputError(f"{source['where']}: {error}") from None
    description, parameters = function.get("description", ""), function.get("parameters", {})
    is_builtin = Path(source["where"]).is_relative_to(builtin_folder("tools"))
    tool = LoadedTool(function["name"], description, parameters, run, reach, read_only, is_builtin)
    return _SourcedTool(tool, source)
