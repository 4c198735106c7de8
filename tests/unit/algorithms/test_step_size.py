"""A learning rate of auto."""

import math

import numpy as np
import pytest
import torch

from agentrl.algorithms.step_size import MAX_OVERSTEP, MAX_RISE, StepSize, episode_kl
from agentrl.algorithms.trainer import Trainer
from agentrl.config.settings import OptimSettings
from tests.helpers.files import read_lines, write_rows
from tests.helpers.models import make_policy, plain_model
from tests.helpers.recipes import metric_lines
from tests.helpers.runs import record, resumable_flags, stop_after, toy_flags
from tests.helpers.trainers import (
    ADVANTAGES,
    TEMPERATURE,
    assert_unchanged,
    episode_logprobs,
    make_groups,
    make_trainer,
)


def true_and_estimated_kl(old, new):
    """The estimate is from tokens that the old policy sampled."""
    old, new = old.log_softmax(-1), new.log_softmax(-1)
    tokens = torch.multinomial(old.exp(), 1)
    entropy = -(old.exp() * old).sum(-1)
    estimate = episode_kl(old.gather(1, tokens)[:, 0].numpy(), new.gather(1, tokens)[:, 0].numpy(), entropy.numpy())
    return 100 * (old.exp() * (old - new)).sum(-1).mean().item(), estimate


@pytest.mark.parametrize("vocab", [2, 1000])
@pytest.mark.parametrize("sharpness", [0.1, 2, 8])
def test_the_measure_is_near_the_true_kl_of_a_certain_policy_and_of_a_vague_one(vocab, sharpness):
    torch.manual_seed(0)
    old = sharpness * torch.randn(2000, vocab, dtype=torch.float64)
    true, estimate = true_and_estimated_kl(old, old + 0.2 * torch.randn_like(old))
    assert estimate == pytest.approx(true, rel=1e-3 if vocab == 2 else 0.5)


def test_certain_tokens_give_a_finite_measure_and_a_rare_one_may_rise_far():
    zero = np.zeros(1, np.float32)
    assert episode_kl(zero, zero, zero) == 0
    assert episode_kl(zero, zero - 9, zero) == pytest.approx(9, abs=1e-3)
    assert episode_kl(zero - 9, zero - 3, zero + 0.1) < 0.06


def take_step(step_size, kl_of, has_gradient=True):
    """A step on a policy that moves by `kl_of(rate)`, with a target of 1."""
    taken = [step_size.rate]

    def rescale(factor):
        taken[0] *= factor

    return step_size.fit(1.0, lambda: kl_of(taken[0]), rescale, has_gradient).kl


@pytest.mark.parametrize("right_rate", [1e-8, 1e-5, 1e-2])
@pytest.mark.parametrize("power", [1, 2, 6])
def test_the_first_step_finds_the_rate_of_any_model(right_rate, power):
    step_size = StepSize()
    assert 1 / 1.5 <= take_step(step_size, lambda rate: (rate / right_rate) ** power) <= 1.5
    assert step_size.rate == pytest.approx(right_rate, rel=0.5)


@pytest.mark.parametrize("overstep", [1e2, 1e8, math.nan])
def test_a_step_that_oversteps_is_cut_back_and_the_next_is_smaller(overstep):
    step_size = StepSize(rate=1e-4, max_rate=1e-3)
    kl = take_step(step_size, lambda rate: (overstep if rate > 5e-5 else 100) * (rate / 1e-4) ** 2)
    assert kl <= MAX_OVERSTEP
    assert step_size.rate < 5e-5


def test_the_rate_has_a_ceiling_for_a_policy_that_has_stopped_moving():
    step_size = StepSize()
    take_step(step_size, lambda rate: (rate / 1e-5) ** 2)
    for _ in range(50):
        take_step(step_size, lambda rate: 0.0)
    assert step_size.rate == pytest.approx(MAX_RISE * 1e-5)
    assert step_size.is_settled


def test_a_step_without_a_gradient_tells_nothing():
    for step_size in (StepSize(), StepSize(rate=1e-4, max_rate=1e-3)):
        before = step_size.state()
        take_step(step_size, lambda rate: 1e-9, has_gradient=False)
        assert step_size.state() == before


