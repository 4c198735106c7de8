"""An MCP server's tools, through the official SDK. This runs in the worker, so ending that ends a stdio server too."""

import contextlib
import functools
import os
import re
import tempfile
from typing import IO, Any

from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.tooling.functions import Handler


class ConnectionLost(Exception):
    """The worker must be replaced, which starts or connects to the server again."""


def _expand(values: Json) -> dict[str, str]:
    """${NAME} comes from the environment, so that keys stay out of files."""

    def variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise InputError(f"it needs the environment variable {match[1]}")
        return os.environ[match[1]]

    return {key: re.sub(r"\$\{(\w+)\}", variable, str(value)) for key, value in values.items()}


def _transport(server: Json, errors: IO[str]) -> Any:
    import httpx2
    from mcp.client.sse import sse_client
    from mcp.client.stdio import StdioServerParameters, stdio_client
    from mcp.client.streamable_http import streamable_http_client

    if "command" in server:
        env, cwd, args = _expand(server.get("env", {})), server["cwd"], server.get("args", [])
        args = list(_expand(dict(enumerate(args))).values())  # type: ignore[arg-type]
        return stdio_client(StdioServerParameters(command=server["command"], args=args, env=env, cwd=cwd), errors)  # type: ignore[arg-type]
    url, headers = _expand({"url": server["url"]})["url"], _expand(server.get("headers", {}))
    if server.get("type") == "sse":
        return sse_client(url, headers)
    return streamable_http_client(url, http_client=httpx2.AsyncClient(headers=headers, timeout=None))


def _observation(result: Any) -> Any:
    text = "\n".join(part.text if part.type == "text" else f"[{part.type}]" for part in result.content)
    if result.is_error:
        raise RuntimeError(text)
    return text if result.content else result.structured_content


def connect(label: str, server: Json, timeout: float, stack: contextlib.ExitStack) -> list[Handler]:
    """The connection lasts as long as `stack`."""
    try:
        import anyio.from_thread
        import mcp
    except ImportError:
        raise InputError(f"{label} needs the MCP SDK: pip install 'mcp>=2.4'") from None

    errors = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
    portal = stack.enter_context(anyio.from_thread.start_blocking_portal())
    try:
        client = stack.enter_context(portal.wrap_async_context_manager(mcp.Client(_transport(server, errors))))
        pages = [portal.call(client.list_tools)]
        while pages[-1].next_cursor:
            pages.append(portal.call(functools.partial(client.list_tools, cursor=pages[-1].next_cursor)))
    except Exception as error:
        cause: BaseException = error
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        errors.seek(0)
        said = "".join(f" Its last output: {line}" for line in errors.read().strip().splitlines()[-1:])
        reason = re.sub(r"\w+://\S+", "its URL", str(cause) if isinstance(cause, InputError) else brief(cause))
        raise InputError(f"cannot use {label}: {reason}.{said}") from None

    def run(name: str, arguments: Json) -> Any:
        try:
            result = portal.call(client.call_tool, name, arguments, timeout)  # running out sends a cancellation
        except mcp.MCPError as error:
            if error.code == mcp.types.REQUEST_TIMEOUT:
                raise ConnectionLost(f"timed out after {timeout:g} seconds") from None
            if error.code == mcp.types.CONNECTION_CLOSED:
                raise ConnectionLost("the tool crashed") from None
            raise
        return _observation(result)

    return [
        Handler(
            {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema},
            functools.partial(run, tool.name),
        )
        for page in pages
        for tool in page.tools
    ]
