"""Trains while being killed at seeded random moments, and prints what each kill left. Run by test_kills.py.

Attempts are forked from this process, so that torch is imported only once.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import transformers

import agentrl.training.loop  # noqa: F401
from agentrl.cli import main


def stopped_while(until, pid):
    """Stops the process if `until` still holds then. Otherwise a busy machine could let the moment pass."""
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    if until():
        return True
    os.kill(pid, signal.SIGCONT)
    return False


def attempt(flags, until):
    """True if it was killed when `until` came true, False if it finished first."""
    if not (pid := os.fork()):
        os.dup2(2, 1)
        os._exit(main(flags))
    while not (until() and stopped_while(until, pid)):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            assert status == 0
            return False
        time.sleep(0.0005)
    os.kill(pid, signal.SIGKILL)
    return os.waitpid(pid, 0)[1] == signal.SIGKILL


def moment(rng, run, kind):
    def steps():
        return {(p.name, p.stat().st_mtime_ns) for p in run.glob("metrics.jsonl")}

    begun, seen, due, delay = time.time_ns(), set(), [], rng.random()

    def until():
        if kind == "starting":
            return time.time_ns() - begun > delay * 0.5e9
        if kind == "saving":  # in a save of this attempt, not at what an earlier one left
            try:
                fresh = [p for p in run.glob("checkpoints/.*.partial") if p.stat().st_mtime_ns > begun]
            except FileNotFoundError:
                return False
            seen.update(p.name for p in fresh)
            return bool(fresh) and len(seen) > 2 * delay
        seen.update(steps())
        due.extend([time.monotonic() + 0.2 * rng.random()] * (len(seen) > 2 + 4 * delay and not due))
        return bool(due) and time.monotonic() > due[0]

    return until


if __name__ == "__main__":
    transformers.LlamaForCausalLM  # noqa: B018 (imports it)
    seed, count, run, *flags = sys.argv[1:]
    rng, run, left = random.Random(seed), Path(run), []
    attempt([*flags, f"--out={run}-unbroken"], lambda: False)
    flags += [f"--out={run}", "--resume"]
    for kind in rng.sample(["starting", "saving", "training", "training"] * (int(count) // 4), int(count)):
        if attempt(flags, moment(rng, run, kind)):
            left.append({"kind": kind, "half_saved": any(run.glob("checkpoints/.*.partial"))})
    attempt(flags, lambda: False)
    print(json.dumps(left))
