"""Starts the user's agent for an episode, a Python function or a command, through the host process (see host.py)."""

import asyncio
import dataclasses
import itertools
import logging
import shlex
import shutil
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO, Any, Protocol

from agentrl.data.native import task_to_row
from agentrl.environment import Endpoint
from agentrl.episode import Json, Task
from agentrl.errors import InputError
from agentrl.rollout.agents.command import UnreadableResult, client_variables
from agentrl.system.secrets import child_environment, redacted
from agentrl.system.timeouts.faults import CallFault, CallTimeout
from agentrl.system.workers import BackgroundWorker, WorkerProcess

log = logging.getLogger(__name__)

STOP_SECONDS = 10.0  # for the host to stop one agent. After that it is taken to be stuck, and replaced.
NOWHERE = "nowhere://pass-llm.base_url/v1"  # for a client that was given no address. It can open no connection.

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
    """It has none of agentrl's keys, and leads no client to a public API."""
    environment = child_environment() | client_variables(NOWHERE, api_key="none") | {"PYTHONUNBUFFERED": "1"}
    environment.pop("ANTHROPIC_AUTH_TOKEN", None)  # it would be sent in place of the episode's key
    environment.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # or that SDK uploads every episode
    exempt = environment.get("no_proxy") or environment.get("NO_PROXY")
    environment["no_proxy"] = environment["NO_PROXY"] = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    return environment


class _Host:
    """One host process, and the requests that wait for it. `loaded` gives its response to the `setup`."""

    def __init__(self, python: str, setup: Json, log_file: IO[bytes]) -> None:
        self.has_ended = False
        self._pending: dict[int, asyncio.Future[Json]] = {}
        self._numbers = itertools.count()

        process = WorkerProcess("agentrl.rollout.agents.host", _agent_environment(), python, stderr=subprocess.PIPE)
        on_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
        self._worker = BackgroundWorker(process, partial(on_loop, self._receive), partial(on_loop, self._end), log_file)
        _, self.loaded = self.ask(setup)

    def ask(self, request: Json) -> tuple[int, asyncio.Future[Json]]:
        """The request's number, and its response."""
        number = next(self._numbers)
        self._worker.send({"id": number, **request})
        response = self._pending[number] = asyncio.Future[Json]()
        if self.has_ended:
            self._end()
        return number, response

    def cancel(self, number: int) -> None:
        self._worker.send({"id": number, "cancel": True})

    def close(self) -> None:
        self._worker.close()
        self._end()

    def _receive(self, message: Json) -> None:
        if "warning" in message:
            log.warning("%s", message["warning"])
            return
        response = self._pending.pop(message["id"], None)
        if response and not response.done():
            response.set_result(redacted(message))

    def _end(self) -> None:
        self.has_ended = True
        for number in list(self._pending):
            self._receive({"id": number, "error": "its process ended"})


class _HostedProgram:
    """One host serves all episodes, so that a function's imports are paid for once. One that dies is replaced."""

    def __init__(
        self, python: str, agent: Json, write_task: Callable[[Task], Json], timeout: float, log_file: IO[bytes]
    ) -> None:
        self._python = python
        self._agent = agent
        self._write_task = write_task
        self._timeout = timeout
        self._log_file = log_file
        self._host: _Host | None = None

    async def start(self) -> None:
        await self._ready_host()

    async def run(self, task: Task, endpoint: Endpoint, wait: WaitForAgent) -> Any:
        host = await self._ready_host()
        number, response = host.ask({"task": self._write_task(task), "endpoint": dataclasses.asdict(endpoint)})
        try:
            has_ended = await wait(response)
        except BaseException:
            host.cancel(number)
            raise

        if not has_ended:
            host.cancel(number)
            await asyncio.wait([response], timeout=STOP_SECONDS)
            if not response.done():
                host.close()
            place = response.result().get("place", "")
            raise CallTimeout("the agent", self._timeout, place, verb="call the model or end")

        outcome = response.result()
        if "unreadable" in outcome:
            raise UnreadableResult(outcome["unreadable"])
        if "error" in outcome:
            raise AgentCrashed(outcome["error"], outcome.get("traceback", ""))
        return outcome["result"]

    async def close(self) -> None:
        if self._host:
            self._host.close()

    async def _ready_host(self) -> _Host:
        if self._host is None or self._host.has_ended:
            if self._host:
                self._host.close()
            self._host = _Host(self._python, self._agent | {"timeout": self._timeout}, self._log_file)

        host = self._host
        response = await asyncio.shield(host.loaded)
        if "refusal" in response:
            raise InputError(response["refusal"])
        if "error" in response:
            raise InputError(f"agent: {self._python} ended while it loaded the agent")
        return host


class AgentFunction(_HostedProgram):
    """`--agent.run`"""

    def __init__(self, spec: str, python: str | None, timeout: float, log_file: IO[bytes]) -> None:
        if python and not shutil.which(python):
            raise InputError(f"agent.python: there is no program {python}")
        super().__init__(python or sys.executable, {"function": spec}, dataclasses.asdict, timeout, log_file)


def split_command(command: str) -> list[str]:
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"agent.command: {error}") from None


class AgentCommand(_HostedProgram):
    """`--agent.command`. It runs once for each episode, without a shell, and returns its stdout."""

    def __init__(self, command: str, timeout: float, log_file: IO[bytes]) -> None:
        arguments = split_command(command)
        if not arguments or not shutil.which(arguments[0]):
            raise InputError(f"agent.command: there is no program {shlex.join(arguments[:1])}")
        super().__init__(sys.executable, {"command": arguments}, task_to_row, timeout, log_file)
