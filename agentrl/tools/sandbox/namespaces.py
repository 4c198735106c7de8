"""Files and processes that can't outlive agentrl, since only namespaces hold them.

A keeper is a shell in new namespaces that waits for its stdin to close. However agentrl ends, that closes. The kernel
then frees the keeper's mounts, and kills every process in its PID namespace.
"""

import asyncio
import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from agentrl.errors import RunError
from agentrl.tools.sandbox.box import NOBODY, READ_BYTES

TOOL_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"
READY = "echo ready; read -r _ || exit 0"  # how a keeper's script ends
KILL_AGAIN_SECONDS = 0.05


def spawn(command: Sequence[str], **streams: Any) -> "subprocess.Popen[bytes]":
    """With pipes, unless `streams` has others, and with none of the user's variables."""
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, **streams}
    try:
        return subprocess.Popen(command, bufsize=0, cwd="/", env={"PATH": TOOL_PATH}, start_new_session=True, **streams)
    except OSError as error:
        raise RunError(f"the sandbox did not start: {error}") from None


def sandbox_owner() -> int:
    """The id, in the user namespace, that sandboxes run under. Root's processes would be exempt from their limit."""
    return NOBODY if os.geteuid() == 0 else 0


def start_user_namespace(script: str) -> "subprocess.Popen[bytes]":
    """A keeper in which this user is root, once it has run the script."""
    process = spawn(["unshare", "--user", "--mount", "sh", "-ec", f"echo ready; read -r _\n{script}\n{READY}"])
    assert process.stdin and process.stdout
    try:
        if (said := process.stdout.readline()) == b"ready\n":
            others = f"{NOBODY} {NOBODY} 1\n" if sandbox_owner() else ""
            if not others:
                Path(f"/proc/{process.pid}/setgroups").write_text("deny")
            Path(f"/proc/{process.pid}/uid_map").write_text(f"0 {os.geteuid()} 1\n{others}")
            Path(f"/proc/{process.pid}/gid_map").write_text(f"0 {os.getegid()} 1\n{others}")
            process.stdin.write(b"\n")
            said = process.stdout.readline()
        if said != b"ready\n":
            raise OSError(said.decode(errors="replace").strip())
    except OSError as error:
        process.communicate()
        raise RunError(f"the sandbox did not start: {error}") from None
    return process


def entering(keeper: int, with_pids: bool = False) -> list[str]:
    """The start of a command that runs in a keeper's namespaces."""
    pids = [f"--pid=/proc/{keeper}/ns/pid_for_children"] if with_pids else []
    return ["nsenter", f"--target={keeper}", "--user", "--mount", *pids, "--preserve-credentials", "--"]


class Child:
    """A process that is awaited without a thread."""

    def __init__(self, command: Sequence[str], **streams: Any) -> None:
        self.process = spawn(command, **streams)
        self.stopped = ""  # the limit for which it was killed
        for pipe in filter(None, (self.process.stdin, self.process.stdout)):
            os.set_blocking(pipe.fileno(), False)
        if self.process.stdout:
            os.fchmod(self.process.stdout.fileno(), 0o622)  # or another user could not write to /dev/stdout

    async def read(self, most: int = READ_BYTES) -> bytes:
        """Its next output, which is empty at the end."""
        assert self.process.stdout
        await _ready(self.process.stdout.fileno())
        return os.read(self.process.stdout.fileno(), most)

    async def write(self, data: bytes) -> None:
        assert self.process.stdin
        with contextlib.suppress(BrokenPipeError):  # it has ended, which the next read will show
            while data:
                await _ready(self.process.stdin.fileno(), to_write=True)
                data = data[os.write(self.process.stdin.fileno(), data) :]

    async def wait(self) -> int:
        if self.process.poll() is None:
            handle = os.pidfd_open(self.process.pid)
            try:
                await _ready(handle)
            finally:
                os.close(handle)
        return self.process.wait()

    def kill_sandbox(self, reason: str = "") -> None:
        """For nsenter, whose child is bubblewrap: kills the sandbox's first process, and so all of them."""
        self.stopped = self.stopped or reason
        for bubblewrap in _children(self.process.pid) if self.process.returncode is None else ():
            kill_children(bubblewrap)

    async def end(self) -> int:
        """Returns once no process of its sandbox is left. Each parent has then collected its child."""
        pipes: list[IO[bytes] | None] = [self.process.stdin, self.process.stdout]
        for pipe in filter(None, pipes):
            pipe.close()
        while True:
            self.kill_sandbox()  # again and again, since it may not have started yet
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(KILL_AGAIN_SECONDS):
                    return await self.wait()


def kill_children(parent: int) -> None:
    for pid in _children(parent):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def _children(pid: int) -> list[int]:
    try:
        return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    except OSError:  # it has ended
        return []


async def _ready(descriptor: int, to_write: bool = False) -> None:
    loop = asyncio.get_running_loop()
    add, remove = (loop.add_writer, loop.remove_writer) if to_write else (loop.add_reader, loop.remove_reader)
    ready = asyncio.Event()
    add(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove(descriptor)
