"""Runs in processes of their own, on an environment that hangs, raises and exits."""

import signal
import subprocess
import sys
from statistics import median

import pytest

from tests.helpers.faults import assert_each_was_closed_once, faulty_flags
from tests.helpers.files import read_lines
from tests.helpers.leaks import measured_environ
from tests.helpers.processes import wait_until


@pytest.mark.parametrize("env_class", ["Faulty", "AsyncFaulty"])
def test_a_soak_with_a_fault_in_one_episode_of_twenty_finishes_and_leaks_nothing(terse, tmp_path, env_class):
    flags = faulty_flags(tmp_path, terse, env_class, steps=200)
    done = subprocess.run(
        [sys.executable, "-m", "agentrl", *flags], capture_output=True, text=True, env=measured_environ()
    )

    assert done.returncode == 0, done.stderr[-3000:]
    steps = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if line["phase"] == "train"]
    assert len(steps) == 200
    assert all(line["episodes"] + line["dropped"] == 8 and line["logprob_gap"] < 1e-3 for line in steps)
    assert done.stderr.count("Traceback") == 1
    for call in ("reset()", "step()", "succeeded()", "the reward low_ids"):
        assert f"{call} did not return within 0.5 seconds" in done.stderr
    assert_each_was_closed_once(tmp_path / "log")

    events = [event for event in read_lines(tmp_path / "log") if event["event"] == "open"]
    measures = [event for event in events if "megabytes" in event]
    print(len(events), "opened,", sum(bool(event["fault"]) for event in events), "faulty,", end=" ")
    print(sum(line["dropped"] for line in steps), "dropped")
    # Up to 5 environments are open, and each has a thread, a child and a pipe.
    for name, most_growth in {"megabytes": 10, "threads": 4, "processes": 4, "files": 8}.items():
        early = median(measure[name] for measure in measures[15:35])
        late = median(measure[name] for measure in measures[-20:])
        print(f"{name}: {early:.1f} then {late:.1f}")
        assert late - early <= most_growth


@pytest.mark.parametrize("env_class", ["Faulty", "AsyncFaulty"])
def test_ctrl_c_closes_every_environment_even_one_that_hangs(terse, tmp_path, env_class):
    flags = [*faulty_flags(tmp_path, terse, env_class, steps=200, every=61), "--rollout.timeout=600"]
    log = tmp_path / "log"

    with subprocess.Popen([sys.executable, "-m", "agentrl", *flags], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: process.poll() is not None or (log.exists() and '["hang", "step"]' in log.read_text()), 900)
        process.send_signal(signal.SIGINT)
        err = process.communicate(timeout=300)[1]

    assert process.returncode == 128 + signal.SIGINT, err
    assert "Traceback" not in err, err
    assert_each_was_closed_once(log)


SIGNALLED_IN_CLOSE = """
import asyncio, signal, time
from agentrl import Environment
from agentrl.model.distributed import interrupts
from agentrl.rollout.instance import open_instance

class Slow(Environment):
    async def reset(self, task): ...
    async def step(self, reply): ...
    async def close(self):
        signal.raise_signal(signal.SIGINT)
        print("closed")
        time.sleep(SECONDS)

async def main():
    async with open_instance(Slow, timeout=600, alone=True):
        pass
    await asyncio.sleep(600)

interrupts.install()
asyncio.run(main())
"""


@pytest.mark.parametrize("blocks_for", [0, 600])
def test_ctrl_c_does_not_cut_a_close_short_unless_that_blocks(blocks_for):
    script = SIGNALLED_IN_CLOSE.replace("SECONDS", str(blocks_for))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (128 + signal.SIGINT, "closed\n", "")
