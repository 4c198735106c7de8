"""One episode's workspace: the model's tools in it, and the verdict of the task's tests."""

import asyncio
import shlex
import subprocess
import sys
import tempfile
import time
from base64 import b64decode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from agentrl.environment import Tool
from agentrl.episode import Json, Task
from agentrl.errors import InputError, RunError
from agentrl.system.processes import require_linux
from agentrl.tools.workspace.archives import UNPACK, packed, tree
from agentrl.tools.workspace.harbor import HarborRuntime
from agentrl.tools.workspace.local import LocalRuntime
from agentrl.tools.workspace.runtime import Quota, Ran, Runtime
from agentrl.tools.workspace.task import FOLDER_KEY, read_task, task_rows
from agentrl.tools.workspace.verifier import NoReward, Verification, run_tests

MEMORY_MB = 1024  # for a task that states none
DISK_MB = 512
SOLUTION_SECONDS = 600.0
MAX_FILE_BYTES = 4 * 2**20  # for read_file and edit_file
CUT_MARK_CHARS = 40

# Each command is a new bash, so that none can break the next. It takes over the last one's folder and variables.
_SHELL_STATE = "/dev/shm/.shell"
_RESUME_SHELL = (
    f"source {_SHELL_STATE} 2>/dev/null; "
    f"""trap '{{ export -p; printf "cd %q\\n" "$PWD"; }} 2>/dev/null >{_SHELL_STATE}' EXIT"""
)
_TO_SHELL_FOLDER = f'eval "$(tail -n 1 {_SHELL_STATE} 2>/dev/null)" 2>/dev/null'


@dataclass(frozen=True)
class WorkspaceSettings:
    """The `--env_args` of `--env workspace`. docs/how-to/workspaces.md describes them."""

    runtime: str = "local"
    command_timeout: float = 60.0
    test_timeout: float = 240.0  # two runs of the tests fit in rollout.timeout
    output_chars: int = 2000  # within rollout.observation_chars, which would cut off the end
    memory_mb: int | None = None
    disk_mb: int | None = None
    processes: int = 256
    network: bool = False  # for a task that does not say
    harbor_python: str | None = None
    harbor_args: Json | None = None

    def __post_init__(self) -> None:
        least = {"command_timeout": 0.01, "test_timeout": 0.01, "output_chars": 200}
        for name, value in (least | {"memory_mb": 16, "disk_mb": 1, "processes": 8}).items():
            if getattr(self, name) is not None and not value <= getattr(self, name) < 2**31:
                raise InputError(f"env_args.{name} must be at least {value} and finite, not {getattr(self, name)}")


