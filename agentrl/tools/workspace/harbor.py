"""Every runtime but `local`: one of Harbor's environments, such as docker, or a subclass of its BaseEnvironment."""

import asyncio
import contextlib
import itertools
import math
import os
import re
import shlex
import threading
import uuid
from base64 import b64decode, b64encode
from concurrent.futures import Future, InvalidStateError
from typing import IO, Any

from agentrl.episode import Json
from agentrl.errors import InputError, RunError
from agentrl.system.cleanup import at_cleanup
from agentrl.system.secrets import child_environment
from agentrl.system.workers import BackgroundWorker, WorkerProcess
from agentrl.tools.sandbox.box import TOO_SLOW
from agentrl.tools.workspace.runtime import MAX_OUTPUT_BYTES, TOO_LONG, Ran, Runtime, read_listing
from agentrl.tools.workspace.task import Phase, WorkspaceTask

STOP_SECONDS = 120.0  # for the environments that are left when a run ends
SPARE_SECONDS = 60  # for a provider to deliver a command and its output
MAX_SCRIPT_BYTES = 40_000  # a longer one is uploaded, since Linux limits an argument
SEARCH_SECONDS = 120.0

_INSTALL_ADVICE = (
    "Runtimes other than local need Harbor, and that needs Python 3.12: pip install harbor==0.26.0. If it is in "
    "another environment than agentrl, pass that one's interpreter as --env_args.harbor_python."
)
# The output goes to a file, which a process in the background can't hold open as it would a pipe.
_WRAPPER = """
output=$(mktemp) || output=$(mktemp -p /dev/shm)
{marker}=1 timeout -k 1 {timeout} bash -c "$script" <$INPUT >$output 2>&1
echo "ended $? $SECONDS $(head -c {most} $output | base64 -w0)"
rm -f $output; [[ $INPUT == /dev/null ]] || rm -f $INPUT 2>/dev/null
"""
_ENDED = re.compile(r"^ended (\d+) (\d+) ([\w+/=]*)$", re.MULTILINE)
_TIMED_OUT = (124, 137)


class HarborProcess:
    """The worker that has Harbor. Coroutines on any event loop may ask it."""

    def __init__(self, python: str) -> None:
        self.has_ended = False
        self._numbers = itertools.count()
        self._waiting: dict[int, Future[Json]] = {}
        variables = child_environment() | {"HARBOR_TELEMETRY": "0"}
        try:
            process = WorkerProcess("agentrl.tools.workspace.harbor_worker", variables, python)
        except OSError as error:
            raise InputError(f"env_args.harbor_python: cannot run {python}: {error.strerror}") from None
        self._worker = BackgroundWorker(process, self._deliver, self._end)

    async def ask(self, method: str, **arguments: Any) -> Any:
        """Raises RunError."""
        number = next(self._numbers)
        self._waiting[number] = Future()
        try:
            self._worker.send({"number": number, "method": method, "arguments": arguments})
            if self.has_ended:
                self._end()
            response = await asyncio.wrap_future(self._waiting[number])
        finally:
            del self._waiting[number]
        if "error" in response:
            raise RunError(response["error"])
        return response["result"]

    def close(self) -> None:
        self._worker.finish(STOP_SECONDS)
        self._worker.close()

    def _deliver(self, response: Json) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # its caller was cancelled
            self._waiting[response["number"]].set_result(response)

    def _end(self) -> None:
        self.has_ended = True
        for number in list(self._waiting):
            self._deliver({"number": number, "error": "Harbor's process has ended"})


_processes: dict[str, HarborProcess] = {}  # by interpreter
_processes_lock = threading.Lock()


def _process_of(python: str) -> HarborProcess:
    with _processes_lock:
        if python in _processes and _processes[python].has_ended:
            _processes.pop(python).close()
        if python not in _processes:
            _processes[python] = HarborProcess(python)
        return _processes[python]


@at_cleanup
def _close_processes() -> None:
    with _processes_lock:
        while _processes:
            _processes.popitem()[1].close()


