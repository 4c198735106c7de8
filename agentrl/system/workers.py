"""Child processes that speak lines of JSON. Only a process can be stopped in the middle of its work.

`WorkerProcess` is the parent's side, and `ParentPipe` the child's. Both need only the standard library.
"""

import contextlib
import io
import json
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from agentrl.errors import RunError
from agentrl.system.cleanup import at_cleanup
from agentrl.system.processes import dying_after, kill_own_tree, kill_tree, read_line
from agentrl.system.secrets import child_environment, copy_redacted

START_SECONDS = 120  # for a worker's imports, which don't count against a call
_WALL_CLOCK_FACTOR = 40  # a busy machine may take this much longer than the CPU time
_JOIN_SECONDS = 5.0  # for the pipes of a killed worker to close. A process that has escaped may hold them open.

# Imports this very agentrl, and nothing else of the parent's packages, into any interpreter.
_BOOTSTRAP = """
import importlib.util, runpy, sys
spec = importlib.util.spec_from_file_location("agentrl", sys.argv.pop())
sys.modules["agentrl"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["agentrl"])
runpy.run_module(sys.argv.pop(), run_name="__main__")
"""


class WorkerLost(Exception):
    """The worker hung or died, and must be replaced."""

    def __init__(self, timed_out: bool) -> None:
        self.timed_out = timed_out


class WorkerProcess:
    """One worker, which runs `module`, and the pipes to it. By default it has none of agentrl's keys.

    It has a session of its own, so that Ctrl-C reaches only the parent.
    """

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str] | None = None,
        python: str = sys.executable,
        stderr: int | None = None,
    ) -> None:
        self.process = subprocess.Popen(
            [python, "-P", "-c", _BOOTSTRAP, module, Path(__file__).parents[1] / "__init__.py"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            env=child_environment() if environment is None else environment,
            start_new_session=True,
        )
        assert self.process.stdin and self.process.stdout
        self.stdin = self.process.stdin
        self.stdout = self.process.stdout

    def exchange(self, request: Any, timeout: float) -> Any:
        """Sends a request and waits for its response. Raises WorkerLost."""
        _write(self.stdin, _encode(request))
        line = read_line(self.stdout, timeout)
        if line is None or not line.endswith(b"\n"):
            raise WorkerLost(timed_out=line is None)
        return json.loads(line)

    def kill(self) -> None:
        """Kills the worker, and all that it started. That ends an `exchange` on another thread."""
        kill_tree(self.process)

    def close(self) -> None:
        """Kills the worker, closes the pipes, and waits for its end."""
        with contextlib.suppress(OSError), self.process:
            self.kill()


class BackgroundWorker:
    """Talks to a worker from threads, so that the caller never waits for it.

    On one of those threads, `on_message` gets each message of the worker, and then `on_end` is called. If the worker's
    stderr is a pipe, that is copied to `log_file`, without secrets.
    """

    def __init__(
        self,
        worker: WorkerProcess,
        on_message: Callable[[Any], object],
        on_end: Callable[[], object],
        log_file: IO[bytes] | None = None,
    ) -> None:
        self._worker = worker
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None marks the end
        self._reader = _start_thread(self._read, on_message, on_end)
        self._threads = [self._reader, _start_thread(self._feed)]
        if log_file:
            self._threads.append(_start_thread(self._copy_output, log_file))

    def send(self, message: Any) -> None:
        self._outbox.put(_encode(message))

    def finish(self, timeout: float) -> None:
        """Tells the worker that no more messages come, and waits for it to end by itself."""
        self._outbox.put(None)
        self._reader.join(timeout)

    def close(self) -> None:
        """Kills the worker and all that it started, and waits for the threads."""
        self._worker.kill()
        self._worker.process.wait()
        self._outbox.put(None)
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _feed(self) -> None:
        with contextlib.suppress(OSError), self._worker.stdin as pipe:
            for line in iter(self._outbox.get, None):
                _write(pipe, line)

    def _read(self, on_message: Callable[[Any], object], on_end: Callable[[], object]) -> None:
        try:
            with self._worker.stdout as pipe, contextlib.suppress(json.JSONDecodeError):  # a torn line ends it too
                for line in pipe:
                    on_message(json.loads(line))
        finally:
            on_end()

    def _copy_output(self, log_file: IO[bytes]) -> None:
        with cast(io.BufferedReader, self._worker.process.stderr) as pipe:
            copy_redacted(pipe, log_file)


class ParentPipe:
    """The worker's side. Iterating over it gives the parent's messages.

    The code that a worker runs may print or read, so this takes the pipes off the standard streams. What is printed
    then goes to stderr, or if `quiet` nowhere. When the parent closes its end or dies, the worker is killed with all
    that it started. For one that `may_finish`, the messages just end.
    """

    def __init__(self, quiet: bool = False, may_finish: bool = False) -> None:
        incoming = os.fdopen(os.dup(0), "rb")
        self._outgoing = os.fdopen(os.dup(1), "wb", closefd=False)  # the parent takes its closing for our end
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, 0)
        if quiet:
            os.dup2(null, 2)
        os.dup2(2, 1)

        self._sending = threading.Lock()
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()  # None marks the end
        _start_thread(self._read, incoming, may_finish)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        line = self._inbox.get()
        if line is None:
            raise StopIteration
        return json.loads(line)

    def send(self, message: Any) -> None:
        """Any thread may call it."""
        line = _encode(message)
        with self._sending:
            _write(self._outgoing, line)

    def _read(self, incoming: IO[bytes], may_finish: bool) -> None:
        for line in incoming:
            if line.endswith(b"\n"):  # or the parent died as it wrote
                self._inbox.put(line)
        if not may_finish:
            kill_own_tree()
        self._inbox.put(None)


def _encode(message: Any) -> bytes:
    return json.dumps(message).encode() + b"\n"


def _write(pipe: IO[bytes], line: bytes) -> None:
    with contextlib.suppress(OSError):  # the other side has died, which reading will show
        pipe.write(line)
        pipe.flush()


def _start_thread(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, name="agentrl-pipe", daemon=True)
    thread.start()
    return thread


class TimeLimited:
    """The function that `module` hands to `serve`, with a limit on each call's CPU time. Any thread may call it.

    The limit is on CPU time, so that a busy machine changes no result. Its worker lasts from the first call until the
    next cleanup.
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
                self._worker.close()
                self._worker = None


def serve(function: Callable[..., Any]) -> None:
    """The worker's side of `TimeLimited`."""
    parent = ParentPipe()
    cpu_seconds = next(parent)
    parent.send(None)

    for arguments in parent:
        with _dying_after_cpu_time(cpu_seconds):
            result = function(*arguments)
        parent.send(result)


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
