"""Child processes that answer a line of JSON with another. Only a process can be stopped in the middle of its work."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from agentrl.errors import RunError
from agentrl.system.cleanup import at_cleanup
from agentrl.system.processes import dying_after, kill_group, read_line

START_SECONDS = 120  # for a worker's imports, which don't count against a call
_WALL_CLOCK_FACTOR = 40  # a busy machine may take this much longer than the CPU time


class WorkerLost(Exception):
    """The worker hung or died, and must be replaced."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


class WorkerProcess:
    """One worker, which runs `module`, and the pipes to it."""

    def __init__(self, module: str) -> None:
        command = [sys.executable, "-P", "-m", module]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def exchange(self, request: Any, timeout: float) -> Any:
        """Sends a request and waits for its response. Raises WorkerLost."""
        stdin = self._process.stdin
        stdout = self._process.stdout
        assert stdin and stdout

        with contextlib.suppress(OSError):  # the read below reports the death
            stdin.write(json.dumps(request).encode() + b"\n")
            stdin.flush()

        line = read_line(stdout, timeout)
        if line is None or not line.endswith(b"\n"):
            raise WorkerLost(timed_out=line is None)
        return json.loads(line)

    def kill(self) -> None:
        """Kills the worker, and all that it started."""
        import psutil  # late, since workers import this module too

        # A child in a session of its own, as an MCP server is, does not die with the process group.
        children = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self._process.pid).children(recursive=True)

        kill_group(self._process.pid)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()

    def reap(self) -> None:
        """Closes the pipes of a killed worker, and waits for its end."""
        with contextlib.suppress(OSError), self._process:  # Popen does both at the end of a block
            pass


class TimeLimited:
    """The function that `module` hands to `serve`, with a limit on each call's CPU time. Any thread may call it.

    The limit is on CPU time, so that a busy machine changes no result. Its worker starts with the first call.
    """

    def __init__(self, module: str, cpu_seconds: float) -> None:
        self._module = module
        self._cpu_seconds = cpu_seconds
        self._lock = threading.RLock()
        self._worker: WorkerProcess | None = None
        at_cleanup(self._stop)

    def __call__(self, *arguments: Any) -> Any:
        """Raises TimeoutError if the call does not finish, and RunError if the worker can't start."""
        with self._lock:
            try:
                worker = self._worker or self._start()
                return worker.exchange(arguments, _WALL_CLOCK_FACTOR * self._cpu_seconds)
            except WorkerLost:
                self._stop()
                raise TimeoutError from None
            except BaseException:  # or the next call would get this one's response
                self._stop()
                raise

    def _start(self) -> WorkerProcess:
        try:
            self._worker = WorkerProcess(self._module)
            self._worker.exchange(self._cpu_seconds, START_SECONDS)
        except (WorkerLost, OSError):
            raise RunError(f"the process of {self._module} did not start") from None
        return self._worker

    def _stop(self) -> None:
        with self._lock:
            if self._worker:
                self._worker.kill()
                self._worker.reap()
                self._worker = None


def serve(function: Callable[..., Any]) -> None:
    """The worker's side of `TimeLimited`. It returns when the parent closes the pipe, or dies."""
    responses = sys.stdout
    sys.stdout = sys.stderr  # libraries may print
    cpu_seconds = json.loads(sys.stdin.readline())
    print("null", file=responses, flush=True)

    for line in sys.stdin:
        arguments = json.loads(line)
        with _dying_after_cpu_time(cpu_seconds):
            result = function(*arguments)
        print(json.dumps(result), file=responses, flush=True)


@contextlib.contextmanager
def _dying_after_cpu_time(seconds: float) -> Iterator[None]:
    if sys.platform == "win32":  # it has no timer of CPU time
        with dying_after(int(2 * seconds) + 1):
            yield
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
