"""Claude Code, Codex and mini-swe-agent as their makers publish them, by the recipes in examples/coding_agents.

Each has public hosts as its defaults. Here it runs only in a workspace, which has nothing but its own loopback, a
scratch HOME and a made-up key. The recipes turn telemetry and updates off.
"""

import json
import re
import shutil

import pytest

from agentrl.runs.episodes import read_episodes
from agentrl.system.cleanup import cleaning_up
from tests.helpers.agents import play_in_workspace
from tests.helpers.episodes import call
from tests.helpers.files import ROOT, read_lines
from tests.helpers.processes import require
from tests.helpers.scripted_model import save_scripted_model
from tests.helpers.workspaces import REWARD, write_task

RECIPES = ROOT / "examples/coding_agents"
PROGRAMS = ROOT / ".venv-coding-agents"

# By recipe: its shell tool, that one's parameter, and the reply that ends its episode.
AGENTS = {
    "claude_code": ("Bash", "command", "That is all."),
    "codex": ("exec_command", "cmd", "That is all."),
    "mini_swe_agent": ("bash", "command", call("bash", command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")),
}

# The model draws six digits, and the tests pay them as decimals. So no two rollouts of a group earn the same.
TEST = f'#!/bin/bash\nif grep -q ^mended note.txt; then echo "1.$(tr -dc 0-9 < note.txt)"; else echo 0; fi > {REWARD}\n'


@pytest.fixture(autouse=True)
def on_path(monkeypatch):
    require(shutil.which("bwrap"), "needs bubblewrap")
    require(PROGRAMS.exists(), "needs the coding agents: run make clients")
    [packages] = PROGRAMS.glob("lib/python*/site-packages")
    for folder in (PROGRAMS / "bin", packages / "claude_agent_sdk/_bundled", packages / "codex_cli_bin/bin"):
        monkeypatch.setenv("PATH", str(folder.resolve()), prepend=":")


@pytest.fixture
def flags(recipe, tmp_path):
    tool, parameter, last_reply = AGENTS[recipe]
    start, end = call(tool, **{parameter: "echo mendedDIGITS | tee note.txt"}).split("DIGITS")
    digits = [[f" {letter}{number:02}" for number in range(100)] for letter in "xyz"]
    model = save_scripted_model(tmp_path / "model", [[start], *digits, [end]], last_reply)
    task = write_task(tmp_path / "task", {"tests/test.sh": TEST})
    return [f"--config={RECIPES}/{recipe}.yaml", f"--model={model}", f"--data={task}"]


@pytest.mark.parametrize("recipe", AGENTS)
def test_it_trains(cli, recipe, flags, tmp_path):
    small = ["--steps=2", "--batch=1", "--group=2", "--optim.lr=1e-4", "--compute.precision=fp32", "--eval.every=0"]
    status, _, err = cli("train", *flags, *small, "--loss.advantage=group", f"--out={tmp_path}/run")
    assert status == 0, err

    lines = [line for line in read_lines(tmp_path / "run/metrics.jsonl") if line["phase"] == "train"]
    assert [(line["step"], line["dropped"], line["success"]) for line in lines] == [(1, 0, 1), (2, 0, 1)], err
    assert all(line["grad_norm"] > 0 and line["logprob_gap"] < 1e-3 for line in lines), lines

    episodes = [episode for file in tmp_path.glob("run/episodes/train-*") for episode in read_episodes(file)]
    assert len(episodes) == 4
    for episode in episodes:
        assert (len(episode.branches), len(episode.turns), episode.stop.value) == (1, 2, "done")
        [written] = re.findall(r"mended x\d\d y\d\d z\d\d", json.dumps(episode.replies[0].calls[0].arguments))
        [result] = (message["content"] for message in episode.messages if message["role"] == "tool")
        assert written in result
        assert episode.reward == pytest.approx(float("1." + re.sub(r"\D", "", written)), abs=1e-7)
        assert "Write mended into note.txt." in json.dumps(episode.messages)


@pytest.mark.parametrize(
    ("recipe", "replies"),
    [
        (
            "claude_code",
            [
                "I will look. " + call("Read", file_path="/app/note.txt") + call("Bash", command="false"),
                call("NoSuchTool"),
                call("Edit", file_path="/app/note.txt", old_string="broken", new_string="mended"),
            ],
        ),
        (
            "codex",
            [
                "I will look. " + call("exec_command", cmd="cat note.txt") + call("exec_command", cmd="false"),
                call("no_such_tool"),
                call("exec_command", cmd="sed -i s/broken/mended/ note.txt"),
            ],
        ),
    ],
)
def test_parallel_and_failed_calls_stay_one_branch_and_the_last_turn_is_judged(recipe, replies, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task(tmp_path / "task")
    limits = ["--rollout.turns=3", "--rollout.max_tokens=100000"]
    with cleaning_up():
        [episode] = play_in_workspace(replies, f"--config={RECIPES}/{recipe}.yaml", *limits)
    assert (len(episode.branches), len(episode.turns), episode.stop.value, episode.reward) == (1, 3, "turns", 1)
