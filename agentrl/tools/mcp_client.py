"""An MCP server's tools, through the official SDK. This runs in the worker, so ending that ends a stdio server too.

The SDK is an optional dependency and slow to import, so it is imported late.
"""

import contextlib
import functools
import os
import re
import tempfile
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.tools.functions import ToolHandler
from agentrl.tools.mcp_results import observation

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client

RECONNECT_SECONDS = 0.25  # between tries to reach a server that is restarting

_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\}")


class ConnectionLost(Exception):
    """The worker must be replaced, which starts or connects to the server again."""


class ServerDown(ConnectionLost):
    """The call never arrived, so its failure is not the model's doing."""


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
        import mcp  # noqa: F401
    except ImportError:
        raise InputError(f"{label} needs the MCP SDK: pip install 'mcp>=2.4'") from None

    server_stderr = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    portal = stack.enter_context(anyio.from_thread.start_blocking_portal())  # the SDK is async, and the worker is not
    connection = _Connection(portal, server, server_stderr, timeout)
    stack.callback(connection.close)
    try:
        tools = _list_tools(portal, connection.client())
    except Exception as error:
        raise InputError(f"cannot use {label}: {_explain_failure(error, server_stderr)}") from None

    handlers = []
    for tool in tools:
        function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        handlers.append(ToolHandler(function, functools.partial(connection.call, tool.name)))
    return handlers


class _NotDelivered(Exception):
    """The server has not run the call, so it is safe to send again."""


class _Connection:
    """A session with one server. If a server over HTTP has restarted or ended it, a new one is started."""

    def __init__(self, portal: "BlockingPortal", server: Json, server_stderr: IO[str], timeout: float) -> None:
        self._portal = portal
        self._server = server
        self._server_stderr = server_stderr
        self._timeout = timeout
        self._session = contextlib.ExitStack()
        self._client: Client | None = None

    def client(self) -> "Client":
        """That of the current session, or of a new one."""
        import mcp

        if self._client is None:
            self._client = self._enter(mcp.Client(self._transport()))
        return self._client

    def call(self, name: str, arguments: Json) -> Any:
        """What the model sees of a tool's result. A server that is restarting is waited for, within the time-out."""
        deadline = time.monotonic() + self._timeout
        while (seconds_left := deadline - time.monotonic()) > 0:
            try:
                return observation(self._call_once(name, arguments, seconds_left))
            except _NotDelivered:
                self.close()
                time.sleep(RECONNECT_SECONDS)
        raise ServerDown(f"could not reach the tool's server for {self._timeout:g} seconds")

    def close(self) -> None:
        self._client = None
        with contextlib.suppress(Exception):  # a broken session raises its fault again as it ends
            self._session.close()

    def _call_once(self, name: str, arguments: Json, timeout: float) -> Any:
        import httpx2
        import mcp

        try:
            client = self.client()
        except Exception as error:
            raise _NotDelivered from error
        if self._server.get("type") == "sse":
            self._check_stream(client)

        try:
            return self._portal.call(client.call_tool, name, arguments, timeout)  # running out sends a cancellation
        except mcp.SessionNotFoundError as error:
            raise _NotDelivered from error
        except mcp.MCPError as error:
            if isinstance(error.__cause__, httpx2.ConnectError):
                raise _NotDelivered from error
            if error.code == mcp.types.REQUEST_TIMEOUT:
                raise ConnectionLost(f"timed out after {self._timeout:g} seconds") from None
            if error.code == mcp.types.CONNECTION_CLOSED:
                raise ConnectionLost("the tool crashed") from None
            raise

    def _check_stream(self, client: "Client") -> None:
        """Over SSE, a call fails alike whether the session ended before it or during it. A ping tells them apart."""
        import mcp

        try:
            self._portal.call(client.session.send_ping)
        except mcp.ConnectionClosedError as error:
            raise _NotDelivered from error
        except mcp.MCPError:  # it knows no ping, but it has answered
            pass

    def _transport(self) -> Any:
        import httpx2
        from mcp.client.sse import sse_client
        from mcp.client.stdio import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server = self._server
        if "command" in server:
            parameters = StdioServerParameters(
                command=_expand_variables(server["command"]),
                args=[_expand_variables(argument) for argument in server.get("args", [])],
                env={name: _expand_variables(value) for name, value in server.get("env", {}).items()},
                cwd=_expand_folder(server["cwd"]),
            )
            return stdio_client(parameters, self._server_stderr)  # type: ignore[arg-type]

        url = _expand_variables(server["url"])
        headers = {name: _expand_variables(value) for name, value in server.get("headers", {}).items()}
        if server.get("type") == "sse":
            return sse_client(url, headers)
        http_client = self._enter(httpx2.AsyncClient(headers=headers, timeout=None))
        # Kept open, a call raises the network's error as its cause, which tells whether it was sent.
        return streamable_http_client(url, http_client=http_client, keep_open_on_network_error=True)

    def _enter(self, manager: Any) -> Any:
        return self._session.enter_context(self._portal.wrap_async_context_manager(manager))


def _expand_variables(value: Any) -> str:
    """Replace each ${NAME} and ${NAME:-default} from the environment, so that keys stay out of files."""

    def look_up(match: re.Match[str]) -> str:
        name = match["name"]
        if match["default"] is not None:  # as in a shell, it also stands in for an empty value
            return os.environ.get(name) or _expand_variables(match["default"])
        if name not in os.environ:
            raise InputError(f"it needs the environment variable {name}")
        return os.environ[name]

    return _VARIABLE.sub(look_up, str(value))


def _expand_folder(cwd: str) -> Path:
    """`cwd` has been joined to its file's folder. A variable that holds an absolute path replaces that."""
    folder, found, rest = cwd.partition(os.sep + "${")
    return Path(_expand_variables(folder), _expand_variables("${" + rest) if found else "")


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
