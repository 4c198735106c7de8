"""The process that runs tool handlers. It starts often, so it imports nothing heavy.

It reads one line of JSON from stdin, and answers with one on stdout:

    first:  {"sources", "timeout"}          ->  {"tools"} or {"error"}
    then:   {"name", "arguments", "state"}  ->  {"result", "state"} or {"error"}
"""

import json
import math
from collections.abc import Callable
from typing import Any

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.processes import dying_after
from agentrl.system.workers import ParentPipe
from agentrl.tools import functions, mcp_client
from agentrl.tools.functions import ToolHandler

MAX_RESULT_CHARS = 1_000_000
ALARM_MARGIN_SECONDS = 5  # past the time-out, so that a living parent acts first


def main() -> None:
    """Load the tools, then serve calls."""
    parent = ParentPipe(quiet=True)
    setup = next(parent)
    timeout = setup["timeout"]
    try:
        handlers_by_source = [_load_handlers(source) for source in setup["sources"]]
    except InputError as error:
        parent.send({"error": str(error)})
        return

    tools = [_describe(handlers) for handlers in handlers_by_source]
    parent.send({"tools": tools})

    handlers_by_name = {}
    for handlers in handlers_by_source:
        for handler in handlers:
            handlers_by_name[handler.function["name"]] = handler
    _serve_calls(handlers_by_name, timeout, parent)


def _load_handlers(source: Json) -> list[ToolHandler]:
    match source["kind"]:
        case "schema":
            return [functions.handler_for_schema(source["function"], source["path"])]
        case "file":
            return functions.handlers_in_file(source["path"])
        case _:
            return functions.handlers_in_entry_point(source["name"])


def _describe(handlers: list[ToolHandler]) -> list[Json]:
    return [{"function": handler.function, "stateful": handler.stateful} for handler in handlers]


def _serve_calls(handlers: dict[str, ToolHandler], timeout: float, parent: ParentPipe) -> None:
    for request in parent:
        handler, state = handlers[request["name"]], request["state"]
        arguments = {**request["arguments"], "state": state} if handler.stateful else request["arguments"]
        with dying_after(math.ceil(timeout) + ALARM_MARGIN_SECONDS):  # even in C code, if the parent was killed
            response = run_call(handler.run, arguments, state)
        parent.send(response)


def run_call(run: Callable[[Json], Any], arguments: Json, state: Json | None = None) -> Json:
    """The response. A result that JSON can't hold is the tool's error, like any other."""
    try:
        result = run(arguments)
        try:
            text = json.dumps(result, ensure_ascii=False)
        except TypeError:  # only now, since the conversion needs a slow import
            result = functions.to_json_value(result)
            text = json.dumps(result, ensure_ascii=False)
        if len(text) > MAX_RESULT_CHARS:
            raise ValueError(f"the result has more than {MAX_RESULT_CHARS:,} characters")
        response = {"result": result, "state": state}
        json.dumps(response, allow_nan=False)
        return response
    except Exception as error:
        message = _error_message(error)[:MAX_RESULT_CHARS]
        return {"error": message, "undelivered": isinstance(error, mcp_client.ServerDown)}


def _error_message(error: Exception) -> str:
    if isinstance(error, KeyError) or not str(error):  # a bare key, or no text at all, would explain nothing
        return repr(error)
    return str(error)


if __name__ == "__main__":
    main()
