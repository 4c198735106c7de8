"""The fused decoder layers of the trainer and of the sampler, against transformers' own."""

import gc

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.engines.local.merged import sampling_model
from agentrl.model.cpu import onednn, packing
from agentrl.model.cpu.llama import FusedDecoderLayer
from agentrl.model.lora import Layers
from agentrl.model.policy import Policy
from tests.helpers.engines import PROMPTS, Operations, assert_scored_like_flat, sample
from tests.helpers.models import make_policy, nudge
from tests.helpers.trees import compare_with_flat, forked_rows

YARN = {"rope_type": "yarn", "rope_theta": 99, "factor": 4.0}


def save_with_noisy_norms(source, folder, dtype=torch.float32, **config_changes):
    """A new model's norms are all 1 and its biases 0, which would hide a layer that left them out."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(source, **config_changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    return str(folder)


def is_fused(policy):
    return all(isinstance(layer, FusedDecoderLayer) for layer in policy.model.model.layers)


def assert_trains_and_samples_like_the_plain_model(policy):
    assert policy.uses_tree
    compare_with_flat(policy, forked_rows())
    assert_scored_like_flat(policy, sample(policy, PROMPTS))


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01}),
        ("llama", {"num_key_value_heads": 4, "rope_parameters": YARN}),
        ("qwen3", {"head_dim": 32, "rms_norm_eps": 0.01}),
        ("sliding", {}),
        ("mixed_windows", {}),
        ("scaled_logits", {"residual_multiplier": 0.3, "attention_multiplier": 0.1}),
        ("granite4", {}),
    ],
)
def test_fused_layers_give_the_models_own_logprobs_and_gradients(tiny, tmp_path, kind, changes, rank):
    policy = make_policy(save_with_noisy_norms(tiny(kind), tmp_path, **changes), rank)

    assert is_fused(policy)
    if onednn.AVAILABLE:  # the sampler then has a layer of its own
        assert not isinstance(sampling_model(policy).model.layers[0], FusedDecoderLayer)
    assert_trains_and_samples_like_the_plain_model(policy)


def fp16_products(policy):
    with Operations() as operations:
        sample(policy, PROMPTS[:1])
    return operations.count("linear_dynamic_fp16")


@pytest.mark.skipif(not packing.AVAILABLE, reason="this build of torch has no FBGEMM")
@pytest.mark.parametrize(("kind", "changes"), [("llama", {"attention_bias": True, "mlp_bias": True}), ("moe", {})])
def test_a_model_published_in_bf16_is_sampled_exactly_from_half_the_bytes(tiny, tmp_path, kind, changes):
    policy = make_policy(save_with_noisy_norms(tiny(kind), tmp_path, torch.bfloat16, **changes))

    assert fp16_products(policy)
    for _ in range(2):  # the packed weights are kept, but the adapters must not be
        assert_scored_like_flat(policy, sample(policy, PROMPTS))
        nudge(policy)


@pytest.mark.skipif(not packing.AVAILABLE, reason="this build of torch has no FBGEMM")
def test_adapters_on_one_model_share_its_packed_weights_for_as_long_as_it_lives(tiny, tmp_path):
    folder = save_with_noisy_norms(tiny(), tmp_path, torch.bfloat16)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    gc.collect()
    entries_before = len(packing._PACKED)

    def count_packings(base):
        with Operations() as operations:
            sampling_model(Policy(folder, LoraSettings(rank=4), ComputeSettings(device="cpu"), base))
        return operations.count("prepack_fp16")

    assert [count_packings(base), count_packings(base)] == [2 * 4 + 1, 0]
    del base
    gc.collect()
    assert len(packing._PACKED) == entries_before


@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, 4), (torch.bfloat16, 0)])
def test_weights_that_fp16_would_round_stay_in_fp32(tiny, tmp_path, dtype, rank):
    assert not fp16_products(make_policy(save_with_noisy_norms(tiny(), tmp_path, dtype), rank))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layers", [Layers(mlp=False), Layers(attention=False, unembed=True)])
def test_fused_layers_serve_adapters_on_some_layers_only(tiny, tmp_path, layers, dtype):
    folder = save_with_noisy_norms(tiny(), tmp_path, dtype)
    policy = Policy(folder, LoraSettings(rank=4), ComputeSettings(device="cpu"), layers=layers)
    nudge(policy)

    assert is_fused(policy)
    assert_trains_and_samples_like_the_plain_model(policy)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("granite4", {"hidden_act": "gelu"}),
        ("granite4", {"position_embedding_type": "nope"}),
    ],
)
def test_a_model_that_computes_something_else_keeps_its_own_layers(tiny, tmp_path, kind, changes):
    policy = make_policy(save_with_noisy_norms(tiny(kind), tmp_path, **changes))

    assert not is_fused(policy)
    assert_trains_and_samples_like_the_plain_model(policy)


def test_a_patched_model_keeps_its_own_layers(tiny, monkeypatch):
    forward = LlamaRMSNorm.forward
    monkeypatch.setattr(LlamaRMSNorm, "forward", lambda self, x: forward(self, x).tanh())
    policy = make_policy(tiny())

    assert not is_fused(policy)
    assert_trains_and_samples_like_the_plain_model(policy)
