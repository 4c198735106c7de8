"""The policy's scores on the token tree, against transformers' own attention on flat rows."""

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaMLP

from agentrl.model import head
from agentrl.model.tree.attention import Blocks
from agentrl.model.tree.trie import Tree
from tests.helpers.engines import assert_scored_like_flat, sample
from tests.helpers.models import make_policy, plain_model
from tests.helpers.trees import (
    TEMPERATURE,
    assert_same_gradients,
    assert_same_logprobs,
    compare_with_flat,
    flat_logprobs,
    forked_rows,
    nested_rows,
)

TREE_KINDS = ["llama", "qwen3", "sliding", "mixed_windows", "moe", "mixtral", "scaled_logits", "gpt2"]
ROW_KINDS = ["convolution", "softcap", "alibi"]


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("kind", TREE_KINDS)
def test_tree_gives_the_flat_logprobs_and_gradients(tiny, kind, rank, monkeypatch):
    monkeypatch.setattr(head, "CHUNK", 16)
    policy = make_policy(tiny(kind), rank)
    rows = forked_rows()
    assert policy.uses_tree

    tokens_computed = compare_with_flat(policy, rows)
    assert tokens_computed < sum(len(row.ids) for row in rows) / 3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("kind", ["llama", "qwen3", "sliding", "moe"])
def test_cuda_tree_gives_the_flat_result(tiny, kind):
    policy = make_policy(tiny(kind), device="cuda", precision="fp32")
    assert policy.uses_tree
    compare_with_flat(policy, forked_rows())


def test_deep_tree_is_exact_and_copies_keys_in_proportion_to_its_size(tiny):
    compare_with_flat(make_policy(tiny()), forked_rows(root_length=700)[:3])

    for length in (1000, 10_000):
        blocks = Blocks.of(Tree.of([(5,) * length]), torch.device("cpu"))
        assert len(blocks.keys) < 12 * length


@pytest.mark.parametrize(
    ("kind", "rank", "budget", "checkpointing"),
    [("llama", 4, 240, False), ("qwen3", 0, 400, False), ("mixed_windows", 4, 64, True), ("gpt2", 0, 240, True)],
)
def test_a_prefix_of_many_micro_batches_is_computed_once_with_the_flat_gradients(
    tiny, kind, rank, budget, checkpointing
):
    policy = make_policy(tiny(kind), rank, micro_batch_tokens=budget, activation_checkpointing=checkpointing)
    flat = plain_model(policy)
    rows = nested_rows()
    tokens_before = policy.tokens_computed

    micro_batches = 0
    for indices, scores in policy.score_micro_batches(rows, TEMPERATURE):
        expected = flat_logprobs(flat, [rows[index] for index in indices], TEMPERATURE)
        assert_same_logprobs(scores.logprobs, expected)
        advantages = torch.randn_like(expected) / 200
        (advantages * expected).sum().backward()
        (advantages * scores.logprobs).sum().backward()
        micro_batches += 1
    assert_same_gradients(policy.model, flat)
    assert micro_batches > 2

    distinct = len(Tree.of([row.inputs for row in rows]))
    repeated = policy.tokens_computed - tokens_before - distinct
    # With the largest budget a task fits one pass, so its prompt of 40 tokens gets no pass of its own.
    allowed = 2 * 40 if budget == 400 else micro_batches
    assert 0 <= repeated <= allowed


@pytest.mark.parametrize("kind", ROW_KINDS)
def test_other_models_fall_back_to_rows_and_say_so(tiny, kind, caplog):
    policy = make_policy(tiny(kind))
    rows = forked_rows()
    assert "using unshared rows" in caplog.text

    tokens_computed = compare_with_flat(policy, rows)
    assert tokens_computed == sum(len(row.ids) - 1 for row in rows)


@pytest.mark.parametrize("kind", ["looped", "mamba"])
def test_looped_and_mamba_models_get_adapters_and_sample_what_they_score(tiny, kind):
    policy = make_policy(tiny(kind))
    assert not policy.uses_tree
    assert_scored_like_flat(policy, sample(policy, [(5, 6), (5, 6, 7, 8, 9)]))


def test_probe_catches_a_model_that_mixes_tokens_without_declaring_it(tiny, caplog, monkeypatch):
    forward = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(self, x.cumsum(1)))

    assert not make_policy(tiny()).uses_tree
    assert "log-probs differ" in caplog.text


@pytest.mark.parametrize("kind", ["moe", "mixtral"])
def test_balance_loss_is_that_of_transformers_on_each_row(tiny, kind):
    policy = make_policy(tiny(kind), rank=0)
    flat = plain_model(policy)
    rows = forked_rows()

    expected = torch.stack([flat(torch.tensor([row.inputs]), output_router_logits=True).aux_loss for row in rows])
    balance = policy.score(rows).balance
    torch.testing.assert_close(balance, expected)

    expected.sum().backward()
    balance.sum().backward()
    assert_same_gradients(policy.model, flat)
