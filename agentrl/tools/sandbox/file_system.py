"""A private, writable root folder of limited size, and the bubblewrap sandboxes that run over it.

One `ImageStore` serves the whole process. It holds the images in memory, and watches the memory of every `Root`. A root
lays a copy-on-write layer over an image. This machine's system shows through, and is read-only.
"""

import asyncio
import contextlib
import itertools
import os
import re
import shlex
import shutil
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from agentrl.errors import RunError
from agentrl.system.cleanup import at_cleanup
from agentrl.tools.sandbox.box import ISOLATION_FLAGS
from agentrl.tools.sandbox.namespaces import READY, Child, entering, kill_children, sandbox_owner, start_user_namespace
from agentrl.tools.sandbox.system_calls import seccomp_program

MB = 2**20
MAX_OPEN_FILES = 1024
FILES_PER_MB = 128  # a file takes the kernel's memory even if it is empty
WATCH_SECONDS = 0.1
LEAST_FREE_SHARE = 0.05  # of the machine's memory
LARGE_ROOT_BYTES = 256 * MB  # only such a one is given up when the machine runs short

# In the keepers' namespaces. The store covers /sys, which nothing there needs.
STORE = "/sys"
EMPTY_IMAGE = f"{STORE}/empty"
SCRATCH = f"{STORE}/scratch"
CHANGES = f"{SCRATCH}/changes"
ROOT = f"{SCRATCH}/root"
_COPIED = f"{SCRATCH}/copied"

SYSTEM_FOLDERS = ("/usr", "/bin", "/sbin", "/lib", "/lib64")
_SYSTEM_SETTINGS = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "python3*", "java*", "perl")
_CERTIFICATES = ("/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust")
_EMPTY_FILE = f"{EMPTY_IMAGE}/etc/ld.so.preload"

_MAKE_STORE = f"""
mount -n -t tmpfs -o mode=755 store {STORE}
mkdir {SCRATCH} {EMPTY_IMAGE}
cd {EMPTY_IMAGE}
mkdir -p etc/ssl home root opt run srv tmp var/tmp var/log usr/src logs/agent logs/artifacts logs/verifier
chmod 1777 tmp var/tmp
echo root:x:0:0:root:/root:/bin/bash > etc/passwd
echo root:x:0: > etc/group
echo 127.0.0.1 localhost workspace > etc/hosts
: > etc/ld.so.preload
"""


class ImageStore:
    """Use `image_store` to get it."""

    def __init__(self) -> None:
        self.owner = f"{sandbox_owner()}:{sandbox_owner()}"
        self.keeper = start_user_namespace(f"{_MAKE_STORE}chown -R {self.owner} .")
        self.roots: set[Root] = set()
        self.numbers = itertools.count()
        self.images: dict[object, Any] = {}  # what those who build them know of each, by any key
        self.has_overlays = self._has_attributes()
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="agentrl-workspaces", daemon=True)
        self._watcher.start()

    def close(self) -> None:
        self._closing.set()
        self._watcher.join()
        self.keeper.communicate()

    def _has_attributes(self) -> bool:
        """An overlay needs them to replace a folder, and tmpfs has had them only since Linux 6.6."""
        try:
            os.setxattr(f"/proc/{self.keeper.pid}/root{SCRATCH}", "user.test", b"")
        except OSError:
            return False
        return True

    def _watch(self) -> None:
        """The kernel can limit a sum of memory only through cgroups, which few users may make."""
        while not self._closing.wait(WATCH_SECONDS):
            used = {root: root.enforce_memory_limit() for root in list(self.roots)}
            if used and max(used.values()) > LARGE_ROOT_BYTES:
                memory = psutil.virtual_memory()
                if memory.available < LEAST_FREE_SHARE * memory.total:
                    max(used, key=used.__getitem__).give_up()


_store: ImageStore | None = None
_store_lock = threading.Lock()


def image_store() -> ImageStore:
    global _store
    with _store_lock:
        _store = _store or ImageStore()
        return _store


@at_cleanup
def _close_store() -> None:
    global _store
    with _store_lock:
        store, _store = _store, None
    if store:
        store.close()


