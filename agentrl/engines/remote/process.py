"""Runs an inference server as a child process on loopback."""

import contextlib
import logging
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from agentrl.engines.remote.protocol import ServerApi
from agentrl.errors import RunError
from agentrl.system.processes import kill_tree

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5
LOG_TAIL_LINES = 8  # shown when a server fails to start
LOG_EXCEPTIONS = 4
EXCEPTION_LINE = re.compile(r"\w+(Error|Exception): ")
# A server that saw torchrun's variables would try to join the trainer's ranks.
TORCHRUN_VARIABLES = re.compile(r"TORCHELASTIC_.*|MASTER_.*|GLOO_.*|(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)")


class ServerProcess:
    """A server that agentrl starts, and starts again if it dies.

    `command` runs a launcher, which must:

    - require the key in AGENTRL_SERVER_KEY,
    - keep its temporary files in the folder AGENTRL_SERVER_SCRATCH,
    - and end its process group when its stdin closes, as that does even if agentrl is killed.

    Args:
        api: the routes of the server that `command` starts.
        scratch: a folder for this server alone. Each start empties it.
        log_path: the file to which its output is appended.
        timeout: seconds to wait until it is ready.
    """

    def __init__(
        self, api: ServerApi, command: Sequence[str], key: str, scratch: Path, log_path: Path, timeout: float
    ) -> None:
        self._api = api
        self._command = command
        self._key = key
        self._scratch = scratch
        self._log_path = log_path
        self._timeout = timeout
        self._process: subprocess.Popen[bytes] | None = None

    def is_running(self) -> bool:
        """Whether it was started and has not exited."""
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        """Starts the server, without waiting for it. What is left of an earlier one is killed first."""
        client = self._api.client
        article = "another" if self._process else client.kind.article
        log.info("Starting %s %s server at %s.", article, client.kind.name, client.url)
        self.stop()

        # The files through which the last server's workers met would mislead the next one's.
        shutil.rmtree(self._scratch, ignore_errors=True)
        self._scratch.mkdir(exist_ok=True)

        environment = {name: value for name, value in os.environ.items() if not TORCHRUN_VARIABLES.fullmatch(name)}
        environment["PATH"] = server_path(self._command[0])
        environment["AGENTRL_SERVER_KEY"] = self._key
        environment["AGENTRL_SERVER_SCRATCH"] = str(self._scratch)
        with self._log_path.open("a") as output:
            self._process = subprocess.Popen(
                self._command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        """Blocks until the started server takes requests. Raises `RunError` if it exits or takes too long."""
        deadline = time.monotonic() + self._timeout
        while not self._api.is_ready():
            if not self.is_running():
                raise self._startup_error("exited")
            if time.monotonic() > deadline:
                raise self._startup_error(f"was not ready in {self._timeout:g} seconds")
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        """Kills the server and its workers, and waits for it to end."""
        if self._process:
            with self._process:
                kill_tree(self._process)

    def _startup_error(self, what_happened: str) -> RunError:
        name = self._api.client.kind.name
        return RunError(f"the {name} server {what_happened}. Its last output:\n{last_output(self._log_path)}")


def last_output(log_path: Path) -> str:
    """The end of a server's log. The last exceptions come first, since its shutdown may have buried them."""
    lines = log_path.read_text(errors="replace").splitlines()
    exceptions = [line for line in lines[:-LOG_TAIL_LINES] if EXCEPTION_LINE.search(line)]
    return "\n".join(exceptions[-LOG_EXCEPTIONS:] + lines[-LOG_TAIL_LINES:])


def server_path(python: str) -> str:
    """The PATH of a server that this interpreter runs. It compiles kernels with programs of its own environment."""
    return os.pathsep.join([str(Path(python).absolute().parent), *os.get_exec_path()])


def local_world_size() -> int:
    """The number of ranks on this host."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def free_ports(count: int) -> list[int]:
    """Distinct loopback ports on which nothing listens."""
    ports = []
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            ports.append(listener.getsockname()[1])
    return ports
