"""An MCP server's tools, through the official SDK. This runs in `mcp_worker`, so ending that ends a stdio server too.

The SDK is an optional dependency and slow to import, so it is imported late.
"""

import contextlib
import functools
import math
import os
import re
import tempfile
import time
from concurrent.futures import wait
from pathlib import Path
from threading import Semaphore
from typing import IO, TYPE_CHECKING, Any, TextIO, cast

from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.system.timeouts.ticks import ticks
from agentrl.system.workers import START_SECONDS
from agentrl.tools.mcp_results import observation

if TYPE_CHECKING:
    from anyio.from_thread import BlockingPortal
    from mcp import Client

RECONNECT_SECONDS = 0.25  # between tries to reach a server that is restarting

_ONLY_ONCE = 'If only one copy of it can run, add "shared": true to its entry.'
_VARIABLE = re.compile(r"\$\{(?P<name>\w+)(?::-(?P<default>(?:[^{}]|\{[^{}]*\})*))?\}")


class ServerDown(Exception):
    """The call never arrived, so its failure is not the model's doing."""


class _NotDelivered(Exception):
    """The server has not run the call, so it is safe to send again."""


def open_portal(label: str) -> "contextlib.AbstractContextManager[BlockingPortal]":
    """An event loop for threads to use, since the SDK is async. `label` names the server that needs it."""
    try:
        import anyio.from_thread
        import mcp  # noqa: F401
    except ImportError:
        raise InputError(f"{label} needs the MCP SDK: pip install 'mcp>=2.4'") from None
    return anyio.from_thread.start_blocking_portal()


class Connection:
    """One session with a server at a time. If the server has crashed, restarted or ended it, a new one is started.

    Args:
        source: A `sources.ToolSource`.
        timeout: Seconds for each call.
        starts: Held while a server's process starts.
        calls: Held during a call.
    """

    def __init__(
        self, portal: "BlockingPortal", source: Json, timeout: float, starts: Semaphore, calls: Semaphore
    ) -> None:
        self._portal = portal
        self._label = source["where"]
        self._server = source["server"]
        self._is_a_process = "command" in self._server
        self._timeout = timeout
        self._starts = starts if self._is_a_process else contextlib.nullcontext()
        self._calls = calls
        self._server_stderr = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._session = contextlib.ExitStack()
        self._client: Client | None = None

    def describe(self) -> Json:
        """The server's tools and its instructions. Raises InputError."""
        try:
            client = self._connect()
            listed = _list_tools(self._portal, client)
        except Exception as error:
            raise InputError(f"cannot use {self._label}: {_explain_failure(error, self._server_stderr)}") from None

        tools = []
        for tool in listed:
            function = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
            hints = tool.annotations.model_dump(by_alias=True, exclude_none=True) if tool.annotations else {}
            tools.append({"function": function, "hints": hints})
        return {"tools": tools, "instructions": (client.instructions or "").strip()}

    def open(self) -> "Client":
        """The client of the current session, or of a new one. Raises ServerDown."""
        try:
            return self._connect()
        except Exception as error:
            self.close()
            reason = _explain_failure(error, self._server_stderr)
            raise ServerDown(f"{self._label} did not start again: {reason} {_ONLY_ONCE}") from None

    def call(self, name: str, arguments: Json) -> Any:
        """What the model sees of a tool's result. A server that is restarting is waited for, within the time-out."""
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return observation(self._call_once(name, arguments))
            except _NotDelivered:
                self.close()
            if time.monotonic() > deadline:
                raise ServerDown(f"could not reach the tool's server for {self._timeout:g} seconds")
            time.sleep(RECONNECT_SECONDS)

    def close(self) -> None:
        """Ends the session, and the server if it is a process of ours."""
        self._client = None
        with contextlib.suppress(Exception):  # a broken session raises its fault again as it ends
            self._session.close()

    def _connect(self) -> "Client":
        import mcp

        if self._client is None:
            self._server_stderr.seek(0)
            self._server_stderr.truncate()
            with self._starts:
                self._client = self._enter(mcp.Client(self._transport(), read_timeout_seconds=START_SECONDS))
        return self._client

    def _call_once(self, name: str, arguments: Json) -> Any:
        import httpx2
        import mcp

        try:
            client = self.open()
        except ServerDown as error:
            if self._is_a_process:
                raise
            raise _NotDelivered from error
        if self._server.get("type") == "sse":
            self._check_stream(client)

        try:
            with self._calls:
                result = self._portal.start_task_soon(client.call_tool, name, arguments, math.inf)
                if any(wait([result], tick).done for tick in ticks(self._timeout)):
                    return result.result()
        except mcp.SessionNotFoundError as error:
            raise _NotDelivered from error
        except mcp.MCPError as error:
            if isinstance(error.__cause__, httpx2.ConnectError):
                raise _NotDelivered from error
            if error.code == mcp.types.CONNECTION_CLOSED:
                self.close()
                raise ConnectionError("the tool crashed") from None
            raise

        result.cancel()  # which tells the server
        if self._is_a_process:  # it may be stuck
            self.close()
        raise TimeoutError(f"timed out after {self._timeout:g} seconds")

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
            return stdio_client(parameters, cast(TextIO, self._server_stderr))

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
