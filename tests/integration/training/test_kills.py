"""Long runs in real processes: killed again and again, and watched for leaks."""

import json
import os
import subprocess
import sys
from statistics import median

import pytest

from tests.helpers.files import ROOT
from tests.helpers.leaks import measured_environ
from tests.helpers.runs import TOY_ENV, record, resumable_flags, toy_flags


@pytest.fixture
def flags(tiny, tmp_path):
    return resumable_flags(tmp_path, tiny())


@pytest.mark.parametrize("more", ["--checkpoint.every=1", "--lora.rank=0 --optim.lr=0.001 --warm_start.lr=0.01"])
def test_a_run_killed_again_and_again_equals_an_unbroken_one(flags, tmp_path, more):
    run = tmp_path / "run"
    command = [sys.executable, ROOT / "tests/helpers/kills.py", more, "12", run, *flags, "--steps=36", *more.split()]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kills = json.loads(done.stdout)
    assert len(kills) == 12, kills
    assert sum(kill["half_saved"] for kill in kills) >= 2, kills
    lines, files = record(run)
    assert (lines, files) == record(tmp_path / "run-unbroken")
    assert all(line["grad_norm"] > 0 for line in lines if line["phase"] == "train")
    assert any(line.get("turns", 0) > 1 for line in lines)
    assert not list(run.rglob("*.partial"))


def test_memory_stays_flat_over_500_steps(tiny, tmp_path):
    flags, log = toy_flags(tmp_path, tiny(), 500), tmp_path / "memory"
    note = f"from tests.helpers import leaks; print(leaks.allocated_megabytes(), file=open({str(log)!r}, 'a'))"
    measure = f"{note}\n    return [sum"
    (tmp_path / "toy.py").write_text(TOY_ENV.replace("return [sum", measure))
    more = ["--optim.lr=0.0003", "--group=8", "--rollout.max_new_tokens=10", "--eval.every=50", "--checkpoint.every=25"]
    command = [sys.executable, "-m", "agentrl", *flags, *more]
    subprocess.run(command, check=True, capture_output=True, env=measured_environ())
    megabytes = [float(line) for line in log.read_text().split()]
    print(f"megabytes: {median(megabytes[50:100]):.1f} then {median(megabytes[-50:]):.1f}")
    assert median(megabytes[-50:]) - median(megabytes[50:100]) < 10


NEW_SHAPES = """
from agentrl.cli.process import prepare_process
prepare_process()
import torch
from agentrl.model.cpu import onednn
from tests.helpers.leaks import allocated_megabytes

weight = onednn.pack_weight(torch.ones(64, 32))
for rows in range(1, 901):
    onednn.linear_kernel(torch.ones(rows, 32), weight)
    if rows % 300 == 0:
        print(allocated_megabytes())
"""


def test_the_commands_cache_of_kernels_stops_growing():
    environ = os.environ | {"PYTHONMALLOC": "malloc"}
    environ = {name: value for name, value in environ.items() if not name.endswith("_CACHE_CAPACITY")}
    printed = subprocess.check_output([sys.executable, "-c", NEW_SHAPES], env=environ, text=True)
    early, _, late = map(float, printed.split())
    assert late - early < 10
