"""What keeps the local engine's calls few: batched attention, cohorts off the tree, and weights that are cast ahead."""

import numpy as np
import pytest
import torch

from agentrl.engines.local import cache
from agentrl.engines.local.cache import DecodeSequence, TreeCache
from agentrl.engines.local.merged import half_precision_model
from agentrl.engines.local.padded_cache import SequenceCache, batching_problem
from agentrl.model.policy import Row
from agentrl.model.tree.attention import Blocks
from agentrl.model.tree.batched import BatchedBlocks
from agentrl.model.tree.cascade import CascadeBlocks
from tests.helpers.engines import Operations
from tests.helpers.models import VOCAB, make_policy


def groups_of_sequences(groups, group_size=8, shared_tokens=0):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(VOCAB, size=rng.integers(3, 40)).tolist() for _ in range(groups)]
    prefix = rng.integers(VOCAB, size=shared_tokens).tolist()
    return [DecodeSequence(prefix + prompt) for prompt in prompts for _ in range(group_size)]


@torch.no_grad()
def prefill_and_decode(kv_cache, sequences):
    """The logits after each prompt and after a further token, and the operations of that second step."""
    first = kv_cache.next_logits(sequences)
    for index, sequence in enumerate(sequences):
        sequence.ids.append(index)
    with Operations() as operations:
        second = kv_cache.next_logits(sequences)
    return torch.cat([output.logits[np.concatenate(output.rows)] for output in (first, second)]), operations


@pytest.mark.parametrize(
    ("layout", "kind", "shared_tokens", "calls"),
    [
        (BatchedBlocks, "mixed_windows", 0, 2),
        (BatchedBlocks, "llama", 150, 2),
        (CascadeBlocks, "llama", 0, 2),
        (CascadeBlocks, "llama", 150, 2 * 2),
        (CascadeBlocks, "mixed_windows", 150, 2 + 48),  # a layer whose window cuts the prefix goes block by block
    ],
)
def test_192_streams_take_few_attention_calls(tiny, monkeypatch, layout, kind, shared_tokens, calls):
    model = make_policy(tiny(kind)).model

    def run(layout):
        monkeypatch.setattr(cache, "CascadeBlocks", layout)
        return prefill_and_decode(TreeCache(model, 9999, 200), groups_of_sequences(24, shared_tokens=shared_tokens))

    expected, by_block = run(Blocks)
    actual, batched = run(layout)

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert by_block.count("attention") == 2 * 48
    assert batched.count("attention") == calls


@torch.no_grad()
def test_a_shared_prefix_may_lie_anywhere_in_the_cache(tiny):
    model = make_policy(tiny()).model
    used = TreeCache(model, 9999, 9999)
    used.next_logits([DecodeSequence([5, 6, 7])])

    expected, _ = prefill_and_decode(TreeCache(model, 9999, 9999), groups_of_sequences(3, shared_tokens=20))
    actual, _ = prefill_and_decode(used, groups_of_sequences(3, shared_tokens=20))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["convolution", "softcap", "alibi"])
def test_a_model_off_the_tree_takes_one_pass_for_all_streams(tiny, kind):
    model = make_policy(tiny(kind)).model
    expected, alone = prefill_and_decode(SequenceCache(model, 0), groups_of_sequences(3, 2))
    actual, together = prefill_and_decode(SequenceCache(model, 9999), groups_of_sequences(3, 2))

    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (alone.count("embedding"), together.count("embedding")) == (6, 1)
    with torch.no_grad():
        assert batching_problem(model, torch.float32) is None


@torch.no_grad()
def test_a_model_that_ignores_the_padding_mask_fails_the_probe(tiny):
    model = make_policy(tiny("convolution")).model
    model.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True)
    assert "differ" in batching_problem(model, torch.float32)


def test_no_weight_is_cast_for_a_token_in_half_precision(tiny):
    policy = make_policy(tiny(), rank=0, precision="bf16")

    def run(model):
        with policy.autocast():
            logits, operations = prefill_and_decode(TreeCache(model, 9999, 9999), groups_of_sequences(1))
        casts = [value for name, value in operations.calls if "to_copy" in name]
        return logits, sum(isinstance(value, torch.nn.Parameter) for value in casts)

    torch.set_autocast_cache_enabled(False)  # the engine leaves autocast after each token, which empties that cache
    try:
        expected, casts_before = run(policy.model)
        actual, casts = run(half_precision_model(policy))
    finally:
        torch.set_autocast_cache_enabled(True)
    assert torch.equal(actual, expected)
    assert (casts_before, casts) == (2 * 7, 0)


@pytest.mark.parametrize("rank", [0, 4])
def test_off_the_tree_logits_are_not_rounded_to_half_precision(tiny, rank):
    policy = make_policy(tiny("convolution"), rank, precision="bf16")
    ids = tuple(range(10, 20))
    scores = policy.score([Row(ids, [9])])
    with torch.no_grad(), policy.autocast():
        cache = SequenceCache(half_precision_model(policy), 0)
        sampled = cache.next_logits([DecodeSequence(list(ids[:9]))]).logits

    exact = scores.states.float() @ policy.model.get_output_embeddings().weight.float().T
    torch.testing.assert_close(scores.logprobs, exact.log_softmax(-1)[:, ids[9]], atol=1e-5, rtol=0)
    assert (sampled != sampled.bfloat16()).float().mean() > 0.9