@pytest.mark.parametrize("rank", [4, 0])
@pytest.mark.parametrize("target", [0.002, 0.05])
def test_a_step_moves_the_real_policy_as_far_as_it_reports(tiny, rank, target):
    policy = make_policy(tiny(), rank)
    before = plain_model(policy)
    groups = make_groups(before)
    trainer = make_trainer(policy, OptimSettings(target_kl=target, minibatch=0))
    metrics = trainer.update(groups, ADVANTAGES, 1).metrics

    after = plain_model(policy)
    with torch.no_grad():
        moves = []
        for episode, *_ in groups[::2]:
            logits = before(torch.tensor([episode.ids])).logits[0, np.array(episode.positions) - 1] / TEMPERATURE
            entropy = torch.distributions.Categorical(logits=logits).entropy().numpy()
            moves.append(episode_kl(*(episode_logprobs(model, episode).numpy() for model in (before, after)), entropy))
    assert metrics["update_kl"] == pytest.approx(np.mean(moves), rel=0.01)
    assert target / 1.5 <= metrics["update_kl"] <= target * 1.5

    fixed = make_policy(tiny(), rank)
    optim = OptimSettings(lr=metrics["lr"], warmup=0, minibatch=0)
    same_move = make_trainer(fixed, optim).update(groups, ADVANTAGES, 1).metrics["update_kl"]
    assert same_move == pytest.approx(metrics["update_kl"], rel=0.05)


def test_nothing_to_learn_changes_nothing(tiny):
    policy = make_policy(tiny())
    before = policy.snapshot()
    zeros = [[0.0] * len(group) for group in ADVANTAGES]
    assert make_trainer(policy, OptimSettings()).update(make_groups(), zeros, 1).metrics["update_kl"] < 1e-9
    assert_unchanged(policy, before)


AUTO = ["--optim.lr=auto", "--warm_start.lr=auto", "--optim.target_kl=0.05"]


@pytest.mark.parametrize(
    ("phase", "step", "more"),
    [
        ("warm_start", 3, ""),
        ("train", 4, "--lora.rank=0"),
        ("train", 4, "--config=ppo --critic.model=policy"),
        ("train", 4, "--config=gspo --compute.precision=bf16"),
        ("train", 4, "--config=dpo --data={pairs} --eval.data={pairs}"),
        ("train", 4, "--config=sft"),
    ],
)
def test_every_loss_is_sized_and_resumes_exactly(cli, tiny, tmp_path, monkeypatch, phase, step, more):
    rows = [{"prompt": f"Say {i}", "chosen": str(i), "rejected": "no"} for i in range(5)]
    more = more.format(pairs=write_rows(tmp_path / "pairs.jsonl", rows))
    flags = [*resumable_flags(tmp_path, tiny()), *AUTO, *more.split()]
    assert cli(*flags, "--out", tmp_path / "unbroken")[0] == 0
    lines = [line for line in read_lines(tmp_path / "unbroken/metrics.jsonl") if line["phase"] != "eval"]
    assert len({line["lr"] for line in lines}) > 6
    if "sft" not in more:
        moves = [line["update_kl"] for line in lines[3:] if line["update_kl"] is not None]
        assert 0.05 / 1.5 <= moves[0] <= 0.05 * 1.5
        assert max(moves) <= 0.05 * MAX_OVERSTEP

    with monkeypatch.context() as patch:
        stop_after(patch, phase, step)
        assert cli(*flags, "--out", tmp_path / "run")[0] == 9
    assert cli("train", "--resume", "--out", tmp_path / "run")[0] == 0
    assert record(tmp_path / "run") == record(tmp_path / "unbroken")


@pytest.mark.parametrize("recipe", ["default", "sft"])
def test_once_settled_measuring_takes_at_most_a_tenth_of_the_tokens(cli, tiny, tmp_path, monkeypatch, recipe):
    probed = []
    learn = Trainer.learn

    def counting(trainer, batch, step):
        before = trainer.policy.tokens_computed
        metrics = learn(trainer, batch, step)
        probed.append(trainer.policy.tokens_computed - before - metrics["tokens_computed"])
        return metrics

    monkeypatch.setattr(Trainer, "learn", counting)
    rows = [{"prompt": f"Say {i}", "completion": f"It is {i}."} for i in range(64)]
    data = write_rows(tmp_path / "many.jsonl", rows)
    flags = [*toy_flags(tmp_path, tiny(), 30), *AUTO, f"--config={recipe}", "--batch=8", f"--data={data}"]
    assert cli(*flags, "--eval.every=0")[0] == 0

    settled = metric_lines(tmp_path / "run")[10:]
    work = sum(2 * line["tokens_computed"] + 2 * line.get("tokens_sampled", 0) for line in settled)
    assert 0 < sum(probed[10:]) <= 0.1 * work


def test_a_fixed_rate_keeps_its_schedule(cli, tiny, tmp_path):
    assert cli(*toy_flags(tmp_path, tiny(), 4), "--optim.final_lr_ratio=0.2", "--eval.every=0")[0] == 0
    assert [line["lr"] for line in metric_lines(tmp_path / "run")] == pytest.approx([0.005, 0.01, 0.006, 0.002])