class Root:
    """The files of one workspace. `start` it before any other use, and `close` it in any case."""

    def __init__(self, memory_mb: int, disk_mb: int, processes: int) -> None:
        self._store = image_store()
        self._memory_mb = memory_mb
        self._disk_mb = disk_mb
        self._processes = processes
        self._keeper: Child | None = None
        self._children: set[Child] = set()
        self._is_copy = False
        self._is_given_up = False

    async def start(self, image: str) -> None:
        layers = f"lowerdir={image},upperdir={CHANGES},workdir={SCRATCH}/work"
        script = [
            f"mount -n -t tmpfs -o mode=755,{_size(self._disk_mb)} scratch {SCRATCH}",
            f"cd {SCRATCH}",
            "mkdir changes work root shm",
            f"chown {self._store.owner} changes shm",
        ]
        self._is_copy = not self._store.has_overlays or image == EMPTY_IMAGE  # a new image must be whole
        if self._is_copy:
            script += [f"cp -a {image}/. changes", "mount -n --bind changes root", f"touch {_COPIED}"]
            script += ["sleep 0.02"] if image != EMPTY_IMAGE else []  # the files' clock is coarse
        else:
            script.append(f"mount -n -t overlay -o userxattr,{layers} overlay root")
        command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "sh", "-ec", "\n".join([*script, READY])]
        self._keeper = Child([*entering(self._store.keeper.pid), *command])
        said = await self._keeper.read()
        while not said.endswith(b"ready\n") and (chunk := await self._keeper.read()):
            said += chunk
        if not said.endswith(b"ready\n"):
            raise RunError(f"the sandbox did not start: {said.decode(errors='replace').strip()}")
        self._store.roots.add(self)

    def sandbox(
        self,
        script: str,
        variables: Mapping[str, str],
        network: bool = False,
        mounts: Mapping[str, Path] | None = None,
        limit_each_process: bool = True,
        **streams: Any,
    ) -> Child:
        """Starts a bash script as the first process of a new sandbox. `end` it in any case.

        `mounts` gives this machine's files, read-only, by their paths in the sandbox. With `limit_each_process`, an
        allocation past the memory limit fails at once, even if it only reserves the space.
        """
        flags = [*ISOLATION_FLAGS, *_layout(network), "--clearenv"]
        for name, value in variables.items():
            flags += ["--setenv", name, value]

        # The kernel is to kill these before the trainer. The mounts are made here, while their folders can be entered.
        before = ["echo 1000 > /proc/self/oom_score_adj"]
        for target, source in (mounts or {}).items():
            place = f"{SCRATCH}/mount-{next(self._store.numbers)}"
            before.append(f"{'mkdir' if source.is_dir() else 'touch'} {place}")
            before.append(shlex.join(["mount", "-n", "--rbind", str(source.resolve()), place]))
            flags += ["--ro-bind", place, target]

        limits = f"ulimit -c 0 -u {self._processes} -n {MAX_OPEN_FILES} -f {self._disk_mb * 1024}"
        if limit_each_process:
            limits += f" -d {self._memory_mb * 1024}"
        owner = sandbox_owner()
        as_owner = ["setpriv", f"--reuid={owner}", f"--regid={owner}", "--clear-groups"] if owner else []
        with _in_file("".join(f"{flag}\0" for flag in flags).encode()) as arguments, _in_file(seccomp_program()) as bpf:
            bubblewrap = [shutil.which("bwrap") or "bwrap", "--args", str(arguments), "--seccomp", str(bpf)]
            command = [*as_owner, *bubblewrap, "/bin/bash", "--norc", "-c", f"{limits} || exit; {script}", "bash"]
            launcher = ["sh", "-ec", "\n".join([*before, 'exec "$@"']), "sh", *command]
            return self._child(launcher, with_pids=True, pass_fds=[arguments, bpf], **streams)

    async def end(self, child: Child) -> int:
        """Kills a sandbox, and returns its status."""
        status = await child.end()
        self._children.discard(child)
        self._require_alive()
        return status

    async def list_changes(self) -> bytes:
        """For each file that differs from the image: the letter of its type, as `find` has it, its path and a NUL."""
        newer = ["-cnewer", _COPIED] if self._is_copy else []
        return await self._manage(["find", CHANGES, "!", "-type", "d", *newer, "-printf", r"%y/%P\0"])

    async def grow(self, megabytes: int) -> None:
        self._disk_mb += megabytes
        options = f"remount,{_size(self._disk_mb)}"
        await self._manage(["mount", "-n", "--options-mode", "ignore", "-o", options, SCRATCH])

    async def save_as_image(self) -> str:
        """For a root that started from the empty image."""
        image = f"{STORE}/image-{next(self._store.numbers)}"
        try:
            await self._manage(["cp", "-a", CHANGES, image])
        except RunError as error:
            raise RunError(f"{error}. All tasks' images together must fit in half of the memory.") from None
        return image

    async def close(self) -> None:
        self._store.roots.discard(self)
        keeper, self._keeper = self._keeper, None
        if keeper:
            await asyncio.gather(keeper.end(), *(child.end() for child in self._children))
            self._children.clear()

    def enforce_memory_limit(self) -> int:
        """Kills its sandboxes if their processes are over the limit. Returns the bytes of those and its files."""
        keeper = self._keeper
        if not keeper:
            return 0
        inside = f"/proc/{keeper.process.pid}/root"
        try:
            processes = [Path(entry.path) for entry in os.scandir(f"{inside}/proc") if entry.name.isdigit()]
            files = shutil.disk_usage(inside + SCRATCH).used
        except OSError:  # it is closing
            return 0

        # The first sum is quick, but counts the pages that a fork shares once for each process.
        used = _sum_fields(processes, "status", rb"(?:RssAnon|RssShmem|VmSwap|VmPTE)")
        if used > self._memory_mb * MB:
            used = _sum_fields(processes, "smaps_rollup", rb"(?:Pss_Anon|Pss_Shmem|SwapPss)")
            used += _sum_fields(processes, "status", b"VmPTE")
        if used > self._memory_mb * MB:
            for child in list(self._children):
                child.kill_sandbox(f"it used over {self._memory_mb:,} MB of memory")
        return used + files

    def give_up(self) -> None:
        """Frees its processes and its files at once. Its episode is dropped."""
        self._is_given_up = True
        self._store.roots.discard(self)
        if keeper := self._keeper:
            kill_children(keeper.process.pid)

    def _require_alive(self) -> Child:
        """Returns the keeper. If that has gone, what became of a command says nothing of the model."""
        if self._is_given_up:
            raise RunError("this machine ran short of memory. Lower --rollout.concurrency, or the workspaces' limits.")
        if not self._keeper or self._keeper.process.poll() is not None:
            raise RunError("the workspace has ended")
        return self._keeper

    def _child(self, command: Sequence[str], with_pids: bool, **streams: Any) -> Child:
        child = Child([*entering(self._require_alive().process.pid, with_pids), *command], **streams)
        self._children.add(child)
        return child

    async def _manage(self, command: Sequence[str]) -> bytes:
        """Runs one of this machine's programs beside the sandboxes, where it has all rights to their files."""
        child = self._child(command, with_pids=False)
        chunks = []
        while chunk := await child.read():
            chunks.append(chunk)
        await child.wait()
        output = b"".join(chunks)
        if await self.end(child):
            raise RunError(f"the sandbox failed: {output[-300:].decode(errors='replace').strip()}")
        return output


