"""When the local engine waits for tools, and when it stops."""

import asyncio
import subprocess
import sys
import threading
import time

import pytest

from agentrl.config.settings import LocalSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local import patience
from agentrl.engines.local.engine import LocalEngine
from agentrl.engines.local.patience import POLLS_PER_LOOK, Patience
from tests.helpers.files import read_lines
from tests.helpers.models import make_policy
from tests.helpers.runs import toy_flags

# In the second step, one episode's tool returns only when all the others have ended.
GATED_ENV = """
import asyncio
from agentrl import Environment, Observation, Step

begun, ended = [], []

class Gated(Environment):
    async def reset(self, task):
        self.turns = 0
        return Observation(task.messages)

    async def step(self, reply):
        self.turns += 1
        if self.turns == 1:
            begun.append(self)
        while self in begun[8:9] and len(ended) < 15:
            await asyncio.sleep(0.01)
        if self.turns == 2:
            ended.append(self)
        return Step([{"role": "user", "content": "More."}], self.turns == 2, {"length": len(reply.text)})
"""


def test_a_run_goes_on_past_a_slow_tool_and_says_from_which_step(cli, terse, tmp_path, monkeypatch):
    of_other_tests = {thread.native_id for thread in threading.enumerate()}
    wants_cpu = patience._wants_cpu
    monkeypatch.setattr(patience, "_wants_cpu", lambda thread: thread not in of_other_tests and wants_cpu(thread))
    flags = toy_flags(tmp_path, terse)
    (tmp_path / "toy.py").write_text(GATED_ENV)
    more = "--eval.every=0 --loss.advantage=group --curriculum.search=0 --rollout.max_new_tokens=64"

    status, _, err = cli(*flags, *more.split())

    assert status == 0, err
    assert err.count("can't be repeated bit for bit") == 1
    lines = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if line["phase"] == "train"]
    assert [line.get("stopped_waiting") for line in lines] == [None, 1, 1]


@pytest.mark.parametrize(("repeatable", "first"), [(True, "slow"), (None, "quick"), (False, "quick")])
def test_only_a_run_that_must_repeat_waits_whatever_it_costs(tiny, monkeypatch, repeatable, first):
    monkeypatch.setattr(patience, "PATIENCE_SECONDS", -1)
    engine = LocalEngine(LocalSettings(repeatable=repeatable))
    events = []

    async def episode(name):
        with engine.episode():
            if name == "slow":
                await asyncio.sleep(0.2) if repeatable else await quick_is_done.wait()
                events.append(name)
            await engine.generate((5, 6), SamplingParams(1.0, 2, frozenset()))
            events.append(name)
            quick_is_done.set()

    async def play():
        await engine.update_weights(make_policy(tiny()), 0)
        await asyncio.gather(episode("slow"), episode("quick"))

    quick_is_done = asyncio.Event()
    asyncio.run(play())
    assert events[0] == first
    assert engine.stopped_waiting == (repeatable is None)


@pytest.mark.parametrize(
    ("waits", "wait_seconds", "step_seconds", "wants_cpu", "cpu_share", "is_used_up"),
    [
        (1000, 0.07, 0, False, 0, False),  # quick tools, however many
        (1, 600, 0, True, 0.01, False),  # a quick tool's start on a machine that is all but stalled
        (1, 5, 0, True, 1, False),  # its start on an idle one
        (100, 1, 15, False, 0, False),  # waits that are short beside the sampling
        (1, 3, 0, False, 0, True),
        (100, 0.1, 0.05, False, 0, True),
        (5, 3, 0.05, True, 1, True),  # tools that compute
    ],
)
def test_what_uses_up_the_patience(monkeypatch, waits, wait_seconds, step_seconds, wants_cpu, cpu_share, is_used_up):
    clock = 0.0
    monkeypatch.setattr(patience, "_look", lambda: patience._Activity(wants_cpu, cpu_share * clock))
    left = Patience(0.001)
    seen = []
    for _ in range(waits):
        for _ in range(round(wait_seconds * 1000)):
            clock += 0.001
            left.waited()
        seen.append(left.is_used_up)
        left.sampled(step_seconds)
    assert any(seen) == is_used_up


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a core")
def test_a_process_that_wants_a_core_is_not_taken_for_a_sleeping_one():
    before = patience._look().cpu_seconds
    with subprocess.Popen(
        [sys.executable, "-c", "print(flush=True)\nwhile True: pass"], stdout=subprocess.PIPE
    ) as tool:
        try:
            tool.stdout.readline()
            assert all(patience._look().wants_cpu for _ in range(POLLS_PER_LOOK))
            while patience._look().cpu_seconds < before + 0.2:
                time.sleep(0.01)
        finally:
            tool.kill()
    assert patience._look().cpu_seconds >= before + 0.1  # its time still counts
