"""Runs that earlier releases stored."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import agentrl
from agentrl.runs.episodes import read_episodes
from tests.helpers.files import STORED, read_lines


@pytest.mark.parametrize("version", [1, 2, "2-ppo", 3, "3-fsdp", "3-agent"])
def test_a_stored_run_of_each_format_opens_checks_and_resumes(cli, tmp_path, monkeypatch, version):
    """These folders are never to be edited or written again."""
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    before = read_lines(run := Path(f"v{version}", "metrics.jsonl"))
    status, out, _ = cli("replay", run := run.parent, "--limit=0")
    assert status == 0
    assert out.count("── train-") == 8
    assert out.count("── eval-") == 4
    assert "⟧" in out and "<|im_start|>user" in out
    assert cli("replay", run, "--check", "--html=report.html")[:2] == (
        0,
        "All 12 episodes give the recorded observations and rewards.\n",
    )
    assert cli("eval", "--model", run / "model", "--data=hard", "--eval.limit=1", "--rollout.max_new_tokens=2")[0] == 0
    status, _, err = cli("train", "--resume", "--out", run, "--steps=3")
    assert status == 0, err
    assert "Resuming after step 2" in err, err
    after = read_lines(run / "metrics.jsonl")
    assert after[: len(before)] == before
    assert after[len(before)]["step"] == 3
    assert after[len(before)]["logprob_gap"] < 1e-3
    state = load_file(run / "checkpoints/000003/trainer/state.safetensors")
    assert {value.item() for key, value in state.items() if key.startswith("adam/step")} == {3}


def test_a_stored_run_with_hints_a_search_and_an_automatic_rate_opens_checks_and_resumes(cli, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    out = cli("replay", "v3-auto", "--limit=0")[1]
    assert (out.count("hinted  It is 42."), out.count("searched  less likely")) == (4, 2)
    assert cli("replay", "v3-auto", "--check", "--html=report.html")[0] == 0

    before = load_file("v3-auto/checkpoints/000002/trainer/state.safetensors")
    status, _, err = cli("train", "--resume", "--out=v3-auto", "--steps=3")
    assert status == 0, err
    assert "Resuming after step 2" in err, err
    after = load_file("v3-auto/checkpoints/000003/trainer/state.safetensors")
    assert after["step_size/max_rate"] == before["step_size/max_rate"] > 0
    assert (len(before["guard/usual"]), len(after["guard/usual"]), after["guard/idle_steps"]) == (4, 6, 0)


def test_a_stored_run_with_ungraded_episodes_opens_checks_and_resumes(cli, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    episodes = read_episodes(Path("v4-agent/episodes/train-000001.jsonl"))
    kinds = {(episode.graded, episode.lacks_result) for episode in episodes}
    assert kinds == {(True, False), (False, False), (False, True)}

    status, out, _ = cli("replay", "v4-agent", "--check", "--html=report.html")
    assert (status, out.startswith("All ")) == (0, True), out
    status, _, err = cli("train", "--resume", "--out=v4-agent", "--steps=3")
    assert (status, "Resuming after step 2" in err) == (0, True), err


@pytest.mark.parametrize(("run", "has_grammars"), [("v4-forced", False), ("v5-agent", True)])
def test_a_stored_run_with_forced_calls_opens_checks_and_resumes(cli, tmp_path, monkeypatch, run, has_grammars):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    turns = [turn for episode in read_episodes(Path(run, "episodes/train-000001.jsonl")) for turn in episode.all_turns]
    assert any(turn.grammar and turn.top_logprobs and turn.repeat for turn in turns) == has_grammars

    status, out, _ = cli("replay", run, "--check", "--html=report.html")
    assert (status, out.startswith("All ")) == (0, True), out
    status, _, err = cli("train", "--resume", "--out", run, "--steps=2")
    assert (status, "Resuming after step 1" in err) == (0, True), err
    assert read_lines(Path(run, "metrics.jsonl"))[-1]["logprob_gap"] < 1e-3


def even(episode):
    return float(episode.task.messages[-1]["content"].endswith(("0", "2", "4", "6", "8"))) + episode.ids[-1] / 1000


def test_a_stored_run_from_python_resumes_with_its_rows_its_split_and_its_retired_task(cli, tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert cli("replay", "v4-python", "--html=report.html")[0] == 0
    [retired] = {e.task.id for e in agentrl.Run("v4-python").episodes("train", 2) if e.reward >= 1}
    sampled_ahead = [episode.ids for episode in read_episodes(next(Path("v4-python").rglob("ahead/*.jsonl")))]

    run = agentrl.train(resume=True, out="v4-python", reward={"functions": [even]}, steps=9)
    assert {e.task.id for e in run.episodes("eval", 9)} == {e.task.id for e in run.episodes("eval", 0)}
    assert retired not in {episode.task.id for step in range(3, 10) for episode in run.episodes("train", step)}
    assert [episode.ids for episode in run.episodes("train", 3)] == sampled_ahead
    assert "eval_again" not in [line["phase"] for line in run.metrics]


def test_a_run_from_a_later_release_is_refused(cli, tmp_path):
    (tmp_path / "run.json").write_text('{"version": 99}')
    for command in (["replay", tmp_path], ["train", "--resume", "--out", tmp_path]):
        status, _, err = cli(*command)
        assert status == 2
        assert "later release" in err