class HarborRuntime(Runtime):
    """It starts with its first script. `overrides` are fields of Harbor's EnvironmentConfig."""

    def __init__(self, task: WorkspaceTask, name: str, python: str, overrides: Json) -> None:
        self._task = task
        self._name = name
        self._python = python
        self._overrides = overrides
        self._key = uuid.uuid4().hex
        self._marker = f"AGENTRL_{self._key}"  # a variable, by which the model's processes are found
        self._process: HarborProcess | None = None
        self._started_at = ""  # by the environment's clock

    async def prepare(self) -> None:
        task = self._task
        self._process = _process_of(self._python)
        networks = [_network(phase) for phase in (task.build, task.agent, task.verifier)]
        try:
            await self._ask(
                "create", runtime=self._name, folder=str(task.folder), networks=networks, overrides=self._overrides
            )
        except RunError as error:
            if "No module named 'harbor'" in str(error):
                raise InputError(_INSTALL_ADVICE) from None
            raise InputError(f"the runtime {self._name} can't run this task: {error}") from None

    async def run(self, script: str, phase: Phase, timeout: float, stdin: IO[bytes] | None = None) -> Ran:
        if not self._started_at:
            await self._ask("start")
            await self._look_around()
        return await self._run(script, phase, timeout, stdin.read() if stdin else None)

    async def run_in_shell(self, script: str, timeout: float) -> Ran:
        if len(script.encode()) <= MAX_SCRIPT_BYTES:
            return await self.run(script, self._task.agent, timeout)
        await self.run(":", self._task.agent, SEARCH_SECONDS)
        return await self._run('script=$(cat); eval "$script" </dev/null', self._task.agent, timeout, script.encode())

    async def end_work(self) -> dict[str, bool]:
        if not self._started_at:
            return {}
        kill = f"""
            for _ in {{1..100}}; do
              found=$(grep -lsz '^{self._marker}=' /proc/[0-9]*/environ | cut -d/ -f3)
              [[ $found ]] || break
              kill -9 $found
            done
            find / -xdev ! -type d -newerct @{self._started_at} -printf '%y%p\\0' 2>/dev/null"""
        ran = await self._run(kill, self._as_root, SEARCH_SECONDS, is_the_models=False)
        return read_listing(ran.output)

    async def close(self) -> None:
        if self._process and not self._process.has_ended:
            await self._ask("stop")

    @property
    def _as_root(self) -> Phase:
        return self._task.agent.as_root()

    async def _look_around(self) -> None:
        """The pause lets the file system's clock, which is coarse, pass the start."""
        script = r"""mkdir -p /logs/{agent,artifacts,verifier}; chmod 777 /logs /logs/*
            printf '%s\0' "$PWD" "$PATH" "$PYTHONPATH" "$(date +%s.%N)"; sleep 0.02"""
        ran = await self._run(script, self._as_root, SEARCH_SECONDS, is_the_models=False)
        if not ran.ok:
            raise RunError(f"the task's image needs bash and GNU's coreutils: {ran.stopped or ran.ending}")
        self.workdir, path, python_path, self._started_at = os.fsdecode(ran.output).split("\0")[:4]
        self.variables = {"PATH": path, "PYTHONPATH": python_path}

    async def _run(
        self, script: str, phase: Phase, timeout: float, stdin: bytes | None = None, is_the_models: bool = True
    ) -> Ran:
        marker = self._marker if is_the_models else "AGENTRL"
        wrapper = _WRAPPER.format(marker=marker, timeout=max(timeout, 0.01), most=MAX_OUTPUT_BYTES + 1)
        decoding = f"script=$(echo {b64encode(os.fsencode(script)).decode()} | base64 -d)"
        result = await self._ask(
            "run",
            command=f"INPUT=$INPUT bash -c {shlex.quote(decoding + wrapper)}",
            network=_network(phase),
            stdin=None if stdin is None else b64encode(stdin).decode(),
            env=phase.variables,
            user=phase.user,
            timeout_sec=math.ceil(timeout) + SPARE_SECONDS,
        )
        ended = _ENDED.search(result["output"])
        if not ended:  # the script can cause this, as by removing bash
            return Ran(result["status"] or 1, result["output"].encode(errors="replace"), "the shell ended")
        status, output = int(ended[1]), b64decode(ended[3])
        if status in _TIMED_OUT and int(ended[2]) >= int(timeout):
            return Ran(status, output, f"{TOO_SLOW} {timeout:g} seconds")
        return Ran(status, output, TOO_LONG if len(output) > MAX_OUTPUT_BYTES else "")

    async def _ask(self, method: str, **arguments: Any) -> Any:
        assert self._process
        return await self._process.ask(method, key=self._key, **arguments)


def _network(phase: Phase) -> Json:
    return {"network_mode": phase.network.mode, "allowed_hosts": list(phase.network.hosts)}
