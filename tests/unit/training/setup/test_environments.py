"""Rewards from the settings, and mixes of environments."""

import itertools

import pytest

from agentrl.config.parsing import parse_config
from agentrl.data.tasks import mixed
from agentrl.runs.episodes import read_episodes
from tests.helpers.files import ROOT, read_lines
from tests.helpers.runs import TOY_ENV, toy_flags

REWARDS = """
def short(episode):
    return -len(episode.turns[0].output_ids) / 100

async def half(episodes):
    return [0.5] * len(episodes)
"""


def test_reward_functions_are_named_in_the_settings(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(REWARDS)
    functions = [f"--reward.functions={name}" for name in ("mine.py:short", "mine.py:half", "unfinished")]
    assert cli(*toy_flags(tmp_path, tiny(), 1), *functions, "--reward.weights.half=2", "--eval.every=0")[0] == 0
    [line] = read_lines(tmp_path / "run/metrics.jsonl")
    assert line["reward/half"] == 1
    assert line["reward/unfinished"] == -0.5 * line["unfinished"]
    assert line["reward/short"] == pytest.approx(-line["tokens_sampled"] / 800)
    assert str(tmp_path / "mine.py:short") in (tmp_path / "run/config.yaml").read_text()
    for name, message in {
        "mine.py:shrt": "Did you mean short",
        "mine.py": "name the function",
        "no:f": "import",
    }.items():
        status, _, err = cli("train", "--model", tiny(), "--reward.functions", name)
        assert status == 2
        assert message in err


def test_a_mix_keeps_its_weights_in_every_batch():
    stream = mixed([itertools.repeat("a"), itertools.repeat("b")], [3, 1])
    assert {"".join(itertools.islice(stream, 8)).count("a") for _ in range(9)} == {6}


def test_a_run_mixes_environments(cli, tiny, tmp_path):
    (tmp_path / "toy.py").write_text(TOY_ENV)
    toy = f"{{env: {tmp_path}/toy.py, data: {ROOT}/datasets/tools/hard.jsonl}}"
    mix = f"[{{env: todo, weight: 2}}, {{env: tools}}, {toy}]"
    (tmp_path / "mix.yaml").write_text(
        f"mix: {mix}\nsteps: 1\nbatch: 4\ngroup: 2\nwarm_start: {{steps: 1}}\neval: {{limit: 2}}"
    )
    flags = ["--config", tmp_path / "mix.yaml", "--model", tiny(), "--rollout.max_new_tokens=4"]
    status, _, err = cli("train", *flags, "--out", tmp_path / "run")
    assert status == 0, err
    _, evaluated, trained, _ = read_lines(tmp_path / "run/metrics.jsonl")
    assert [trained[f"env/{name}/episodes"] for name in ("todo", "tools", "toy")] == [4, 2, 2]
    assert evaluated["env/todo/rows"] == 2
    assert evaluated["rows"] == 4
    for episode in read_episodes(tmp_path / "run/episodes/train-000001.jsonl"):
        assert {"todo": "final_state", "tools": "progress", "toy": "low_ids"}[episode.task.env] in episode.rewards
        assert len(episode.tools) == {"todo": 3, "tools": 6, "toy": 0}[episode.task.env]
    assert len(parse_config(["--config", str(tmp_path / "run/config.yaml")]).mix) == 3
    for bad in ('[{"env": "todo", "weight": 0}]', '[{"env": "todo", "wait": 1}]', '[{"weight": 1}]'):
        assert cli("train", "--mix", bad)[0] == 2
