"""A run in a process of its own, stopped by a signal."""

import signal
import subprocess
import sys

import pytest

from tests.helpers.files import contents
from tests.helpers.processes import wait_until
from tests.helpers.runs import record, resumable_flags


@pytest.fixture
def flags(tiny, tmp_path):
    return resumable_flags(tmp_path, tiny())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda how: how.name)
def test_a_signal_saves_and_exits_and_no_second_process_can_write_meanwhile(cli, flags, tmp_path, how):
    """SIGINT comes while a step is sampled. The others come between two updates of one step, which is then finished."""
    kill = f"os.kill(os.getpid(), {int(how)})"
    wait = f"pathlib.Path({str(tmp_path / 'there')!r}).touch(); sys.stdin.read(); {kill}"
    target = (
        "agentrl.rollout.runner.RolloutRunner.play_groups"
        if how == signal.SIGINT
        else "agentrl.algorithms.trainer.Trainer.forward_backward"
    )
    script = f"""
import os, pathlib, signal, sys, agentrl.training.loop, agentrl.cli
signal.signal(signal.SIGHUP, signal.SIG_DFL)
real, calls = {target}, []
def hook(*arguments, **options):
    calls.append(1)
    if len(calls) == {4 if how == signal.SIGINT else 3 + 6}:
        {wait}
    return real(*arguments, **options)
{target} = hook
sys.exit(agentrl.cli.main(sys.argv[1:]))
"""
    flags += ["--checkpoint.every=0", "--eval.every=0"]
    command = [sys.executable, "-c", script, *flags, "--out", run := tmp_path / "run"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: (tmp_path / "there").exists() or process.poll() is not None)
        before, (status, _, refusal) = contents(run), cli("train", "--resume", "--out", run)
        assert status == 2
        assert "another process" in refusal
        assert contents(run) == before
        err = process.communicate("")[1]
    assert process.returncode == 128 + how, err
    assert "Traceback" not in err, err
    assert "--resume" in err, err
    assert [path.name for path in (run / "checkpoints").iterdir()] == ["000003"]
    assert cli("train", "--resume", "--out", run)[0] == cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    assert record(run) == record(tmp_path / "unbroken")
