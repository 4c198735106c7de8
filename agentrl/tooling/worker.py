"""The process that runs tool handlers: one JSON line in, one out."""

import contextlib
import json
import math
import os
import signal
from typing import Any

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.tooling import functions, mcp_client

MAX_RESULT_CHARS = 1_000_000


def _load(source: Json, timeout: float, stack: contextlib.ExitStack) -> list[functions.Handler]:
    match source["kind"]:
        case "schema":
            return functions.for_schema(source["function"], source["path"])
        case "file":
            return functions.from_file(source["path"])
        case "entry_point":
            return functions.from_entry_point(source["name"])
    return mcp_client.connect(source["where"], source["server"], timeout, stack)


def _answer(handler: functions.Handler, arguments: Json, state: Json) -> str:
    try:
        result: Any = handler.run({**arguments, "state": state} if handler.stateful else arguments)
        if len(json.dumps(result, ensure_ascii=False)) > MAX_RESULT_CHARS:
            raise ValueError(f"the result has more than {MAX_RESULT_CHARS:,} characters")
        return json.dumps({"result": result, "state": state}, allow_nan=False)
    except Exception as error:
        text = repr(error) if isinstance(error, KeyError) or not str(error) else str(error)
        return json.dumps({"error": text[:MAX_RESULT_CHARS], "retire": isinstance(error, mcp_client.ConnectionLost)})


def main() -> None:
    # Handlers may print or read, so the protocol moves off the standard streams.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    setup = json.loads(requests.readline())
    with contextlib.ExitStack() as stack:
        try:
            loaded = [_load(source, setup["timeout"], stack) for source in setup["sources"]]
        except InputError as error:
            print(json.dumps({"error": str(error)}), file=answers)
            return
        print(json.dumps({"tools": [[(h.function, h.stateful) for h in found] for found in loaded]}), file=answers)
        handlers = {handler.function["name"]: handler for found in loaded for handler in found}
        for line in requests:
            name, arguments, state = json.loads(line)
            signal.alarm(math.ceil(setup["timeout"]) + 5)  # ends a hung call even if the parent was killed
            answer = _answer(handlers[name], arguments, state)
            signal.alarm(0)
            print(answer, file=answers)


if __name__ == "__main__":
    main()
