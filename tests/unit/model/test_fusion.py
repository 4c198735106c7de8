"""The fused parts of a model, those of the trainer and of the sampler, against transformers' own."""

import gc

import pytest
import torch
import transformers
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.engines.local.merged import sampling_model
from agentrl.model import fusion
from agentrl.model.cpu import onednn, packing
from agentrl.model.fusion import FusedNorm, FusedSwiGLU
from agentrl.model.lora import Layers
from agentrl.model.policy import Policy
from agentrl.model.recompute import decoder_layers
from tests.helpers.engines import PROMPTS, Operations, assert_scored_like_flat, sample
from tests.helpers.models import TINY_CONFIG, make_policy, nudge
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


def fused_parts(model):
    """Of the first layer: how many norms and MLPs are fused, and how many linear layers are multiplied together."""
    modules = list(decoder_layers(model)[0].modules())
    norms, mlps = (sum(isinstance(module, kind) for module in modules) for kind in (FusedNorm, FusedSwiGLU))
    return norms, mlps, sum(bool(getattr(module, "same_input", None)) for module in modules)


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

    assert all(fused_parts(policy.model))
    assert_trains_and_samples_like_the_plain_model(policy)


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("llama", (2, 1, 5)),
        ("gemma3_text", (6, 0, 5)),  # its gain is 1 + weight, and its gate is a GELU
        ("phi3", (2, 1, 0)),  # it has joined its projections itself
        ("glm4", (4, 1, 3)),
        ("olmo2", (4, 1, 5)),  # its norms come after attention and the MLP
        ("olmo3", (4, 1, 5)),
        ("smollm3", (2, 1, 5)),
        ("exaone4", (4, 1, 5)),
        ("cohere", (0, 1, 5)),  # LayerNorm, and attention beside the MLP
        ("starcoder2", (0, 0, 3)),
        ("bitnet", (4, 0, 5)),  # Llama's MLP, with a norm inside
    ],
)
def test_every_family_gets_the_parts_that_it_has(tmp_path, family, parts):
    transformers.AutoConfig.for_model(family, **TINY_CONFIG, head_dim=16).save_pretrained(tmp_path)
    policy = make_policy(save_with_noisy_norms(tmp_path, tmp_path, torch.bfloat16))

    assert fused_parts(policy.model) == parts
    assert_trains_and_samples_like_the_plain_model(policy)


@pytest.mark.skipif(not onednn.AVAILABLE, reason="needs oneDNN")
def test_the_sampler_takes_four_products_for_a_layers_seven(tiny):
    model = sampling_model(make_policy(tiny()))
    model.set_attn_implementation("eager")
    with Operations() as operations, torch.no_grad():
        model.model(torch.tensor([[1, 2]]))
    assert operations.count("_linear_pointwise") == 2 * 4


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

    assert fused_parts(policy.model) == (2, 1, 5)
    assert_trains_and_samples_like_the_plain_model(policy)


@pytest.mark.parametrize("kind", ["llama", "granite4"])
def test_an_mlp_with_another_gate_keeps_its_own_code(tiny, tmp_path, kind):
    policy = make_policy(save_with_noisy_norms(tiny(kind), tmp_path, hidden_act="gelu"))

    assert fused_parts(policy.model)[:2] == (2, 0)
    assert_trains_and_samples_like_the_plain_model(policy)


@pytest.mark.parametrize(
    ("patched", "change", "parts"),
    [
        (LlamaRMSNorm, lambda own, self, x: own(self, x).tanh(), (0, 1, 5)),
        (LlamaRMSNorm, lambda own, self, x: own(self, x.clamp(-100, 100)), (0, 1, 5)),
        (LlamaRMSNorm, lambda own, self, x: own(self, x) / self.weight, (0, 1, 5)),  # the same until it is trained
        (LlamaMLP, lambda own, self, x: own(self, x).clamp(max=100), (2, 0, 5)),
    ],
)
def test_a_part_that_differs_only_on_rare_values_keeps_its_own_code(tiny, monkeypatch, patched, change, parts):
    own = patched.forward
    monkeypatch.setattr(patched, "forward", lambda self, x: change(own, self, x))
    policy = make_policy(tiny())

    assert fused_parts(policy.model) == parts
    assert_trains_and_samples_like_the_plain_model(policy)


def test_a_model_that_changes_an_input_between_two_layers_is_not_fused(tiny, monkeypatch, caplog):
    def forward(self, x):
        x = x.clone()
        return self.down_proj(self.gate_proj(x).tanh() * self.up_proj(x.mul_(2)))

    monkeypatch.setattr(LlamaMLP, "forward", forward)

    assert fused_parts(make_policy(tiny()).model) == (0, 0, 0)
    assert "The fused layers can't serve this model" in caplog.text


def test_fusing_draws_no_random_numbers_of_the_run(tiny):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    before = torch.get_rng_state()
    fusion.fuse(model, lambda: model(torch.tensor([[1, 2]])))

    assert all(fused_parts(model))
    assert torch.equal(torch.get_rng_state(), before)
