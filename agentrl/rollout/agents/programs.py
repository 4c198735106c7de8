"""Starts the user's agent for an episode: a Python function in the host process, or a command."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import logging
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import IO, Any, Protocol

import psutil

from agentrl.data.native import task_to_row
from agentrl.environment import Endpoint
from agentrl.episode import Json, Task
from agentrl.errors import MAX_ERROR_CHARS, InputError
from agentrl.system.files import strict_json
from agentrl.system.processes import kill_group
from agentrl.system.timeouts.faults import CallFault, CallTimeout

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 16 * 2**20  # of an agent's result
STOP_SECONDS = 10.0  # for the host to stop one agent. After that it is taken to be stuck, and replaced.

# Imports this very agentrl, and nothing else of the trainer's environment, into any interpreter.
HOST_BOOTSTRAP = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("agentrl", sys.argv.pop())
sys.modules["agentrl"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["agentrl"])
importlib.import_module("agentrl.rollout.agents.host").main()
"""

# Waits for the agent's end, and says whether it came before the agent had been silent for too long.
WaitForAgent = Callable[[asyncio.Future[Any]], Awaitable[bool]]


class AgentCrashed(CallFault):
    """The agent raised an exception in its own process."""

    def __init__(self, reason: str, traceback: str) -> None:
        super().__init__(f"the agent failed: {reason}")
        self.traceback = traceback


class AgentProgram(Protocol):
    async def start(self) -> None:
        """Raises InputError if the agent can't be run."""

    async def run(self, task: Task, endpoint: Endpoint, wait: WaitForAgent) -> Any:
        """What the agent returns. Raises a `CallFault` if it fails."""

    async def close(self) -> None: ...


def _agent_environment() -> dict[str, str]:
    environment = dict(os.environ, PYTHONUNBUFFERED="1")
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or that SDK uploads every episode
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    environment["no_proxy"] = environment["NO_PROXY"] = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    return environment


async def _end(process: asyncio.subprocess.Process) -> None:
    """Kills the process and all that it has started, in whatever session."""
    descendants = []
    if process.returncode is None:
        with contextlib.suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    kill_group(process.pid)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
    if process.stdin:
        process.stdin.close()
    await process.wait()


class AgentFunction:
    """`--agent.run`. One host process serves all episodes, so that the agent's imports are paid for once."""

    def __init__(self, spec: str, python: str | None, timeout: float, log_file: IO[bytes]) -> None:
        self._spec = spec
        self._python = python or sys.executable
        self._timeout = timeout
        self._log_file = log_file
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._pending: dict[int, asyncio.Future[Json]] = {}
        self._numbers = itertools.count()

    async def start(self) -> None:
        """Also replaces a host that has died."""
        async with self._starting:
            if self._reader and not self._reader.done():
                return
            await self.close()
            if not shutil.which(self._python):
                raise InputError(f"agent.python: there is no program {self._python}")

            self._process = await asyncio.create_subprocess_exec(
                *(self._python, "-P", "-c", HOST_BOOTSTRAP, str(Path(__file__).parents[2] / "__init__.py")),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=self._log_file,
                env=_agent_environment(),
                start_new_session=True,
                limit=MAX_LINE_BYTES,
            )
            assert self._process.stdout
            self._send({"function": self._spec, "timeout": self._timeout})
            line = await self._process.stdout.readline()
            greeting = json.loads(line or "{}")
            if "ready" not in greeting:
                raise InputError(greeting.get("error", f"agent.run: {self._python} ended while loading {self._spec}"))
            self._reader = asyncio.create_task(self._read_responses(self._process.stdout))

    async def run(self, task: Task, endpoint: Endpoint, wait: WaitForAgent) -> Any:
        await self.start()
        number = next(self._numbers)
        response: asyncio.Future[Json] = asyncio.Future()
        self._pending[number] = response
        self._send({"id": number, "task": dataclasses.asdict(task), "endpoint": dataclasses.asdict(endpoint)})
        try:
            if not await wait(response):
                self._send({"id": number, "cancel": True})
                await asyncio.wait([response], timeout=STOP_SECONDS)
                if not response.done() and self._process:
                    await _end(self._process)
                place = response.result().get("place", "") if response.done() else ""
                raise CallTimeout("the agent", self._timeout, place, verb="call the model or return")
        except asyncio.CancelledError:
            self._send({"id": number, "cancel": True})
            raise
        finally:
            del self._pending[number]

        outcome = response.result()
        if "error" in outcome:
            raise AgentCrashed(outcome["error"], outcome.get("traceback", ""))
        return outcome["result"]

    async def close(self) -> None:
        if self._process:
            process, self._process = self._process, None
            await _end(process)

    def _send(self, message: Json) -> None:
        if self._process and self._process.stdin and not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(message).encode() + b"\n")

    async def _read_responses(self, stream: asyncio.StreamReader) -> None:
        with contextlib.suppress(ValueError):  # a line that is too long, or torn
            async for line in stream:
                message = json.loads(line)
                if "warning" in message:
                    log.warning("%s", message["warning"])
                elif message["id"] in self._pending:
                    self._pending[message["id"]].set_result(message)

        for response in self._pending.values():
            if not response.done():
                response.set_result({"error": "its process ended"})


