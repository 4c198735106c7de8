"""A Python process under bubblewrap: no network, no host files but the interpreter's, and no inherited environment."""

import contextlib
import json
import logging
import os
import selectors
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentrl.config.settings import SandboxSettings
from agentrl.errors import InputError, RunError
from agentrl.system.processes import kill_tree, require_linux
from agentrl.system.timeouts.ticks import TICKS

log = logging.getLogger(__name__)

TOO_SLOW = "it ran for over"  # how the message of a timeout begins

NOBODY = 65534  # the id of that user and group
START_SECONDS = 30.0
SPARE_CPU_SECONDS = 2  # so that the timeout, which has a clear message, comes before the kernel's limit
MAX_FILE_BYTES = 16 * 2**20  # for each file, and for all of /tmp
MAX_OPEN_FILES = 32
MAX_STATUS_BYTES = 4096  # of what the launcher or the probe prints
READ_BYTES = 65536

ISOLATION_FLAGS = (
    "--unshare-all",
    "--unshare-user",
    "--disable-userns",
    "--cap-drop",
    "ALL",
    "--die-with-parent",
    "--new-session",
)
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/lib", "/lib64")
_DEVICES = ("/dev/null", "/dev/urandom")

# The first code in the sandbox. It sets hard limits, which the program can't raise again, reads the program from
# stdin, says that it is ready, and runs it.
_LAUNCHER = """
import json, resource, sys

limits = json.loads(sys.argv.pop())
for name, limit in limits.items():
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))

source = json.loads(sys.stdin.readline())
program = compile(source, "<sandbox>", "exec")
print("ready", flush=True)
exec(program, {"__name__": "__main__"})
"""

# Prints "confined" if the sandbox works, and otherwise what it failed to prevent.
_PROBE = """
import os

try:
    if os.fork() == 0:
        os._exit(0)
    print("it could start a process")
except OSError:
    if os.path.exists("/etc/passwd"):
        print("it could see the host's files")
    else:
        print("confined")
"""

_SETUP_ADVICE = (
    "The model's code needs bubblewrap 0.8 or later (apt install bubblewrap) and user namespaces. "
    "In Docker, add --security-opt seccomp=unconfined --security-opt apparmor=unconfined. On Ubuntu 24.04, give "
    "bwrap an AppArmor profile with `userns`. As root, install a Python that all users can read (apt install "
    "python3). To run it unconfined, on a machine that you can afford to lose: --sandbox.backend unsafe."
)


class OverLimit(Exception):
    """The program ran for too long or wrote too much. That is its own fault, and no failure of the sandbox."""


class Guest:
    """A program that is running in a sandbox. Writing to it and reading from it raise OverLimit at its limits."""

    def __init__(self, process: "subprocess.Popen[bytes]", timeout: float) -> None:
        assert process.stdin and process.stdout
        self.process = process
        self.output = b""  # received, and not yet returned by `read`
        self._stdin = process.stdin.fileno()
        self._stdout = process.stdout.fileno()
        if sys.platform != "win32":  # which `open_sandbox` refuses
            os.set_blocking(self._stdin, False)
        self.reset_timeout(timeout)

    def reset_timeout(self, seconds: float) -> None:
        """Gives the program this much time from here on. The clock runs only while the program is waited for."""
        self._timeout = seconds
        self._seconds_left = seconds

    def send(self, value: Any) -> None:
        """Writes a value to the program's stdin, as a line of JSON."""
        unsent = json.dumps(value).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # the program has ended, which the next read will show
            while unsent:
                self._wait_for(self._stdin, selectors.EVENT_WRITE)
                written = os.write(self._stdin, unsent)
                unsent = unsent[written:]

    def read(self, max_bytes: int, line: bool = False) -> bytes:
        """Returns all output until the program ends, or only its next `line`.

        After an OverLimit, what came before it is in `output`.
        """
        while not (line and b"\n" in self.output):
            self._wait_for(self._stdout, selectors.EVENT_READ)
            chunk = os.read(self._stdout, READ_BYTES)
            if not chunk:
                break
            self.output += chunk
            if len(self.output) > max_bytes:
                raise OverLimit(f"it wrote over {max_bytes:,} bytes")

        if line:
            first_line, _, self.output = self.output.partition(b"\n")
            return first_line
        everything = self.output
        self.output = b""
        return everything

    def kill(self) -> None:
        """Ends the program and all that it started."""
        kill_tree(self.process)

    def _wait_for(self, pipe: int, event: int) -> None:
        """Waits until the pipe is ready, and takes the wait from the program's time."""
        with selectors.DefaultSelector() as selector:
            selector.register(pipe, event)
            while self._seconds_left > 0:
                start, tick = time.monotonic(), min(self._seconds_left, self._timeout / TICKS)
                ready = selector.select(tick)
                self._seconds_left -= min(time.monotonic() - start, tick)
                if ready:
                    return
        raise OverLimit(f"{TOO_SLOW} {self._timeout:g} seconds")