def _size(megabytes: int) -> str:
    return f"size={megabytes}m,nr_inodes={megabytes * FILES_PER_MB}"


def _layout(network: bool) -> list[str]:
    """Each folder above a mount is a mount too. Otherwise a program could move it away, and leave a link there."""
    flags = ["--as-pid-1", "--uid", "0", "--gid", "0", "--cap-add", "CAP_DAC_OVERRIDE", "--hostname", "workspace"]
    flags += ["--bind", ROOT, "/", "--bind", f"{ROOT}/etc", "/etc", "--chdir", "/"]
    flags += ["--ro-bind", _EMPTY_FILE, "/etc/ld.so.preload"]
    flags += ["--ro-bind-try", "/etc/resolv.conf" if network else _EMPTY_FILE, "/etc/resolv.conf"]
    settings = [str(path) for pattern in _SYSTEM_SETTINGS for path in Path("/etc").glob(pattern)]
    for path in (*SYSTEM_FOLDERS, *settings):
        flags += ["--ro-bind-try", path, path]
    if Path("/usr/src").is_dir():
        flags += ["--bind", f"{ROOT}/usr/src", "/usr/src"]

    for folder in ("/etc/ssl", "/etc/pki"):
        flags += ["--tmpfs", folder]
    for path in _CERTIFICATES:
        flags += ["--ro-bind-try", path, path]
    flags += ["--proc", "/proc", "--dev", "/dev", "--bind", f"{SCRATCH}/shm", "/dev/shm"]
    for folder in ("/etc/ssl", "/etc/pki", "/dev"):  # they have no limit on their size
        flags += ["--remount-ro", folder]
    return [*flags, "--share-net"] if network else flags


def _sum_fields(processes: Sequence[Path], file: str, names: bytes) -> int:
    """In bytes."""
    kilobytes = 0
    for process in processes:
        with contextlib.suppress(OSError):  # it has ended
            kilobytes += sum(map(int, re.findall(rb"\n" + names + rb":\s*(\d+)", (process / file).read_bytes())))
    return 1024 * kilobytes


@contextlib.contextmanager
def _in_file(data: bytes) -> Iterator[int]:
    """A descriptor to read it from. On a command line, other users could see it."""
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield file.fileno()
