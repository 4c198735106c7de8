"""The `python` tool. Each call gets a new sandbox."""

import asyncio
import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.sandbox.box import Guest, OverLimit, Sandbox

PARAMETERS = {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]}
# As in a notebook, a last expression is shown. A failure ends the output with a mark and its reason.
_PROGRAM = """
import ast, json, os, random, sys
code, names = json.loads(sys.stdin.readline()), {"__name__": "__main__", "exit": sys.exit, "quit": sys.exit}
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
random.seed(0)
try:
    tree = ast.parse(code, "<code>")
    last = tree.body.pop().value if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), names)
    if last and (value := eval(compile(ast.Expression(last), "<code>", "eval"), names)) is not None:
        print(repr(value))
except SystemExit:
    pass
except BaseException as error:
    print("\\0" + f"{type(error).__name__}: {error}".removesuffix(": "), end="")
print("\\0", end="")
"""


@contextlib.contextmanager
def open_python(sandbox: Sandbox, workers: int) -> Iterator[Tool]:
    running: set[Guest] = set()
    most = sandbox.settings.output_bytes

    def run(code: str) -> Json:
        with sandbox.started(_PROGRAM) as guest:
            running.add(guest)
            try:
                guest.send(code)
                text = guest.read(most).decode(errors="replace")
            except OverLimit as error:
                text = f"{guest.output[:most].decode(errors='replace').replace(chr(0), '')}\0{error}\0"
            finally:
                running.discard(guest)
        output, _, reason = (text if text.endswith("\0") else f"{text}\0it crashed\0")[:-1].partition("\0")
        return ({"error": reason} if reason else {}) | ({"output": output.rstrip()} if output or not reason else {})

    async def call(arguments: Json) -> Json:
        return await asyncio.get_running_loop().run_in_executor(threads, run, arguments["code"])

    with ThreadPoolExecutor(workers) as threads:
        try:
            yield Tool("python", "Runs Python code and returns what it prints.", PARAMETERS, call)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            for guest in list(running):
                guest.kill()
