"""Activation checkpointing."""

import pytest
import torch

from agentrl.model.policy import Row
from tests.helpers.models import VOCAB, gradients, make_policy
from tests.helpers.trees import forked_rows


@pytest.mark.parametrize("kind", ["llama", "moe", "convolution"])
def test_activation_checkpointing_recomputes_and_changes_nothing(tiny, kind):
    def backpropagate(checkpointing, expected_passes):
        policy = make_policy(tiny(kind), activation_checkpointing=checkpointing)
        layer = policy.model.model.layers[1]
        mlp = layer.feed_forward if kind == "convolution" else layer.mlp
        passes = []
        mlp.register_forward_pre_hook(lambda *_: passes.append(1))

        scores = policy.score(forked_rows()[:1])
        loss = scores.logprobs.sum()
        if scores.balance is not None:
            loss = loss + scores.balance.sum()
        loss.backward()

        assert len(passes) == expected_passes
        return gradients(policy.model)

    kept = backpropagate(checkpointing=False, expected_passes=1)
    recomputed = backpropagate(checkpointing=True, expected_passes=2)
    torch.testing.assert_close(kept, recomputed)


@pytest.mark.parametrize("kind", ["layer_dropout", "gpt2"])
@pytest.mark.parametrize("rank", [0, 4])
def test_activation_checkpointing_turns_on_no_dropout(tiny, kind, rank):
    def backpropagate(checkpointing):
        policy = make_policy(tiny(kind), rank, activation_checkpointing=checkpointing)
        logprobs = policy.score(forked_rows()).logprobs
        logprobs.sum().backward()
        return logprobs, gradients(policy.model)

    torch.testing.assert_close(backpropagate(checkpointing=True), backpropagate(checkpointing=False))


def test_a_row_past_the_budget_is_computed_again_in_only_as_many_layers_as_need_it(tiny):
    policy = make_policy(tiny(), micro_batch_tokens=60)
    passes = []
    for index, layer in enumerate(policy.model.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, index=index: passes.append(index))

    policy.score([Row(tuple(range(100)), [99])]).logprobs.sum().backward()
    assert passes == [0, 1, 0]


def test_what_is_kept_for_the_backward_pass_stays_in_the_budget_however_long_a_row_is(tiny):
    def numbers_kept(length):
        policy = make_policy(tiny(), micro_batch_tokens=256)
        ids = tuple(position % VOCAB for position in range(length))
        sizes = []

        def count(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            policy.score([Row(ids, range(length - 9, length))])
        return sum(sizes)

    assert numbers_kept(2560) < 2 * numbers_kept(256)
