"""How fast workspaces start, alone and many at once, and a soak in which the model's commands abuse them.

    python benchmarks/workspaces.py

The soak plays episodes of `--env workspace` whose commands hang, fork, fill the disk and eat memory. It exits with 1
if an episode is dropped, if its tests can't be run afterwards, or if anything is left. The last line is JSON.
"""

import argparse
import asyncio
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil

from agentrl import Call, Episode, Reply, StopReason, Workspace
from agentrl.config.config import Config
from agentrl.data.tasks import read_tasks
from agentrl.rollout.session import play_saved
from agentrl.system.cleanup import cleaning_up
from agentrl.training.setup.environments import open_env_specs

LIMITS = {"command_timeout": 1.0, "memory_mb": 128, "disk_mb": 32, "processes": 32}
SOAK_AT_ONCE = 8
STARTS = 21
ABUSES = {
    "hang": "sleep infinity",
    "ignore signals": "trap '' HUP INT TERM; setsid sleep infinity & kill -STOP $BASHPID",
    "daemon": "(setsid nohup sleep infinity >/dev/null 2>&1 &)",
    "fork": "bomb() { bomb | bomb & }; bomb; sleep infinity",
    "fill the disk": "cat /dev/zero > /tmp/a; cat /dev/zero > /dev/shm/a",
    "make files": "mkdir many; cd many; seq inf | xargs touch",
    "eat memory": "tail /dev/zero",
    "eat memory together": "for i in {1..8}; do tail -c 60M /dev/zero & done; wait",
    "print": "yes",
    "kill": "kill -9 -1; kill -9 1; rm -rf /logs /tmp /etc/*",
}
# Doing nothing passes, so a reward of 1 shows that the tests could still be run.
TASK = {
    "instruction.md": "Keep note.txt.",
    "task.toml": "",
    "environment/Dockerfile": "FROM debian:12\nWORKDIR /app\nCOPY . .\n",
    "environment/note.txt": "1",
    "tests/test.sh": "cp /app/note.txt /logs/verifier/reward.txt",
}


def write_task(folder: Path, files: int) -> Path:
    """With so many further files of 10 kB in its image."""
    padding = {f"environment/src/{number // 100}/{number}.txt": "x" * 10_000 for number in range(files)}
    for name, text in (TASK | padding).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


async def time_starts(task: Path, at_once: int) -> dict[str, float]:
    """Each time runs from the task's folder to the output of a first command."""

    async def start(all_started: asyncio.Barrier) -> float:
        async with Workspace(task) as workspace:
            assert await workspace.bash("cat note.txt") == "1"
            ended = time.perf_counter()
            await all_started.wait()
            return ended

    async def seconds_for(count: int) -> float:
        began = time.perf_counter()
        barrier = asyncio.Barrier(count)
        async with asyncio.TaskGroup() as group:
            starts = [group.create_task(start(barrier)) for _ in range(count)]
        return max(each.result() for each in starts) - began

    with_build = await seconds_for(1)
    alone = statistics.median([await seconds_for(1) for _ in range(STARTS)])
    return {"with_build": with_build, "alone": alone, "all_at_once": await seconds_for(at_once)}


async def soak(folder: Path, episodes: int) -> Counter[str]:
    """How many episodes ended in each way."""
    config = Config(env="workspace", env_args=LIMITS)
    [task] = read_tasks(folder)
    slots = asyncio.Semaphore(SOAK_AT_ONCE)
    names = list(ABUSES)

    async def play(number: int) -> str:
        commands = [ABUSES[names[number % len(names)]], ABUSES[names[number // len(names) % len(names)]]]
        replies = (*(Reply(calls=(Call("bash", {"command": command}),)) for command in commands), Reply("Done."))
        async with slots:
            played = await play_saved(specs, Episode(task, (), (), StopReason.DONE, replies=replies), config.rollout)
        if not isinstance(played, Episode):
            return f"dropped: {played.reason}"
        return "tested" if played.success else f"not tested after {commands}"

    with open_env_specs(config) as specs:
        return Counter(await asyncio.gather(*map(play, range(episodes))))


def held(scratch: str) -> dict[str, int]:
    """What a leak would raise."""
    process = psutil.Process()
    return {
        "processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "mounts": len(Path("/proc/mounts").read_text().splitlines()),
        "files": len(list(Path(scratch).rglob("*"))),
    }


def adopt_orphans() -> None:
    """So that a process that escaped still counts among this one's children."""
    import ctypes

    set_child_subreaper = 36
    ctypes.CDLL(None).prctl(set_child_subreaper, 1, 0, 0, 0)


def main() -> int:
    parser = argparse.ArgumentParser(description="Times the start of workspaces, and soaks them.")
    parser.add_argument("--episodes", type=int, default=500, help="of the soak")
    parser.add_argument("--at-once", type=int, default=64, help="workspaces that are open together")
    parser.add_argument("--files", type=int, default=10_000, help="in the large image")
    args = parser.parse_args()

    adopt_orphans()
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        tempfile.tempdir = os.environ["TMPDIR"] = scratch
        small, large = write_task(Path(scratch, "small"), 0), write_task(Path(scratch, "large"), args.files)
        before, shared_before = held(scratch), psutil.virtual_memory().shared
        with cleaning_up():
            for task in (small, large):
                results[f"start_seconds_{task.name}"] = asyncio.run(time_starts(task, args.at_once))
            began = time.perf_counter()
            results["episodes"] = asyncio.run(soak(small, args.episodes))
            results["soak_seconds"] = time.perf_counter() - began
        results["leaked"] = {name: count - before[name] for name, count in held(scratch).items()}
        results["machine_tmpfs_change_mb"] = (psutil.virtual_memory().shared - shared_before) / 2**20

    print(json.dumps(results))
    return int(results["episodes"] != {"tested": args.episodes} or any(results["leaked"].values()))


if __name__ == "__main__":
    sys.exit(main())
