"""The process that runs tool handlers: one JSON line in, one out."""

import asyncio
import inspect
import json
import math
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agentrl.errors import InputError
from agentrl.files import load_module

MAX_RESULT_CHARS = 1_000_000


def _handler(name: str, path: str, parameters: list[str]) -> Callable[..., Any]:
    sys.path.append(str(Path(path).parent))  # for the handler's own helpers; last, so that it shadows nothing
    if not callable(handler := getattr(load_module(Path(path)), name, None)):
        raise InputError(f"{path} must define a function named {name}")
    try:
        if parameters:
            inspect.signature(handler).bind(**dict.fromkeys(parameters))
    except TypeError as error:  # or in training it would pass for the model's mistake
        raise InputError(f"{path}: {name} does not take its schema's parameters: {error}") from None
    return handler


def _answer(handler: Callable[..., Any], arguments: dict[str, Any]) -> str:
    try:
        result = handler(**arguments)
        line = json.dumps({"result": asyncio.run(result) if inspect.iscoroutine(result) else result}, allow_nan=False)
        if len(line) > MAX_RESULT_CHARS:
            raise ValueError(f"the result has more than {MAX_RESULT_CHARS:,} characters")
        return line
    except Exception as error:
        text = repr(error) if isinstance(error, KeyError) or not str(error) else str(error)
        return json.dumps({"error": text[:MAX_RESULT_CHARS]})


def main() -> None:
    # Handlers may print or read, so the protocol moves off the standard streams.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w", buffering=1)
    null = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1, 2):
        os.dup2(null, stream)
    setup = json.loads(requests.readline())
    try:
        handlers = {name: _handler(name, *where) for name, where in setup["handlers"].items()}
    except InputError as error:
        print(json.dumps({"error": str(error)}), file=answers)
        sys.exit(1)
    print("{}", file=answers)
    for line in requests:
        name, arguments = json.loads(line)
        signal.alarm(math.ceil(setup["timeout"]) + 5)  # ends a hung call even if the parent was killed
        print(_answer(handlers[name], arguments), file=answers)
        signal.alarm(0)


if __name__ == "__main__":
    main()
