import math

import pytest
import torch

from agentrl.algorithms.optimizer import schedule
from agentrl.config.settings import OptimSettings
from tests.helpers.models import make_policy, plain_model
from tests.helpers.trainers import ADVANTAGES, assert_unchanged, make_groups, make_trainer

CUDA = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


def test_schedule_warms_up_then_decays_to_the_floor():
    settings = OptimSettings(lr=1.0, warmup=2, final_lr_ratio=0.1)
    assert [schedule(step, 6, settings) for step in (1, 2, 4, 6)] == pytest.approx([0.5, 1, 0.55, 0.1])
    assert schedule(1, 1, OptimSettings(lr=1.0, warmup=0)) == 1


def test_gradients_are_clipped(tiny):
    trainer = make_trainer(make_policy(tiny()), OptimSettings(max_grad_norm=1e-3, beta1=0))
    metrics = trainer.update(make_groups(), ADVANTAGES, 1).metrics
    assert metrics["grad_norm"] > 0.1

    # With a beta1 of 0, Adam's mean is the gradient that was applied.
    means = [value.flatten() for key, value in trainer.state().items() if key.startswith("adam/exp_avg/")]
    assert torch.cat(means).norm().item() == pytest.approx(1e-3, rel=1e-3)


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(tiny):
    def infinite_loss(inputs):
        return inputs.logprobs * math.inf, {}

    policy = make_policy(tiny())
    before = policy.snapshot()
    metrics = make_trainer(policy, loss=infinite_loss).update(make_groups(), ADVANTAGES, 1).metrics
    assert metrics["skipped_updates"] == 1
    assert metrics["grad_norm"] is None
    assert_unchanged(policy, before)


def first_applied_update(trainer, groups):
    """In fp16, updates are skipped until the loss scale has come down far enough."""
    for _ in range(9):
        metrics = trainer.update(groups, ADVANTAGES, 1).metrics
        if not metrics["skipped_updates"]:
            return metrics
    pytest.fail("every update was skipped")


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(tiny, precision, rank, device):
    exact = make_trainer(make_policy(tiny(), rank, device, precision="fp32"))
    groups = make_groups(plain_model(exact.policy))
    half = make_trainer(make_policy(tiny(), rank, device, precision=precision))
    assert half.policy.uses_tree
    assert ("scaler/scale" in half.state()) == (precision == "fp16")

    metrics = first_applied_update(half, groups)
    exact_metrics = exact.update(groups, ADVANTAGES, 1).metrics
    assert 0 < metrics["logprob_gap_mean"] < 0.05
    assert metrics["grad_norm"] == pytest.approx(exact_metrics["grad_norm"], rel=0.05)
    assert all(parameter.dtype == torch.float32 for parameter in half.policy.parameters.values())