@dataclass(frozen=True)
class Sandbox:
    """Starts Python programs, each in a sandbox of its own. `open_sandbox` gives one that is known to work."""

    settings: SandboxSettings
    python: str  # the interpreter's real path

    @contextlib.contextmanager
    def started(self, program: str) -> Iterator[Guest]:
        """Runs the source code `program`, and kills it when the block ends.

        Raises RunError if the sandbox fails to start. The program has not run by then, so it can't be the cause.
        """
        with contextlib.ExitStack() as stack:
            workdir = "/"
            if self.settings.backend == "unsafe":
                workdir = stack.enter_context(tempfile.TemporaryDirectory(prefix="agentrl-"))

            try:
                process = stack.enter_context(self._spawn(workdir))
                guest = Guest(process, START_SECONDS)
                stack.callback(guest.kill)
                guest.send(program)
                status = guest.read(MAX_STATUS_BYTES, line=True)
                if status != b"ready":
                    raise OSError(status.decode(errors="replace") or "it ended at once")
            except (OSError, OverLimit) as error:
                raise RunError(f"the sandbox did not start: {error}") from None

            guest.reset_timeout(self.settings.timeout)
            yield guest

    def _spawn(self, workdir: str) -> "subprocess.Popen[bytes]":
        command = self._python_command()
        identity: dict[str, Any] = {}
        if self.settings.backend != "unsafe":
            command = self._bubblewrap_command() + command
            # Root's processes are exempt from the limit on their number.
            if sys.platform == "linux" and os.geteuid() == 0:
                identity = {"user": NOBODY, "group": NOBODY, "extra_groups": []}

        return subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=workdir,
            env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
            start_new_session=True,
            **identity,
        )

    def _python_command(self) -> list[str]:
        limits = {
            "AS": self.settings.memory_mb * 2**20,
            "CPU": int(self.settings.timeout) + SPARE_CPU_SECONDS,
            "FSIZE": MAX_FILE_BYTES,
            "NOFILE": MAX_OPEN_FILES,
            "CORE": 0,
            "NPROC": self.settings.processes + 1,  # bubblewrap's own process counts too
        }
        # No site packages, no user packages, no .pyc files, and unbuffered output.
        return [self.python, "-S", "-s", "-B", "-u", "-c", _LAUNCHER, json.dumps(limits)]

    def _bubblewrap_command(self) -> list[str]:
        bwrap = shutil.which("bwrap")
        if not bwrap:
            raise OSError("bwrap is not installed")

        command = [bwrap, *ISOLATION_FLAGS]
        command += ["--size", str(MAX_FILE_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"]
        standard_library = str(Path(self.python).parents[1] / "lib")
        for path in (*_SYSTEM_LIBRARIES, standard_library, self.python):
            command += ["--ro-bind-try", path, path]
        for device in _DEVICES:
            command += ["--dev-bind", device, device]
        command += ["--remount-ro", "/"]
        return command


def open_sandbox(settings: SandboxSettings) -> Sandbox:
    """Finds an interpreter that runs confined, by trying it. If none does, raises InputError with advice.

    The choice serves the whole run: nothing falls back to a weaker sandbox later.
    """
    if sys.platform == "win32" or settings.backend != "unsafe":
        require_linux("sandbox: running the model's code", "Use WSL 2 on Windows, or a Linux container on macOS.")

    interpreters = _interpreters()
    if settings.backend == "unsafe":
        log.warning("The model's code runs unconfined, with all of your rights.")
        return Sandbox(settings, interpreters[0])

    fault = None
    for python in interpreters:
        fault = _probe(settings, python)
        if fault is None:
            return Sandbox(settings, python)
    raise InputError(f"{fault}\n{_SETUP_ADVICE}")


def _interpreters() -> list[str]:
    """agentrl's own Python, then the system's, for when the sandbox's user may not read the first."""
    paths = [os.path.realpath(path) for path in (sys.executable, "/usr/bin/python3") if Path(path).exists()]
    return list(dict.fromkeys(paths))


def _probe(settings: SandboxSettings, python: str) -> str | None:
    """Why a sandbox with this interpreter does not work, or None if it does."""
    sandbox = Sandbox(replace(settings, processes=1, timeout=START_SECONDS), python)
    try:
        with sandbox.started(_PROBE) as guest:
            status = guest.read(MAX_STATUS_BYTES).decode(errors="replace").strip()
    except (RunError, OverLimit) as error:
        return str(error)
    if status != "confined":
        return f"the sandbox failed its probe: {status}"
    return None
