"""Multimodal models train only what text reaches."""

import json
import re

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

from agentrl.config.settings import LoraSettings
from agentrl.errors import InputError
from agentrl.model.loading import load_model
from agentrl.model.policy import Row
from agentrl.model.towers import unused_parameters
from tests.helpers.engines import assert_scored_like_flat, sample
from tests.helpers.models import TINY_CONFIG, gradients, make_policy, plain_logprobs
from tests.helpers.todays_models import GEMMA4_TEXT, TEXT, VISION

IDS = tuple(range(20, 50))
ROW = Row(IDS, range(1, len(IDS)))
IMAGES = VISION | {"image_size": 16, "patch_size": 4}
AUDIO = {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "num_attention_heads": 2}
AUDIO |= {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16, "nemo_conv_channels": 16}

# The models that keep their towers, by model type.
WITH_TOWERS = {
    "gemma3": {"text_config": TEXT, "vision_config": IMAGES, "mm_tokens_per_image": 4},
    "phi4_multimodal": TINY_CONFIG | {"vision_config": IMAGES | {"crop_size": 16}, "audio_config": AUDIO},
}
TOWER_NAMES = "vision|image|audio|projector"


def assert_scores_like(policy, model):
    expected = plain_logprobs(model, IDS, ROW.positions)
    torch.testing.assert_close(policy.score([ROW]).logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("model_type", WITH_TOWERS)
@pytest.mark.parametrize("rank", [0, 4])
def test_towers_are_not_trained_and_are_still_saved(tmp_path, model_type, rank):
    config = transformers.AutoConfig.for_model(model_type, **WITH_TOWERS[model_type])
    published = transformers.AutoModelForCausalLM.from_config(config)
    published.save_pretrained(tmp_path / "model")

    policy = make_policy(str(tmp_path / "model"), rank)
    assert not [name for name in policy.parameters if re.search(TOWER_NAMES, name)]
    assert policy.uses_tree
    policy.score([ROW]).logprobs.sum().backward()
    assert gradients(policy.model).keys() == policy.parameters.keys()

    policy.save(tmp_path / "saved")
    saved = load_model(str(tmp_path / "saved"), torch.float32)
    assert_scores_like(policy, saved)
    assert saved.state_dict().keys() == published.state_dict().keys()


def test_a_checkpoint_with_adapters_on_the_tower_is_restored(tmp_path):
    published = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**WITH_TOWERS["gemma3"]))
    published.save_pretrained(tmp_path / "model")
    settings = LoraSettings(rank=4)
    adapters = peft.LoraConfig(r=4, lora_alpha=settings.alpha, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(published, adapters).eval()
    adapted.save_pretrained(tmp_path / "checkpoint")

    policy = make_policy(str(tmp_path / "model"), settings.rank)
    policy.restore(tmp_path / "checkpoint")
    assert_scores_like(policy, adapted)


@pytest.mark.parametrize("kind", ["llama", "tied", "moe", "convolution", "gpt2", "alibi", "layer_dropout"])
def test_all_of_a_text_model_is_trained(tiny, kind):
    assert not unused_parameters(load_model(tiny(kind), torch.float32))


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_gemma_3n_scores_samples_and_checkpoints_as_its_text_model(tmp_path, is_multimodal):
    fields = {name: value for name, value in GEMMA4_TEXT.items() if name != "global_head_dim"}
    config = transformers.Gemma3nTextConfig(**fields, laurel_rank=4, activation_sparsity_pattern=[0.9, 0.0, 0.0, 0.0])
    published = transformers.Gemma3nForCausalLM(config).eval()
    published.save_pretrained(tmp_path)
    if is_multimodal:  # in the published layout
        weights = {f"model.language_model.{name}": value for name, value in published.model.state_dict().items()}
        weights["model.audio_tower.conformer.0.norm.weight"] = torch.ones(4)
        save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
        (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3n", "text_config": config.to_dict()}))

    full = make_policy(str(tmp_path), rank=0)
    assert full.uses_tree
    assert_scores_like(full, published)
    assert full.score([ROW]).states.shape == (len(ROW.positions), config.hidden_size)
    assert not [name for name in full.served_weights() if "language_model" in name]

    policy = make_policy(str(tmp_path))
    assert_scored_like_flat(policy, sample(policy, [IDS[:3], IDS, IDS], tokens=4))
    recomputing = make_policy(str(tmp_path), activation_checkpointing=True)
    for each in (policy, recomputing):
        each.score([ROW]).logprobs.sum().backward()
    torch.testing.assert_close(gradients(recomputing.model), gradients(policy.model))

    policy.save(tmp_path / "adapter")
    assert_scores_like(policy, load_model(str(tmp_path / "adapter"), torch.float32))


def test_a_model_that_fails_on_plain_text_is_refused_as_it_loads(tmp_path):
    config = transformers.LlamaConfig(**TINY_CONFIG | {"num_key_value_heads": 3})  # which does not divide the heads
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="can't be trained: it fails on a few tokens"):
        make_policy(str(tmp_path))
