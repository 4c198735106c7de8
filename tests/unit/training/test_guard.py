"""A run that has collapsed, or has nothing to learn from, does not sit dead."""

import random
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from agentrl.algorithms.trainer import Trainer
from agentrl.cli import main
from agentrl.config.config import Config
from agentrl.data.sampler import SamplerState
from agentrl.errors import RunError
from agentrl.training.batches import RolloutBatch
from agentrl.training.guard import Guard
from tests.helpers.files import write_rows
from tests.helpers.recipes import metric_lines
from tests.helpers.runs import record, stop_after

ENV = """
from pathlib import Path
from agentrl import Environment, Observation, Reply, Step

class SayYes(Environment):
    rewards = ("success",)

    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        return Step(done=True)

    def succeeded(self, episode):
        return episode.replies[0].text.startswith("a") and not Path(__file__).with_name("outage").exists()

    def demonstrate(self, task):
        return [Reply("a")]
"""


@pytest.fixture(scope="module")
def able(tiny, tmp_path_factory):
    """A folder with the environment, its tasks, and a model that solves them."""
    folder = tmp_path_factory.mktemp("able")
    (folder / "env.py").write_text(ENV)
    write_rows(folder / "tasks.jsonl", [{"prompt": f"Say {i}"} for i in range(12)])
    taught = ["--steps=0", "--warm_start.steps=30", "--warm_start.lr=0.02", "--lora.rank=0", f"--model={tiny()}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentrl.cli.process.prepare_process", lambda: None)
        assert main([*flags_for(folder), *taught, f"--out={folder}/taught"]) == 0
    return folder


def flags_for(folder):
    sizes = "--batch=12 --steps=6 --rollout.max_new_tokens=2 --curriculum.search=2 --eval.every=0 --checkpoint.every=1"
    return ["train", f"--env={folder}/env.py", f"--data={folder}/tasks.jsonl", *sizes.split(), "--compute.device=cpu"]


@pytest.fixture
def flags(able, tmp_path):
    for name in ("env.py", "tasks.jsonl"):
        shutil.copy(able / name, tmp_path)
    return [*flags_for(tmp_path), f"--model={able}/taught/model"]


def after_update(monkeypatch, step, action):
    update = Trainer.update

    def then_act(trainer, groups, advantages, now, teacher=None):
        result = update(trainer, groups, advantages, now, teacher)
        if now == step:
            with torch.no_grad():
                action(trainer)
        return result

    monkeypatch.setattr(Trainer, "update", then_act)


def wreck(trainer):
    for parameter in trainer.policy.parameters.values():
        parameter.normal_(std=3)


@pytest.mark.parametrize("rank", [4, 0])
def test_a_collapsed_policy_goes_back_takes_smaller_steps_and_resumes_exactly(cli, flags, tmp_path, monkeypatch, rank):
    flags.append(f"--lora.rank={rank}")
    after_update(monkeypatch, 2, wreck)
    status, _, err = cli(*flags, "--out", tmp_path / "unbroken")
    assert status == 0, err
    assert "Step 3: the policy has collapsed. Its weights are back at step 1" in err

    lines = metric_lines(tmp_path / "unbroken")
    assert [line["success"] > 0.5 for line in lines] == [True, True, False, True, True, True]
    assert [line.get("rolled_back_to") for line in lines] == [None, None, 1, None, None, None]
    assert load_file(tmp_path / "unbroken/checkpoints/000006/trainer/state.safetensors")["step_size/caution"] == 0.5

    with monkeypatch.context() as patch:
        stop_after(patch, "train", 3)
        assert cli(*flags, "--out", tmp_path / "run")[0] == 9
    assert cli("train", "--resume", "--out", tmp_path / "run")[0] == 0
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")


def test_at_a_fixed_rate_a_collapse_stops_the_run_and_says_why(cli, flags, tmp_path, monkeypatch):
    after_update(monkeypatch, 2, wreck)
    status, _, err = cli(*flags, "--optim.lr=1e-5", "--out", tmp_path / "run")
    assert status == 1
    assert "the policy has collapsed: its success has fallen from" in err and "--optim.lr auto" in err
    assert len(metric_lines(tmp_path / "run")) == 3


def test_a_fall_that_going_back_does_not_mend_stops_the_run(cli, flags, tmp_path, monkeypatch):
    after_update(monkeypatch, 2, lambda trainer: (tmp_path / "outage").touch())
    status, _, err = cli(*flags, "--steps=30", "--out", tmp_path / "run")
    assert status == 1
    assert "collapsed 4 times" in err and "the tools or the environment" in err
    assert len(metric_lines(tmp_path / "run")) == 6


def test_with_no_success_the_first_step_says_what_to_do_and_the_run_soon_stops(cli, flags, tmp_path):
    (tmp_path / "outage").touch()
    status, _, err = cli(*flags, "--steps=30", "--out", tmp_path / "run")
    assert status == 1
    assert "Step 1: none of the 102 rollouts has succeeded" in err and "--curriculum.hint" in err
    assert "nothing has succeeded in 8 steps" in err


def first_stop(rates, batch, seed, known=True):
    """The step at which the guard would stop a run at a fixed rate whose tasks succeed at these rates."""
    rng = random.Random(seed)
    guard = Guard(Config(batch=batch), SimpleNamespace(step_size=None))
    for step, rate in enumerate(rates, 1):
        chances = [rng.betavariate(rate, 1 - rate) if rate else 0.0 for _ in range(batch)]
        means = [sum(rng.random() < chance for _ in range(2)) / 2 for chance in chances]
        scores = [(5 * mean - 2, mean if known else float("nan")) for mean in means]
        guard.see(RolloutBatch([], SamplerState(), {"staleness_max": 0}, scores, False), step)
        guard.recover(step)
        try:
            guard.stop_if_dead()
        except RunError:
            return step
    return None


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("batch", [2, 16])
@pytest.mark.parametrize("rate", [0.05, 0.2, 0.5, 0.95])
def test_noise_is_not_taken_for_a_collapse(rate, batch, known):
    assert [first_stop([rate] * 300, batch, seed, known) for seed in range(5)] == [None] * 5


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(("rate", "steps_allowed"), [(0.9, 1), (0.5, 2), (0.25, 6)])
def test_a_fall_to_nothing_is_seen_within_a_few_steps(rate, steps_allowed, known):
    for seed in range(5):
        assert 4 < first_stop([rate] * 4 + [0] * 20, 16, seed, known) <= 4 + steps_allowed
