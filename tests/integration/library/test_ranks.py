"""A script that torchrun starts."""

import subprocess

import pytest

import agentrl
from tests.helpers.files import ROOT
from tests.helpers.launching import torchrun
from tests.helpers.library import toy_keywords

SCRIPT = """
import os, pathlib, sys, torch, agentrl
from tests.helpers.library import toy_keywords

model, folder = sys.argv[1], pathlib.Path(sys.argv[2])
rank = os.environ["RANK"]
keywords = toy_keywords(model, folder / "run", resume=True, parallel={"mode": "fsdp"})
try:
    agentrl.train(**keywords | {"data": [{"prompt": rank}]})
except agentrl.InputError as error:
    (folder / f"refusal-{rank}").write_text(str(error))
agentrl.train(**keywords | {"steps": 2, "eval": {"data": [{"prompt": "Other"}]}})
run = agentrl.train(**keywords)
(folder / f"lines-{rank}").write_text(" ".join(line["phase"] for line in run.metrics))
"""


def test_every_rank_makes_its_own_objects_and_gets_the_run_also_in_several_calls(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    (tmp_path / "script.py").write_text(SCRIPT)
    command = torchrun(2, tmp_path / "script.py", tiny(), tmp_path)
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr[-6000:]

    for rank in range(2):
        assert "every rank must pass the same objects and rows" in (tmp_path / f"refusal-{rank}").read_text()
        assert (tmp_path / f"lines-{rank}").read_text() == "eval train train eval eval_again train eval"
    alone = agentrl.train(**toy_keywords(tiny(), tmp_path / "alone", steps=1))
    on_ranks = agentrl.Run(tmp_path / "run").metrics[1]
    assert on_ranks["grad_norm"] == pytest.approx(alone.metrics[1]["grad_norm"], rel=1e-3)
