"""Ending child processes and waiting for their output. Windows has no process groups, alarms or `select` on pipes.

It needs only the standard library, since it also runs in an agent's own interpreter.
"""

import contextlib
import faulthandler
import os
import selectors
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Protocol

from agentrl.errors import InputError
from agentrl.system.timeouts.ticks import ticks


def require_linux(what: str, advice: str) -> None:
    """Raises InputError on any other system."""
    if sys.platform != "linux":
        raise InputError(f"{what} needs Linux. {advice}")


class ChildProcess(Protocol):
    """A process of `subprocess`'s or of asyncio's."""

    @property
    def pid(self) -> int: ...

    @property
    def returncode(self) -> int | None: ...


def kill_tree(process: ChildProcess) -> None:
    """Kills a process, its descendants, and the process groups that any of them leads. It may have ended.

    Start it with `start_new_session`, since an orphan is found only by its group.
    """
    if process.returncode is None:
        _kill_tree_of(process.pid)
    elif sys.platform != "win32":  # its id may be another process's by now, unless its group lives on
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def kill_own_tree() -> None:
    """Kills this process, as `kill_tree` would."""
    _kill_tree_of(os.getpid())


def _kill_tree_of(root: int) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(root)], capture_output=True)
    else:
        pids = [root]
        for pid in pids:  # it grows on the way
            pids += _children_of(pid)
        for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
            for kill in (os.killpg, os.kill):
                with contextlib.suppress(OSError):  # it has ended, or leads no group
                    kill(pid, signal.SIGKILL)


def _children_of(pid: int) -> list[int]:
    if sys.platform != "linux":
        return [int(word) for word in subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split()]

    children: list[int] = []
    with contextlib.suppress(OSError):  # it has ended
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                children += map(int, (thread / "children").read_text().split())
    return children


def read_line(pipe: IO[bytes], timeout: float) -> bytes | None:
    """A child's next line, or None if it stays silent for `timeout` seconds. After None, kill the child."""
    if sys.platform == "win32":
        lines: list[bytes] = []
        reader = threading.Thread(target=lambda: lines.append(pipe.readline()), daemon=True)
        reader.start()
        for tick in ticks(timeout):
            reader.join(tick)
        return lines[0] if lines else None

    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        if not any(map(selector.select, ticks(timeout))):
            return None
    return pipe.readline()


@contextlib.contextmanager
def dying_after(seconds: int) -> Iterator[None]:
    """Ends this process if the block takes longer than that, even inside C code."""
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            yield
        finally:
            faulthandler.cancel_dump_traceback_later()
    else:
        signal.alarm(seconds)
        try:
            yield
        finally:
            signal.alarm(0)
