"""What a step computes and measures, whatever its loss."""

import weakref

import pytest
import torch

from agentrl.config.settings import OptimSettings
from tests.helpers.episodes import token_episode
from tests.helpers.models import gradients, make_policy, plain_logprobs, plain_model
from tests.helpers.trainers import (
    ADVANTAGES,
    TEMPERATURE,
    assert_unchanged,
    intercept_update,
    make_groups,
    make_trainer,
)

NO_ADVANTAGES = [[0.0] * len(group) for group in ADVANTAGES]


def test_token_mean_is_taken_over_the_batch_not_over_micro_batches(tiny):
    def advantage_as_loss(inputs):
        return inputs.advantages + 0 * inputs.logprobs, {}

    trainer = make_trainer(make_policy(tiny(), micro_batch_tokens=1), loss=advantage_as_loss)
    group = [token_episode([5], [6]), token_episode([7], [8, 9, 2])]
    assert trainer.update([group], [[4.0, 0.0]], 1).metrics["loss"] == 1.0


def test_a_batch_with_no_sampled_token_has_loss_zero_and_changes_nothing(tiny):
    policy = make_policy(tiny())
    before = policy.snapshot()
    group = [token_episode([5, 6], []), token_episode([5, 7], [])]
    metrics = make_trainer(policy).update([group], [[1.0, -1.0]], 1).metrics
    assert metrics["loss"] == 0
    assert metrics["grad_norm"] == 0
    assert_unchanged(policy, before)


def test_an_eos_that_is_also_the_pad_token_is_attended_to_and_trained(tiny):
    policy = make_policy(tiny())
    assert policy.config.pad_token_id == policy.config.eos_token_id == 2
    episode = token_episode([5, 2], [8, 6, 2])
    longer = token_episode([9, 9, 9, 9], [9, 9, 9])
    assert episode.mask == [0, 0, 1, 1, 1]

    naive = plain_model(policy)
    naive_loss = -plain_logprobs(naive, [5, 2, 8, 6, 2], [2, 3, 4], TEMPERATURE).sum() / 6
    naive_loss.backward()

    trainer = make_trainer(policy, ratio_min=1, ratio_max=1)
    _, trainer_gradients = intercept_update(trainer, [[episode, longer]], [[1.0, 0.0]])
    torch.testing.assert_close(trainer_gradients, gradients(naive))


def test_the_gap_is_measured_even_when_no_group_has_a_signal(tiny):
    metrics = make_trainer(make_policy(tiny())).update(make_groups(), NO_ADVANTAGES, 1).metrics
    assert metrics["logprob_gap"] > 0.1
    assert metrics["grad_norm"] == 0


def test_several_updates_a_batch_go_off_policy_but_the_gap_is_taken_before(tiny):
    policy = make_policy(tiny())
    trainer = make_trainer(policy, OptimSettings(lr=0.02, warmup=0, epochs=2, minibatch=1), name="grpo")
    metrics = trainer.update(make_groups(plain_model(policy)), ADVANTAGES, 1).metrics

    adam_steps = {value.item() for key, value in trainer.state().items() if key.startswith("adam/step/")}
    assert adam_steps == {6}
    assert metrics["logprob_gap"] < 1e-4
    assert metrics["clip_share"] > 0


@pytest.mark.parametrize("rank", [0, 4])
def test_the_reference_is_the_policy_as_rl_began(tiny, rank):
    trainer = make_trainer(make_policy(tiny(), rank), beta=0.1)
    for name in trainer.reference:
        assert (".lora_" in name) == (rank > 0)
    assert trainer.update(make_groups(), ADVANTAGES, 1).metrics["kl"] == pytest.approx(0, abs=1e-9)
    assert trainer.update(make_groups(), ADVANTAGES, 2).metrics["kl"] > 1e-4


def test_there_is_no_reference_pass_at_beta_zero(tiny):
    policy = make_policy(tiny())
    passes = []
    policy.model.model.register_forward_hook(lambda *_: passes.append(1))
    make_trainer(policy, OptimSettings(lr=1e-3, target_kl=None)).update(make_groups(), ADVANTAGES, 1)
    assert len(passes) == 1


def test_moe_loss_trains_the_router_whatever_the_micro_batch_size(tiny):
    def router_update(micro_batch_tokens):
        trainer = make_trainer(make_policy(tiny("moe"), 0, micro_batch_tokens=micro_batch_tokens))
        metrics, trainer_gradients = intercept_update(trainer, make_groups(), NO_ADVANTAGES)
        assert metrics["loss"] == pytest.approx(0.01 * metrics["moe_aux"])
        assert trainer_gradients["model.layers.0.mlp.gate.weight"].abs().max() > 1e-5
        return trainer_gradients

    torch.testing.assert_close(router_update(1), router_update(4096), atol=1e-7, rtol=1e-4)


def test_a_micro_batchs_graph_is_gone_before_the_next_begins(tiny):
    class Marker:
        pass

    policy = make_policy(tiny(), micro_batch_tokens=30)
    markers = weakref.WeakSet()
    alive = []

    def mark(module, inputs, output):
        alive.append(len(markers))
        markers.add(output.grad_fn.metadata.setdefault("marker", Marker()))

    policy.model.model.norm.register_forward_hook(mark)
    make_trainer(policy, OptimSettings(lr=1e-3, target_kl=None), advantage="group").update(make_groups(), ADVANTAGES, 1)
    assert len(alive) > 2
    assert not any(alive)
