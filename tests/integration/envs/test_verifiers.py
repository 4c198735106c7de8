"""The verifiers example, on the real package, with its subprocess runtime."""

import subprocess

import pytest

from tests.helpers.files import ROOT
from tests.helpers.other_envs import train_one_step
from tests.helpers.processes import require

PYTHON = ROOT / ".venv-verifiers/bin/python"


def test_a_missing_taskset_is_told_without_a_traceback():
    require(PYTHON.exists(), "needs the verifiers package: run make others")
    result = subprocess.run([PYTHON, ROOT / "examples/verifiers/agent.py", "capitols"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "put its folder on PYTHONPATH" in result.stderr
    assert "Traceback" not in result.stderr


def test_the_example_trains_on_the_tasksets_rewards(cli, terse, tmp_path, monkeypatch):
    require(PYTHON.exists(), "needs the verifiers package: run make others")
    monkeypatch.chdir(ROOT)
    for name in ("PRIME_INFERENCE_URL", "PRIME_API_BASE_URL", "OPENAI_BASE_URL"):  # should it miss the episode's URL
        monkeypatch.setenv(name, "http://127.0.0.1:0")
    rows = subprocess.check_output([PYTHON, "examples/verifiers/agent.py", "capitals", "--limit=4"])
    (data := tmp_path / "tasks.jsonl").write_bytes(rows)

    flags = [f"--data={data}", "--group=3", "--eval.every=0"]
    line, episodes = train_one_step(cli, tmp_path, terse, "examples/verifiers/recipe.yaml", *flags)

    assert line["branches"] == 1
    for episode in episodes:
        assert episode.messages[0] == episode.task.messages[0]
        capital = ["Canberra", "Ottawa", "Cairo", "Budapest"][episode.task.extra["index"]]
        reply = episode.replies[0].content.strip()
        assert episode.rewards["agent"] == pytest.approx(0.5 * len(capital) / max(len(capital), len(reply)))
