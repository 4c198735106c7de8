"""An MCP server's tools, through the official SDK. This runs in the worker, so ending that ends a stdio server too.

The SDK is an optional dependency and slow to import, so it is imported late.
"""

import contextlib
import functools
import os
import re
import tempfile
from typing import IO, TYPE_CHECKING, Any

from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.tools.functions import ToolHandler

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client


class ConnectionLost(Exception):
    """The worker must be replaced, which starts or connects to the server again."""


def connect(label: str, server: Json, timeout: float, stack: contextlib.ExitStack) -> list[ToolHandler]:
    """Start or connect to an MCP server, and return a handler for each of its tools.

    Args:
        label: How messages name the server.
        server: Its entry of mcpServers.
        timeout: Seconds for each call.
        stack: The connection lasts as long as this.
    """
    try:
        import anyio.from_thread
        import mcp
    except ImportError:
        raise InputError(f"{label} needs the MCP SDK: pip install 'mcp>=2.4'") from None

    server_stderr = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    portal = stack.enter_context(anyio.from_thread.start_blocking_portal())  # the SDK is async, and the worker is not
    try:
        transport = _transport(server, server_stderr)
        client = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(transport)))
        tools = _list_tools(portal, client)
    except Exception as error:
        raise InputError(f"cannot use {label}: {_explain_failure(error, server_stderr)}") from None

    handlers = []
    for tool in tools:
        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        run = functools.partial(_call_tool, portal, client, timeout, tool.name)
        handlers.append(ToolHandler(function, run))
    return handlers


def _transport(server: Json, server_stderr: IO[str]) -> Any:
    import httpx2
    from mcp.client.sse import sse_client
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if "command" in server:
        env = {name: _expand_variables(value) for name, value in server.get("env", {}).items()}
        args = [_expand_variables(argument) for argument in server.get("args", [])]
        parameters = StdioServerParameters(command=server["command"], args=args, env=env, cwd=server["cwd"])
        return stdio_client(parameters, server_stderr)  # type: ignore[arg-type]

    url = _expand_variables(server["url"])
    headers = {name: _expand_variables(value) for name, value in server.get("headers", {}).items()}
    if server.get("type") == "sse":
        return sse_client(url, headers)
    return streamable_http_client(url, http_client=httpx2.AsyncClient(headers=headers, timeout=None))


def _expand_variables(value: Any) -> str:
    """Replace each ${NAME} from the environment, so that keys stay out of files."""

    def look_up(match: re.Match[str]) -> str:
        name = match[1]
        if name not in os.environ:
            raise InputError(f"it needs the environment variable {name}")
        return os.environ[name]

    return re.sub(r"\$\{(\w+)\}", look_up, str(value))


def _list_tools(portal: "BlockingPortal", client: "Client") -> list[Any]:
    page = portal.call(client.list_tools)
    tools = list(page.tools)
    while page.next_cursor:
        page = portal.call(functools.partial(client.list_tools, cursor=page.next_cursor))
        tools.extend(page.tools)
    return tools


def _explain_failure(error: BaseException, server_stderr: IO[str]) -> str:
    """Why a connection failed, with the last line that the server wrote, if any."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    reason = str(error) if isinstance(error, InputError) else brief(error)
    explanation = re.sub(r"\w+://\S+", "its URL", reason) + "."  # a URL may hold a key

    server_stderr.seek(0)
    lines = server_stderr.read().strip().splitlines()
    if lines:
        explanation += f" Its last output: {lines[-1]}"
    return explanation


def _call_tool(portal: "BlockingPortal", client: "Client", timeout: float, name: str, arguments: Json) -> Any:
    import mcp

    try:
        result = portal.call(client.call_tool, name, arguments, timeout)  # running out sends a cancellation
    except mcp.MCPError as error:
        if error.code == mcp.types.REQUEST_TIMEOUT:
            raise ConnectionLost(f"timed out after {timeout:g} seconds") from None
        if error.code == mcp.types.CONNECTION_CLOSED:
            raise ConnectionLost("the tool crashed") from None
        raise
    return _observation(result)


def _observation(result: Any) -> Any:
    """What the model sees of a result: its text, where a part such as an image stands as [image]."""
    text = "\n".join(_describe_part(part) for part in result.content)
    if result.is_error:
        raise RuntimeError(text)
    if not result.content:
        return result.structured_content
    return text


def _describe_part(part: Any) -> str:
    if part.type == "text":
        return part.text
    if part.type == "resource_link":
        return f"[resource_link: {part.uri}]"
    if part.type == "resource":
        text = getattr(part.resource, "text", None)
        return f"[resource: {part.resource.uri}]" if text is None else text
    return f"[{part.type}]"
