"""The `python` tool. Each call gets a new sandbox."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.tools.sandbox.box import Guest, OverLimit, Sandbox

PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}

# Runs the model's code. As in a notebook, the value of a last expression is printed.
# Its output is what the code printed, then _MARK and the error if there was one, and at last _MARK again.
MAX_OUTPUT_BYTES = 65536  # a call that prints more is stopped
_MARK = "\0"
_PROGRAM = r"""
import ast, json, os, random, sys

code = json.loads(sys.stdin.readline())
namespace = {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit}
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that input() fails, and does not wait
random.seed(0)

try:
    tree = ast.parse(code, "<code>")
    last_expression = None
    if tree.body and isinstance(tree.body[-1], ast.Expr):
        last_expression = ast.Expression(tree.body.pop().value)

    exec(compile(tree, "<code>", "exec"), namespace)
    if last_expression is not None:
        value = eval(compile(last_expression, "<code>", "eval"), namespace)
        if value is not None:
            print(repr(value))
except SystemExit:
    pass
except BaseException as error:
    reason = f"{type(error).__name__}: {error}".removesuffix(": ")
    print("\0" + reason, end="")
print("\0", end="")
"""


@contextlib.contextmanager
def open_python(sandbox: Sandbox, workers: int) -> Iterator[Tool]:
    """Gives the tool, which runs up to `workers` calls at once. Those still running are killed when the block ends."""
    running: set[Guest] = set()

    def run_in_sandbox(code: str) -> Json:
        with sandbox.started(_PROGRAM) as guest:
            running.add(guest)
            try:
                return _execute(guest, code, MAX_OUTPUT_BYTES)
            finally:
                running.discard(guest)

    async def call(arguments: Json) -> Json:
        return await asyncio.get_running_loop().run_in_executor(threads, run_in_sandbox, arguments["code"])

    with ThreadPoolExecutor(workers) as threads:
        try:
            yield Tool("python", "Runs Python code and returns what it prints.", PARAMETERS, call)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for guest in list(running):
                guest.kill()


def _execute(guest: Guest, code: str, max_bytes: int) -> Json:
    """Hands the code to a guest that runs _PROGRAM, and returns the tool's result."""
    try:
        guest.send(code)
        text = guest.read(max_bytes).decode(errors="replace")
    except OverLimit as limit:
        output = guest.output[:max_bytes].decode(errors="replace")
        return _tool_result(output.replace(_MARK, ""), str(limit))

    if text.endswith(_MARK):
        text = text.removesuffix(_MARK)
    else:
        text += _MARK + "it crashed"
    output, _, error = text.partition(_MARK)
    return _tool_result(output, error)


def _tool_result(output: str, error: str) -> Json:
    if not error:
        return {"output": output.rstrip()}
    if not output:
        return {"error": error}
    return {"error": error, "output": output.rstrip()}