class AgentCommand:
    """`--agent.command`. It runs once for each episode, without a shell."""

    def __init__(self, command: str, timeout: float, log_file: IO[bytes]) -> None:
        try:
            self._arguments = shlex.split(command)
        except ValueError as error:
            raise InputError(f"agent.command: {error}") from None
        self._timeout = timeout
        self._log_file = log_file

    async def start(self) -> None:
        if not self._arguments or not shutil.which(self._arguments[0]):
            raise InputError(f"agent.command: there is no program {shlex.join(self._arguments[:1])}")

    async def run(self, task: Task, endpoint: Endpoint, wait: WaitForAgent) -> Any:
        # Files and not pipes, which a process that the agent leaves behind would hold open.
        with tempfile.TemporaryDirectory(prefix="agentrl-") as scratch:
            stdin, stdout, stderr = (Path(scratch, name) for name in ("stdin", "stdout", "stderr"))
            stdin.write_text(strict_json.dumps(task_to_row(task)) + "\n", encoding="utf-8")
            with stdin.open("rb") as input_file, stdout.open("wb") as output_file, stderr.open("wb") as error_file:
                process = await asyncio.create_subprocess_exec(
                    *self._arguments,
                    stdin=input_file,
                    stdout=output_file,
                    stderr=error_file,
                    env=_environment_with(endpoint),
                    start_new_session=True,
                )
            try:
                has_ended = await wait(asyncio.ensure_future(process.wait()))
            finally:
                await _end(process)
                self._copy_to_log(task, stdout, stderr)

            if not has_ended:
                raise CallTimeout("the agent", self._timeout, place="", verb="call the model or end")
            if process.returncode:
                last_words = _last_line(stderr)[:MAX_ERROR_CHARS]
                raise AgentCrashed(f"it ended with status {process.returncode}. {last_words}".strip(), "")
            return _result_in(_last_line(stdout))

    async def close(self) -> None:
        """Nothing outlives its episode."""

    def _copy_to_log(self, task: Task, *outputs: Path) -> None:
        if any(output.stat().st_size for output in outputs):
            self._log_file.write(f"--- task {task.id}\n".encode())
        for output in outputs:
            with output.open("rb") as file:
                shutil.copyfileobj(file, self._log_file)


def _environment_with(endpoint: Endpoint) -> dict[str, str]:
    environment = _agent_environment()
    environment.pop("ANTHROPIC_AUTH_TOKEN", None)  # it would be sent in place of the episode's key
    return environment | {
        "OPENAI_BASE_URL": endpoint.base_url,
        "OPENAI_API_BASE": endpoint.base_url,  # LangChain and LiteLLM prefer this one
        "OPENAI_API_KEY": endpoint.api_key,
        "ANTHROPIC_BASE_URL": endpoint.base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": endpoint.api_key,
    }


def _last_line(path: Path) -> str:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - MAX_LINE_BYTES))
        return file.read().rstrip().rpartition(b"\n")[2].decode(errors="replace").strip()


def _result_in(line: str) -> Json | None:
    """A last line that is no JSON object is only output."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
