"""The runtime `local`: bubblewrap over a copy-on-write root, with this machine's system in place of the base image."""

import asyncio
import functools
import logging
import re
import shlex
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from agentrl.errors import InputError, RunError
from agentrl.tools.sandbox.box import TOO_SLOW
from agentrl.tools.sandbox.file_system import EMPTY_IMAGE, MB, SYSTEM_FOLDERS, Root, image_store
from agentrl.tools.sandbox.namespaces import Child
from agentrl.tools.workspace.archives import packed, tree
from agentrl.tools.workspace.dockerfile import BuildStep, read_dockerfile
from agentrl.tools.workspace.runtime import MAX_OUTPUT_BYTES, TOO_LONG, Quota, Ran, Runtime, read_listing
from agentrl.tools.workspace.task import Phase, WorkspaceTask

log = logging.getLogger(__name__)

BUILD_SECONDS = 600.0  # Harbor's default
START_SECONDS = 120.0
ROOM_FOR_TESTS_MB = 64
POLL_SECONDS = 0.01

# The first process of the model's sandbox. It runs each script that it reads, and then prints _END.
_SHELL = r"""while IFS= read -rd '' script; do (eval "$script") </dev/null; printf '\0ended %d\0' $?; done"""
_END = re.compile(rb"\0ended (\d+)\0")
_LONGEST_END = 16
_STARTED = b"\0"  # the first output of every sandbox, so that its own failure is not taken for the script's

_UNSUPPORTED = {
    "gpus": "a GPU",
    "tpu": "a TPU",
    "healthcheck": "a service that is running when it starts",
}
_USE_A_CONTAINER = "Use a container, as with --env_args.runtime docker."
_SETUP_ADVICE = (
    "The runtime local needs Linux 5.14, bubblewrap 0.8 (apt install bubblewrap), util-linux and user namespaces. In "
    "Docker, add --security-opt for each of seccomp=unconfined, apparmor=unconfined and systempaths=unconfined. On "
    "Ubuntu 24.04, run sysctl kernel.apparmor_restrict_unprivileged_userns=0."
)

_building: set[object] = set()
_building_lock = threading.Lock()


class BuiltImage(NamedTuple):
    """What a Dockerfile has made."""

    path: str  # in the store
    workdir: str
    variables: dict[str, str]


