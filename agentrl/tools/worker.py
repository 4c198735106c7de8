"""The process that runs tool handlers. It starts often, so it imports nothing heavy.

It reads one line of JSON from stdin, and answers with one on stdout:

    first:  {"sources", "timeout"}          ->  {"tools"} or {"error"}
    then:   {"name", "arguments", "state"}  ->  {"result", "state"} or {"error", "retire"}

With `retire`, the worker asks to be replaced.
"""

import contextlib
import json
import math
import os
from typing import TextIO

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.processes import dying_after
from agentrl.tools import functions, mcp_client
from agentrl.tools.functions import ToolHandler

MAX_RESULT_CHARS = 1_000_000
ALARM_MARGIN_SECONDS = 5  # past the time-out, so that a living parent acts first


def main() -> None:
    """Load the tools, then serve calls until stdin closes."""
    # Handlers may print or read, so the protocol moves off the standard streams.
    requests = os.fdopen(os.dup(0))
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    _silence_standard_streams()

    setup = json.loads(requests.readline())
    timeout = setup["timeout"]
    with contextlib.ExitStack() as stack:
        try:
            handlers_by_source = [_load_handlers(source, timeout, stack) for source in setup["sources"]]
        except InputError as error:
            print(json.dumps({"error": str(error)}), file=responses)
            return

        tools = [_describe(handlers) for handlers in handlers_by_source]
        print(json.dumps({"tools": tools}), file=responses)

        handlers_by_name = {}
        for handlers in handlers_by_source:
            for handler in handlers:
                handlers_by_name[handler.function["name"]] = handler
        _serve_calls(handlers_by_name, timeout, requests, responses)


def _silence_standard_streams() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)


def _load_handlers(source: Json, timeout: float, stack: contextlib.ExitStack) -> list[ToolHandler]:
    match source["kind"]:
        case "schema":
            return [functions.handler_for_schema(source["function"], source["path"])]
        case "file":
            return functions.handlers_in_file(source["path"])
        case "entry_point":
            return functions.handlers_in_entry_point(source["name"])
        case _:
            return mcp_client.connect(source["where"], source["server"], timeout, stack)


def _describe(handlers: list[ToolHandler]) -> list[Json]:
    return [{"function": handler.function, "stateful": handler.stateful} for handler in handlers]


def _serve_calls(handlers: dict[str, ToolHandler], timeout: float, requests: TextIO, responses: TextIO) -> None:
    for line in requests:
        request = json.loads(line)
        with dying_after(math.ceil(timeout) + ALARM_MARGIN_SECONDS):  # ends a hung call even if the parent was killed
            response = _run_call(handlers[request["name"]], request["arguments"], request["state"])
        print(response, file=responses)


def _run_call(handler: ToolHandler, arguments: Json, state: Json) -> str:
    """The response as JSON text. A result that JSON can't hold is the tool's error, like any other."""
    if handler.stateful:
        arguments = {**arguments, "state": state}
    try:
        result = handler.run(arguments)
        try:
            text = json.dumps(result, ensure_ascii=False)
        except TypeError:  # only now, since the conversion needs a slow import
            result = functions.to_json_value(result)
            text = json.dumps(result, ensure_ascii=False)
        if len(text) > MAX_RESULT_CHARS:
            raise ValueError(f"the result has more than {MAX_RESULT_CHARS:,} characters")
        return json.dumps({"result": result, "state": state}, allow_nan=False)
    except Exception as error:
        message = _error_message(error)[:MAX_RESULT_CHARS]
        return json.dumps({"error": message, "retire": isinstance(error, mcp_client.ConnectionLost)})


def _error_message(error: Exception) -> str:
    if isinstance(error, KeyError) or not str(error):  # a bare key, or no text at all, would explain nothing
        return repr(error)
    return str(error)


if __name__ == "__main__":
    main()
