"""The examples in the docs, run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, read_lines


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_plugin_example(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my_tools").mkdir()
    (folder / "word_count.json").write_text(blocks("docs/tools.md", "json")[0])
    (folder / "word_count.py").write_text(blocks("docs/tools.md", "python")[0])
    assert cli(*shlex.split(blocks("docs/tools.md", "sh")[-1])[1:]) == (0, '{"words": 3}\n', "")


def test_the_environment_and_task_examples(cli, tiny, tmp_path):
    (env := tmp_path / "brief.py").write_text(blocks("docs/environment.md", "python")[0])
    (data := tmp_path / "tasks.jsonl").write_text(blocks("docs/environment.md", "json")[0])
    flags = ["--steps=1", "--batch=1", "--rollout.max_new_tokens=4", "--out", tmp_path / "run"]
    assert cli("train", "--model", tiny(), "--env", env, "--data", data, *flags)[0] == 0
    assert {"reward/brevity", "reward/answer"} <= read_lines(tmp_path / "run/metrics.jsonl")[0].keys()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page}: {link}"


@pytest.mark.slow
def test_the_guide_runs_as_written_and_the_model_learns_the_tool(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(blocks("docs/guide.md", "sh"))
    done = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    [report] = read_lines(tmp_path / "results/report.json")
    assert report["call_accuracy"] > 0.5
    assert report["against"]["call_accuracy"]["p_value"] < 0.05