class Workspace:
    """A private copy of the files of a task in Harbor's layout. Use it with `async with`, or `open` and `close` it."""

    def __init__(self, task: Task | str | Path, **settings: Any) -> None:
        folder = task.extra.get(FOLDER_KEY) if isinstance(task, Task) else task
        if not isinstance(folder, str | Path):
            raise InputError("it is no workspace task. Pass a task folder, or a folder of them, as --data.")
        self._settings = WorkspaceSettings(**settings)
        self._task = read_task(Path(folder), self._settings.network)
        self._runtime = self._new_runtime()
        self._seconds_left = self._task.agent.timeout or float("inf")
        self._one_at_a_time = asyncio.Lock()
        self._was_used = False
        self.was_stopped = False  # whether a limit ended the last call

    @staticmethod
    def rows(folder: str | Path) -> list[Json]:
        """The tasks in a folder, as `load_tasks` gives them."""
        return list(task_rows(Path(folder)))

    async def open(self) -> None:
        """Builds the task's image, unless this process has. Raises InputError if the runtime can't honour the task."""
        verifier = self._task.config.get("verifier", {})
        if verifier.get("environment") or verifier.get("environment_mode") == "separate":
            raise InputError("no runtime can run this task: it needs a container of their own for its tests")
        if self._task.environment.get("mcp_servers"):
            raise InputError("no runtime can run this task: it needs the tools of its MCP servers")
        await self._runtime.prepare()

    async def close(self) -> None:
        await self._runtime.close()

    async def __aenter__(self) -> Self:
        try:
            await self.open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def is_out_of_time(self) -> bool:
        """Whether the calls have used up the task's agent.timeout_sec. The time that the model takes does not count."""
        return self._seconds_left <= 0

    @property
    def solution(self) -> str | None:
        """The task's solution as a command for `bash`, if it needs no other file."""
        return self._task.solution_command()

    # The model's tools

    @property
    def tools(self) -> list[Tool]:
        return [
            _tool(self.bash, "Run a shell command.", "command"),
            _tool(self.read_file, "Read a file.", "path"),
            _tool(self.write_file, "Write a file.", "path", "content"),
            _tool(self.edit_file, "Replace text in a file.", "path", "old", "new"),
        ]

    async def bash(self, command: str) -> str:
        script = f"{_RESUME_SHELL}; eval {_quote(command)}"
        ran = await self._timed(lambda seconds: self._runtime.run_in_shell(script, seconds))
        ending = f"[stopped: {ran.stopped}]" if ran.stopped else f"[exit status {ran.status}]"
        if ran.ok and ran.text:
            return self._shortened(ran.text)
        return self._shortened(f"{ran.text}\n{ending}".lstrip("\n"))

    async def read_file(self, path: str) -> str:
        return self._shortened((await self._read(path)).decode(errors="replace")) or "[empty]"

    async def write_file(self, path: str, content: str) -> str:
        await self._write(path, content.encode())
        return "Written."

    async def edit_file(self, path: str, old: str, new: str) -> str:
        content = await self._read(path)
        before, after = old.encode(), new.encode()
        if b"\r\n" in content and before not in content:
            before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
        count = content.count(before) if old else 0
        if count != 1:
            raise ValueError(f"old must occur once in the file, and it occurs {count} times")
        await self._write(path, content.replace(before, after))
        return "Edited."

    async def _read(self, path: str) -> bytes:
        script = f"""[[ -f $file ]] || {{ echo "there is no file $file"; exit 1; }}
            head -c {MAX_FILE_BYTES + 1} -- "$file" | base64 -w0"""
        content = b64decode(await self._on_file(path, script))
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"the file has over {MAX_FILE_BYTES // 2**20} MB. Use bash.")
        return content

    async def _write(self, path: str, content: bytes) -> None:
        with tempfile.TemporaryFile() as stdin:
            stdin.write(content)
            stdin.seek(0)
            await self._on_file(path, 'mkdir -p -- "$(dirname -- "$file")" && cat > "$file"', stdin)

    async def _on_file(self, path: str, script: str, stdin: IO[bytes] | None = None) -> bytes:
        if len(path) > 4096:
            raise ValueError("the path is too long")
        script = f'{_TO_SHELL_FOLDER}; file={_quote(path)}; file="${{file/#\\~\\//$HOME/}}"; {script}'
        ran = await self._timed(lambda seconds: self._runtime.run(script, self._task.agent, seconds, stdin))
        if not ran.ok:
            raise ValueError(ran.stopped or self._shortened(ran.text))
        return ran.output

    async def _timed(self, run: Callable[[float], Awaitable[Ran]]) -> Ran:
        async with self._one_at_a_time:
            self._was_used = True
            began = time.monotonic()
            try:
                ran = await run(max(0.0, min(self._settings.command_timeout, self._seconds_left)))
            except OSError as error:  # or it would pass for a mistake of the model's
                raise RunError(f"the workspace failed: {error}") from error
            self._seconds_left -= time.monotonic() - began
            self.was_stopped = bool(ran.stopped)
            return ran

    def _shortened(self, text: str) -> str:
        if len(text) <= self._settings.output_chars:
            return text
        half = (self._settings.output_chars - CUT_MARK_CHARS) // 2
        return f"{text[:half]}\n[cut: {len(text) - 2 * half} characters]\n{text[-half:]}"

    # In place of the tools

    @property
    def seconds_left(self) -> float:
        """Of the task's agent.timeout_sec."""
        return self._seconds_left

    def require_confinement(self) -> None:
        """Raises InputError unless `run_program` would leave a program with nothing but its own loopback."""
        if self._settings.runtime != "local":
            raise InputError(
                f"the runtime {self._settings.runtime} can't keep an agent to its episode's endpoint. Only local can."
            )
        if self._task.agent.network.mode == "public":
            raise InputError(
                "it has a network, and an agent may reach only its episode's endpoint. Put "
                'network_mode = "no-network" under [agent] in its task.toml. Its tests then keep theirs.'
            )

    async def run_program(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str] | None = None,
        mounts: Mapping[str, Path] | None = None,
        *,
        stdin: IO[bytes] | int = subprocess.DEVNULL,
        stdout: IO[bytes] | int = subprocess.DEVNULL,
        stderr: IO[bytes] | int = subprocess.DEVNULL,
    ) -> Ran:
        """Runs a program, such as an agent, until it ends or the wait is cancelled. Then all that it started is killed.

        `mounts` gives it this machine's files or folders, read-only, by their paths in the workspace.
        """
        if not isinstance(self._runtime, LocalRuntime):
            raise InputError("only the runtime local can run an agent in the workspace")
        self._was_used = True
        streams = {"stdin": stdin, "stdout": stdout, "stderr": stderr}
        return await self._runtime.run_program(arguments, variables or {}, mounts or {}, **streams)

    # The verdict

    async def verify(self) -> dict[str, float]:
        """Ends the model's work, and returns the tests' rewards by name. The episode's is `reward`.

        If the tests give none, they are run on an untouched workspace. If they work there, the model has broken them
        and earns 0. Otherwise this raises RunError.
        """
        return (await self._verdict()).rewards

    async def _verdict(self) -> Verification:
        timeout = min(self._settings.test_timeout, self._task.verifier.timeout or float("inf"))
        try:
            return await run_tests(self._task, self._runtime, self._new_runtime, timeout)
        except NoReward as error:
            reason = str(error)
            if not self._was_used:
                raise RunError(f"the task's tests gave no reward: {reason}") from None
        await self.close()
        async with self._untouched() as untouched:
            await untouched.verify()
        return Verification({"reward": 0.0}, reason, [])

    async def find_fault(self) -> str | None:
        """Tries the task in other copies. Doing nothing must fail, and its solution, if it has one, must pass."""
        async with self._untouched() as untouched:
            if (await untouched.verify())["reward"] >= 1:
                return "doing nothing passes its tests"
        if not self._task.has_solution:
            return None
        async with self._untouched() as solved:
            ran = await solved._run_solution()
            verdict = await solved._verdict()
        if verdict.rewards["reward"] >= 1:
            return None
        details = {
            "It ended with": ran.stopped or ran.ending,
            "Its changes to these were undone, since it does not name them": ", ".join(verdict.undone),
            "The tests ended with": verdict.output,
        }
        told = [f"{label}: {text}" for label, text in details.items() if text]
        return ". ".join([f"its solution earns {verdict.rewards['reward']:g}", *told])

    async def _run_solution(self) -> Ran:
        self._was_used = True
        entries = tree((self._task.folder / "solution").resolve(), "/solution")
        with await packed(entries, script="/solution/solve.sh") as files:
            await self._runtime.run(UNPACK, self._task.solution.as_root(), SOLUTION_SECONDS, files)
        timeout = self._task.agent.timeout or SOLUTION_SECONDS
        return await self._runtime.run("/solution/solve.sh", self._task.solution, timeout)

    def _untouched(self) -> "Workspace":
        return Workspace(self._task.folder, **vars(self._settings))

    def _new_runtime(self) -> Runtime:
        settings, task = self._settings, self._task
        memory_mb = settings.memory_mb or task.memory_mb or MEMORY_MB
        limits = Quota(memory_mb, settings.disk_mb or task.disk_mb or DISK_MB, settings.processes)
        if settings.runtime != "local":
            overrides: Json = {"override_memory_mb": settings.memory_mb, "override_storage_mb": settings.disk_mb}
            overrides |= {"kwargs": settings.harbor_args or {}}
            python = str(Path(settings.harbor_python).expanduser()) if settings.harbor_python else sys.executable
            return HarborRuntime(task, settings.runtime, python, overrides)
        require_linux("env_args.runtime: local", "Use WSL 2 on Windows, or a Linux container on macOS.")
        return LocalRuntime(task, limits)


def _quote(text: str) -> str:
    if "\0" in text:
        raise ValueError("a command or a path can't hold a NUL character")
    return shlex.quote(text.encode().decode())  # a lone surrogate raises here


def _tool(function: Callable[..., Awaitable[str]], description: str, *names: str) -> Tool:
    parameters = {"type": "object", "properties": {name: {"type": "string"} for name in names}, "required": list(names)}
    return Tool(function.__name__, description, parameters, lambda given: function(*(given[name] for name in names)))
