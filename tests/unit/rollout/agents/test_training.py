"""Training on an agent's episodes, and what a run then does with them."""

import dataclasses
import json

import pytest
import torch

from agentrl.runs.episodes import read_episodes
from tests.helpers.agents import SUMMARISING, agent_flags, write_agent
from tests.helpers.episodes import token_episode
from tests.helpers.files import read_lines
from tests.helpers.models import make_policy, plain_logprobs, plain_model
from tests.helpers.trainers import TEMPERATURE, make_trainer


def test_branches_train_replay_export_and_resume(cli, terse, tmp_path):
    run = tmp_path / "run"
    status, _, err = cli(*agent_flags(tmp_path, terse), "--loss.beta=0.1")
    assert status == 0, err
    assert "differs in that its message 1 was" in err

    evaluated, trained, *_ = read_lines(run / "metrics.jsonl")
    assert evaluated["accuracy"] == 1
    assert (trained["branches"], trained["turns"], trained["dropped"]) == (3, 4, 0)
    assert [name for name in trained if name.startswith("reward/")] == ["reward/agent"]
    assert trained["logprob_gap"] < 1e-3
    assert trained["grad_norm"] > 1e-3
    episodes = list(read_episodes(run / "episodes/train-000001.jsonl"))
    assert [[len(branch.turns) for branch in episode.branches] for episode in episodes] == [[1, 1, 2]] * 12
    assert trained["tokens_sampled"] == sum(sum(branch.mask) for episode in episodes for branch in episode.branches)
    assert trained["tokens_flat"] > 2 * trained["tokens_computed"]

    assert "branch 3 of 3" in cli("replay", run, "--episode=train-1-0-0")[1]
    assert cli("replay", run, "--html", tmp_path / "report.html")[0] == 0
    assert cli("replay", run, "--episode=train-1-0-0", "--model", run / "model", "--turn=2")[0] == 0
    assert cli("export", run, "--sft", tmp_path / "sft.jsonl")[0] == 0
    assert "train-1-0/3" in [row["id"] for row in read_lines(tmp_path / "sft.jsonl")]
    assert cli("train", "--resume", "--out", run, "--steps=3")[0] == 0
    report = json.loads(cli("eval", "--config", run / "config.yaml", "--model", run / "model", "--json")[1])
    assert (report["rows"], report["accuracy"]) == (4, 1)

    status, out, err = cli("replay", run, "--check")
    assert status == 0, out + err
    write_agent(tmp_path, SUMMARISING.replace("Sure?", "Certain?"))
    status, out, _ = cli("replay", run, "--check", "--step=1")
    assert status == 1
    assert "where it now has" in out


def test_a_critic_takes_branches_too(cli, terse, tmp_path):
    status, _, err = cli(*agent_flags(tmp_path, terse), "--loss.name=ppo", "--steps=1", "--eval.data=heldout")
    assert status == 0, err
    assert "There will be no evaluation" in err  # and none on the built-in tasks, which are not this agent's
    [line] = read_lines(tmp_path / "run/metrics.jsonl")
    assert line["value_loss"] > 0


@pytest.mark.parametrize(("average", "weights"), [("tokens", (1 / 7, 1 / 7)), ("episodes", (1 / 10, 1 / 4))])
def test_the_loss_counts_each_sampled_token_and_each_episode_once(tiny, average, weights):
    policy = make_policy(tiny())
    model = plain_model(policy)
    earlier = token_episode([5, 6], [7, 8, 9])
    forked = dataclasses.replace(token_episode([5, 6, 7, 8, 9, 10], [11, 12]), earlier_branches=(earlier,))
    plain = token_episode([5, 6], [13, 14])

    def unit_ratio_loss(inputs):
        return -inputs.advantages * inputs.logprobs, {}

    metrics = make_trainer(policy, loss=unit_ratio_loss, average=average).update([[forked, plain]], [[1.0, -2.0]], 1)

    def total(episode):
        with torch.no_grad():
            return float(plain_logprobs(model, episode.ids, episode.positions, TEMPERATURE).sum())

    expected = -weights[0] * (total(earlier) + total(forked)) + 2 * weights[1] * total(plain)
    assert metrics.metrics["loss"] == pytest.approx(expected, rel=1e-4)
