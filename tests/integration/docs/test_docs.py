"""The examples in the docs, run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from agentrl.training.setup.env_classes import load_environment
from tests.helpers.episodes import make_runner, play
from tests.helpers.files import ROOT, read_lines
from tests.helpers.runs import toy_flags


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_plugin_examples(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "my_tools").mkdir()
    for name, text in zip(("shout.py", "word_count.py"), blocks("docs/how-to/tools.md", "python"), strict=True):
        (folder / name).write_text(text)
    (folder / "word_count.json").write_text(blocks("docs/how-to/tools.md", "json")[0])
    (folder / "town.yaml").write_text(blocks("docs/how-to/tools.md", "yaml")[0])
    [command] = (block for block in blocks("docs/how-to/tools.md", "sh") if "call word_count" in block)
    assert cli(*shlex.split(command)[1:]) == (0, '{"words": 3}\n', "")
    assert cli("tools", "call", "shout", '{"text": "hi"}', "--tools", folder)[1] == '"HI!"\n'
    assert cli("tools", "call", "find_town", '{"zip": "02134"}', "--tools", folder)[1] == '{"town": "Allston"}\n'


def test_the_environment_reward_task_and_prediction_examples(cli, tiny, tmp_path):
    for name, text in zip(
        ("rewards.py", "twice.py", "notes.py"), blocks("docs/how-to/environments.md", "python"), strict=True
    ):
        (tmp_path / name).write_text(text.replace("def brevity", "def short"))
    (data := tmp_path / "tasks.jsonl").write_text(blocks("docs/reference/data.md", "json")[0])
    flags = ["--env", tmp_path / "twice.py", "--data", data, "--reward.functions", tmp_path / "rewards.py:short"]
    flags += ["--steps=1", "--batch=1", "--rollout.max_new_tokens=4", "--reward.weights.brevity=2"]
    assert cli("train", "--model", tiny(), *flags, "--out", tmp_path / "run")[0] == 0
    assert {"reward/short", "reward/answer"} <= read_lines(tmp_path / "run/metrics.jsonl")[0].keys()
    episode = play(make_runner(env=load_environment(str(tmp_path / "twice.py"))), ["Five.", "Yes."])
    assert episode.turn_rewards == ({"brevity": -0.05}, {"brevity": -0.04})
    (saved := tmp_path / "saved.jsonl").write_text(blocks("docs/how-to/evaluation.md", "json")[0])
    assert json.loads(cli("eval", "--data", data, "--predictions", saved, "--json")[1])["accuracy"] == 1


def test_the_environment_with_settings_and_tasks(cli, terse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("notes.py").write_text(blocks("docs/how-to/environments.md", "python")[2])
    [command] = (block for block in blocks("docs/how-to/environments.md", "sh") if "notes.py" in block)
    status, _, err = cli(*shlex.split(command)[1:], "--model", terse, "--steps=1", "--batch=2", "--out=run")
    assert status == 0, err
    evaluated, trained, _ = read_lines(tmp_path / "run/metrics.jsonl")
    assert (evaluated["rows"], evaluated["accuracy"], trained["dropped"]) == (1, 0, 0)


def test_the_loss_and_advantage_examples(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(blocks("docs/how-to/objectives.md", "python")[0])
    [command] = (block for block in blocks("docs/how-to/objectives.md", "sh") if "mine.py" in block)
    assert cli(*toy_flags(tmp_path, tiny(), 1), *shlex.split(command)[2:])[0] == 0
    [line] = (line for line in read_lines(tmp_path / "run/metrics.jsonl") if line["phase"] == "train")
    assert line["loss/ratio"] == pytest.approx(1, abs=1e-3)
    assert line["grad_norm"] > 0


def test_the_api_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/how-to/python-api.md", "python")[0], {})
    assert [float(line.split()[1]) > 0 for line in capsys.readouterr().out.splitlines()] == [True, True]


def test_the_python_example_trains_evaluates_and_resumes(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = f"model={tiny()!r}, template='chatml', rollout={{'max_new_tokens': 2}}, curriculum={{'search': 0}}, steps=2"
    first, resuming = blocks("docs/how-to/python.md", "python")
    first = first.replace("steps=2", small).replace("run.model", "run.model, rollout={'max_new_tokens': 2}")
    exec(first + resuming, names := {})
    assert [line["step"] for line in names["run"].metrics if line["phase"] == "train"] == [1, 2, 3]
    assert names["scores"]["rows"] == 1


def test_the_example_log_reads_as_its_page_shows(cli, tmp_path):
    log = tmp_path / "logs.jsonl"
    log.write_bytes(subprocess.check_output([sys.executable, ROOT / "examples/logs/parcel_desk.py"]))
    status, _, err = cli("data", log)
    assert status == 0, err
    assert err.endswith(blocks("docs/how-to/logs.md", "text")[0])


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")]:
        for link, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page}: {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], f"{page}: {anchor}"


def test_the_tutorial_runs_as_written_and_the_model_learns_the_tool(tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    script = "".join(blocks("docs/tutorial.md", "sh"))
    done = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    [report] = read_lines(tmp_path / "results/report.json")
    assert report["accuracy"] > 0.5
    assert report["against"]["accuracy"]["p_value"] < 0.05
