"""An environment that hangs, raises and exits in every place where one can. It is loaded by path, like a user's.

Each instance holds a file and a child process, and writes to `log` when it is opened and closed.
"""

import asyncio
import itertools
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil

from agentrl import Environment, Observation, Step
from tests.helpers.leaks import allocated_megabytes

FAULTS = list(itertools.product(("hang", "raise", "exit"), ("reset", "step", "succeeded", "reward")))
numbers = itertools.count(1)


def strike(fault, place):
    if fault == ["raise", place]:
        raise RuntimeError(f"a fault in {place}")
    if fault == ["exit", place]:
        sys.exit(0)
    while fault == ["hang", place]:
        time.sleep(0.01)


def low_ids(episode):
    strike(episode.state["fault"], "reward")
    return sum(0.98**token for token in episode.turns[0].output_ids) / 6


class Faulty(Environment):
    """One instance in `every` has a fault, and they take the faults in turn."""

    rewards = (low_ids,)

    def __init__(self, tools=(), *, log: Path, every: int = 20):
        self.log = log
        self.number = next(numbers)
        self.fault = list(FAULTS[self.number // every % len(FAULTS)]) if self.number % every == 0 else None
        self.child = None
        self.note("open")

    def note(self, event):
        line = {"event": event, "number": self.number, "fault": self.fault}
        if self.number % 16 == 0 and event == "open":
            process = psutil.Process()
            line["megabytes"] = allocated_megabytes() if "PYTHONMALLOC" in os.environ else None
            line["threads"] = threading.active_count()
            line["files"] = process.num_fds()
            line["processes"] = len(process.children())
        with self.log.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def load_tasks(self, split):
        for number in range(4):
            yield {"prompt": f"Say {split} {number}"}

    def reset(self, task):
        self.child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        strike(self.fault, "reset")
        return Observation(task.messages, state={"fault": self.fault})

    def step(self, reply):
        strike(self.fault, "step")
        return Step(done=True)

    def succeeded(self, episode):
        strike(self.fault, "succeeded")
        return episode.turns[0].output_ids[0] % 2 == 0

    def close(self):
        if self.child:
            self.child.communicate()
        self.note("close")


class AsyncFaulty(Faulty):
    """The same on the event loop. Its `step` hangs at an `await`, and the others by blocking the loop."""

    async def reset(self, task):
        return super().reset(task)

    async def step(self, reply):
        if self.fault == ["hang", "step"]:
            await asyncio.Event().wait()
        return super().step(reply)

    async def close(self):
        await asyncio.sleep(0)
        super().close()
