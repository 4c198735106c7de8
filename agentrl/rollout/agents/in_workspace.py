"""Runs an `--agent.command` inside an episode's workspace, where the episode's endpoint is all that it can reach.

The sandbox has a loopback of its own. Its first program opens a port there, hands the listening socket out to us, and
becomes the agent. So nothing relays requests, and there is no socket file that a kill could leave behind.
"""

import asyncio
import os
import re
import shlex
import socket
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from aiohttp import web

from agentrl.environment import Endpoint
from agentrl.errors import InputError
from agentrl.rollout.agents.command import client_variables, copy_to_log, last_words
from agentrl.rollout.agents.mounts import locate
from agentrl.rollout.agents.programs import split_command
from agentrl.rollout.agents.server import MAX_BODY_BYTES, AgentServer
from agentrl.rollout.agents.session import AgentSession
from agentrl.rollout.session import EnvSession
from agentrl.system import http_server
from agentrl.system.processes import require_linux
from agentrl.system.timeouts.faults import CallTimeout
from agentrl.tools.workspace.task import FOLDER_KEY
from agentrl.tools.workspace.workspace import Workspace

PYTHON = "/usr/bin/python3"  # as part of this machine's system, it is in every workspace
PORT = 24680  # every workspace has its own, and no task's server is likely to want it
BASE_URL = f"http://{http_server.LOOPBACK}:{PORT}/v1"
MAX_ARGUMENT_BYTES = 100_000  # Linux allows 131,072 for one, and the sandbox's script holds them all
MAX_LOGGED_BYTES = 2**18  # of an episode's output, which the model may have written
TICK_SECONDS = 0.1

_PLACEHOLDER = re.compile(r"\{(instruction|base_url)\}")
_LAUNCHER = f"""
import os, signal, socket, sys
listener = socket.create_server(({http_server.LOOPBACK!r}, {PORT}))
with socket.socket(fileno=os.dup(1)) as agentrl:
    socket.send_fds(agentrl, [b"."], [listener.fileno()])
os.dup2(2, 1)
for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the agent would inherit that
    signal.signal(number, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class WorkspaceCommand:
    """The command gets the instruction in place of `{instruction}`, or else on stdin. Its output goes to the log."""

    def __init__(self, command: str, mounts: Sequence[str], timeout: float, log_file: IO[bytes]) -> None:
        require_linux("An agent in a workspace", "Use WSL 2 on Windows, or a Linux container on macOS.")
        if not Path(PYTHON).is_file():
            raise InputError(f"an agent in a workspace needs {PYTHON}: apt install python3")
        self._arguments, self._mounts = locate(split_command(command), mounts)
        self._timeout = timeout
        self._log_file = log_file

    def check(self, env: EnvSession) -> Workspace:
        """The workspace of an environment that has started. Raises InputError if the agent can't work there."""
        workspace: Workspace = env.env.method("agent_workspace")()
        workspace.require_confinement()
        if folder := env.task.extra.get(FOLDER_KEY):
            task = Path(folder).resolve()
            for source in self._mounts.values():
                if task.is_relative_to(source) or any(source.is_relative_to(task / n) for n in ("tests", "solution")):
                    raise InputError(f"the agent would see {source}, and so the task's tests or its solution")

        line = shlex.join(self._command(_instruction(env))).encode()
        if len(line) > MAX_ARGUMENT_BYTES or b"\0" in line:
            raise InputError("its instruction does not fit on a command line. Let the agent read it from stdin.")
        return workspace

    async def run(self, env: EnvSession, session: AgentSession) -> str:
        """Returns once none of the agent's processes is left, with what went wrong if it did not end well.

        Raises CallTimeout if it hangs before the model has had a say.
        """
        workspace = self.check(env)
        server = _InnerServer()
        ours, theirs = socket.socketpair()
        with ours, theirs, server.admitting(session) as endpoint, _stream(0o644) as stdin, _stream(0o622) as output:
            if not any("{instruction}" in word for word in self._arguments):
                stdin.write(_instruction(env).encode())
                stdin.seek(0)
            command = [PYTHON, "-I", "-S", "-c", _LAUNCHER, *self._command(_instruction(env))]
            program = workspace.run_program(
                command, _variables(endpoint), self._mounts, stdin=stdin, stdout=theirs.fileno(), stderr=output
            )

            agent = asyncio.create_task(program)
            serving = asyncio.create_task(server.serve(ours))
            clock = asyncio.create_task(server.spend(workspace.seconds_left))
            end = asyncio.create_task(asyncio.wait([agent, serving, clock], return_when=asyncio.FIRST_COMPLETED))
            try:
                has_ended = await session.wait(end)
            finally:
                await _stop(agent, serving, clock, end)
                copy_to_log(self._log_file, env.task.id, [output], MAX_LOGGED_BYTES)

            if not agent.cancelled():
                ran = agent.result()
                if ran.ok and session.exchanges:
                    return ""
                return ran.stopped or f"it ended with status {ran.status}. {last_words(output)}".strip()
            if not clock.cancelled():
                return f"it used up the task's {workspace.seconds_left:g} seconds"
            if not has_ended and not (session.exchanges or session.limit_reached or session.engine_error):
                raise CallTimeout("the agent", self._timeout, "", verb="call the model or end")
            return f"it did not call the model or end within {self._timeout:g} seconds"

    def _command(self, instruction: str) -> list[str]:
        values = {"instruction": instruction, "base_url": BASE_URL}
        return [_PLACEHOLDER.sub(lambda match: values[match[1]], word) for word in self._arguments]


class _InnerServer(AgentServer):
    """It listens in one workspace, and knows only that episode."""

    def __init__(self) -> None:
        super().__init__(BASE_URL)
        self._has_been_asked = False
        self._open_requests = 0

    async def handle(self, request: web.Request) -> web.StreamResponse:
        self._has_been_asked = True
        self._open_requests += 1
        try:
            return await super().handle(request)
        finally:
            self._open_requests -= 1

    async def serve(self, channel: socket.socket) -> None:
        """Takes the listener that the launcher sends, and answers on it until it is cancelled."""
        loop = asyncio.get_running_loop()
        sent = asyncio.Event()
        loop.add_reader(channel, sent.set)
        try:
            await sent.wait()
        finally:
            loop.remove_reader(channel)

        _, [descriptor], *_ = socket.recv_fds(channel, 1, 1)
        os.set_inheritable(descriptor, False)
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self.handle)
        with socket.socket(fileno=descriptor) as listener:
            async with http_server.serving(app, listener):
                await asyncio.Event().wait()

    async def spend(self, seconds: float) -> None:
        """Returns when the agent has worked for so long. Its start does not count, nor does the model's time."""
        while seconds > 0:
            await asyncio.sleep(TICK_SECONDS)
            if self._has_been_asked and not self._open_requests:
                seconds -= TICK_SECONDS


def _instruction(env: EnvSession) -> str:
    return "\n\n".join(message["content"] for message in env.messages)


def _variables(endpoint: Endpoint) -> dict[str, str]:
    loopback = {"no_proxy": http_server.LOOPBACK, "NO_PROXY": http_server.LOOPBACK}  # in case the image names a proxy
    return client_variables(endpoint.base_url, endpoint.api_key) | loopback | {"PYTHONUNBUFFERED": "1"}


def _stream(mode: int) -> IO[bytes]:
    """A file without a name. The mode lets another user open it as /dev/stdin or /dev/stderr."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    os.fchmod(file.fileno(), mode)
    return file


async def _stop(*tasks: asyncio.Task[object]) -> None:
    """Waits until each has cleaned up. Raises the first one's error, if any has failed."""
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