class LocalRuntime(Runtime):
    """It starts with its first script, so an episode without a call costs only its tests."""

    def __init__(self, task: WorkspaceTask, limits: Quota) -> None:
        self._task = task
        self._limits = limits
        self._image = ""
        self._root: Root | None = None
        self._shell: Child | None = None

    async def prepare(self) -> None:
        try:
            _require_supported(self._task)
            self._image, self.workdir, self.variables = await self._built_once()
        except InputError as error:
            raise InputError(f"the runtime local can't run this task: {error}. {_USE_A_CONTAINER}") from None
        except RunError as error:
            raise RunError(f"{error}\n{_SETUP_ADVICE}") from None

    async def run(self, script: str, phase: Phase, timeout: float, stdin: IO[bytes] | None = None) -> Ran:
        script = f"{self._change_folder}; {script}"
        return await _run_once(await self._started(), script, self._variables(phase), phase, timeout, stdin)

    async def run_in_shell(self, script: str, timeout: float) -> Ran:
        root = await self._started()
        if self._shell and self._shell.process.poll() is not None:  # a limit has stopped what ran in the background
            await self._end_shell()
        if not self._shell:
            self._shell = await _start(root, _SHELL, self._variables(self._task.agent), self._task.agent)

        ran = await _collect(self._shell, timeout, f"{self._change_folder}; {script}\0".encode())
        if ran.stopped:
            await self._end_shell()
        return ran

    async def run_program(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        mounts: Mapping[str, Path],
        **streams: Any,
    ) -> Ran:
        """See `Workspace.run_program`."""
        root = await self._started()
        script = f"{self._change_folder}; {shlex.join(arguments)}; exit $?"  # bash stays, to collect orphans
        variables = {**self._variables(self._task.agent), **variables}
        network = self._task.agent.network.mode == "public"
        child = root.sandbox(script, variables, network, mounts, limit_each_process=False, **streams)
        try:
            return Ran(await child.wait(), b"", child.stopped)
        finally:
            await root.end(child)

    async def end_work(self) -> dict[str, bool]:
        if not self._root:
            return {}
        await self._end_shell()
        tests = sum(source.lstat().st_size for source, _ in tree(self._task.folder / "tests", "/"))
        await self._root.grow(ROOM_FOR_TESTS_MB + tests // MB)
        return read_listing(await self._root.list_changes())

    async def close(self) -> None:
        if self._root:
            await self._root.close()

    @property
    def _change_folder(self) -> str:
        return f"cd {shlex.quote(self.workdir)}"

    def _variables(self, phase: Phase) -> dict[str, str]:
        return self.variables | phase.variables

    def _new_root(self) -> Root:
        return Root(self._limits.memory_mb, self._limits.disk_mb, self._limits.processes)

    async def _started(self) -> Root:
        if not self._root:
            self._root = self._new_root()
            await self._root.start(self._image)
        return self._root

    async def _end_shell(self) -> None:
        shell, self._shell = self._shell, None
        if shell and self._root:
            await self._root.end(shell)

    async def _built_once(self) -> BuiltImage:
        """Episodes on several event loops may want the same image, so those that wait poll."""
        images = image_store().images
        key = (self._task.folder, self._task.build.network)
        while key not in images:
            with _building_lock:
                is_ours = key not in _building and key not in images
                if is_ours:
                    _building.add(key)
            if not is_ours:
                await asyncio.sleep(POLL_SECONDS)
                continue
            try:
                images[key] = await self._build()
            finally:
                _building.discard(key)
        return images[key]

    async def _build(self) -> BuiltImage:
        dockerfile = await asyncio.to_thread(read_dockerfile, self._task.folder / "environment" / "Dockerfile")
        workdir = self._task.environment.get("workdir") or dockerfile.workdir
        steps = list(dockerfile.steps)
        if workdir != dockerfile.workdir or not steps:  # the sandbox is then tried too
            steps.append(BuildStep("making its workdir", f"mkdir -p {shlex.quote(workdir)}", dockerfile.variables, []))

        build = self._task.build
        root = self._new_root()
        try:
            await root.start(EMPTY_IMAGE)
            for step in steps:
                with await packed(step.files) as tar:
                    ran = await _run_once(root, step.script, step.variables, build, build.timeout or BUILD_SECONDS, tar)
                if not ran.ok:
                    reason = ran.stopped or ran.ending or f"its status was {ran.status}"
                    raise InputError(f"{step.where} failed, on this machine's read-only system: {reason}")
            _tell_of_base(dockerfile.base)
            return BuiltImage(await root.save_as_image(), workdir, dockerfile.variables)
        finally:
            await root.close()


def _require_supported(task: WorkspaceTask) -> None:
    """Raises InputError for what task.toml and the folder's place rule out."""
    environment = task.folder / "environment"
    phases = (task.build, task.agent, task.verifier)
    needs = [need for key, need in _UNSUPPORTED.items() if task.environment.get(key)]
    needs += [f"the services of {file.name}" for file in environment.glob("*compose.y*ml")]
    needs += ["a list of allowed hosts" for phase in phases if phase.network.mode == "allowlist"]
    needs += [f"the user {phase.user}" for phase in phases if phase.user not in (None, "root", "0")]
    if not (environment / "Dockerfile").is_file():
        image = task.environment.get("docker_image")
        needs.append(f"the image {image}" if image else "an environment/Dockerfile")
    if needs:
        raise InputError(f"it needs {needs[0]}")

    is_shown = any(task.folder.is_relative_to(folder) for folder in SYSTEM_FOLDERS)
    if is_shown and not task.folder.is_relative_to("/usr/src"):
        raise InputError(f"the model could read its tests, since {task.folder} is part of this machine's system")


@functools.lru_cache(maxsize=64)
def _tell_of_base(base: str) -> None:
    log.warning("The runtime local uses this machine's own system in place of the image %s.", base)


async def _start(root: Root, script: str, variables: Mapping[str, str], phase: Phase, **streams: Any) -> Child:
    child = root.sandbox(f"printf '\\0'; {script}", variables, phase.network.mode == "public", **streams)
    said = await child.read(len(_STARTED))
    if said != _STARTED:
        while chunk := await child.read():
            said += chunk
        await root.end(child)
        if not child.stopped:
            raise RunError(f"the sandbox did not start: {said.decode(errors='replace').strip()}")
    return child


async def _run_once(
    root: Root, script: str, variables: Mapping[str, str], phase: Phase, timeout: float, stdin: IO[bytes] | None = None
) -> Ran:
    child = await _start(root, f"{script}\nexit $?", variables, phase, stdin=stdin or subprocess.DEVNULL)
    try:
        return await _collect(child, timeout)
    finally:
        await root.end(child)


async def _collect(child: Child, timeout: float, request: bytes = b"") -> Ran:
    """The output until the sandbox ends or, after a `request` to the shell, until that is done."""
    if child.stopped:
        return Ran(1, b"", child.stopped)
    output = bytearray()
    try:
        async with asyncio.timeout(timeout):
            if request:
                await child.write(request)
            while chunk := await child.read():
                output += chunk
                if request and (end := _END.search(output, max(0, len(output) - len(chunk) - _LONGEST_END))):
                    return Ran(int(end[1]), bytes(output[: end.start()]))
                if len(output) > MAX_OUTPUT_BYTES:
                    return Ran(1, bytes(output[:MAX_OUTPUT_BYTES]), TOO_LONG)
            status = await child.wait()
    except TimeoutError:
        return Ran(1, bytes(output), f"{TOO_SLOW} {timeout:g} seconds")
    return Ran(status, bytes(output), child.stopped or ("the shell ended" if request else ""))
