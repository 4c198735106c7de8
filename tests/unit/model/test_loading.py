"""What is refused, the precision of the weights, and pinned revisions."""

import asyncio
import json
import shutil

import pytest
import torch
import transformers

from agentrl.chat.loading import adapter_base, load_config, load_tokenizer
from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.model.loading import add_stop_ids, fingerprint, load_model
from agentrl.model.support import check_trainable
from agentrl.training.setup.sampling import open_inference
from tests.helpers.models import make_policy


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (transformers.T5Config(), "encoder-decoder"),
        (transformers.BertConfig(), "no causal language model"),
        (transformers.ViTConfig(), "no causal language model"),
        (transformers.LlamaConfig(quantization_config={"quant_method": "awq"}), "quantized with awq.*--lora.quantize"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_its_config(config, reason):
    with pytest.raises(InputError, match=reason):
        check_trainable("it", config)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "llama", "gemma3", "mistral3", "qwen3_vl", "qwen3_5_moe"])
def test_language_models_and_their_multimodal_wrappers_are_accepted(model_type):
    assert check_trainable("it", transformers.AutoConfig.for_model(model_type)) is None


def test_evaluation_loads_the_weights_in_the_precision_that_it_computes_in(tiny):
    async def weight_dtypes():
        config = parse_config([f"--model={tiny()}", "--compute.precision=bf16", "--tool.builtin=false"])
        async with open_inference(config, []) as inference:
            return {weight.dtype for weight in inference.policy.model.parameters()}

    assert asyncio.run(weight_dtypes()) == {torch.bfloat16}


def test_a_pinned_revision_is_loaded_and_a_saved_adapter_keeps_it(tiny, tmp_path, monkeypatch):
    pinned = "1" * 40
    newest = "2" * 40
    repository = tmp_path / "hub/models--someone--tiny"
    shutil.copytree(tiny(seed=0), repository / "snapshots" / pinned)
    shutil.copytree(tiny("qwen3"), repository / "snapshots" / newest)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(newest)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    name = f"someone/tiny@{pinned}"
    assert load_config("someone/tiny").model_type == "qwen3"
    assert load_config(name).model_type == "llama"

    policy = make_policy(name)
    assert fingerprint(policy.model) == fingerprint(load_model(tiny(seed=0), torch.float32))
    adapter = tmp_path / "adapter"
    policy.save(adapter)
    stored = json.loads((adapter / "adapter_config.json").read_text())
    assert (stored["base_model_name_or_path"], stored["revision"]) == ("someone/tiny", pinned)
    assert adapter_base(str(adapter)) == name
    assert load_model(str(adapter), torch.float32).config.model_type == "llama"
    assert load_tokenizer(str(adapter)).eos_token == "<|im_end|>"


def test_a_saved_model_has_its_rope_theta_where_servers_read_it(tiny, tmp_path):
    policy = make_policy(tiny())
    policy.config.rope_parameters["rope_theta"] = 5e6
    policy.save_merged(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["rope_theta"] == 5e6
    assert transformers.AutoConfig.from_pretrained(tmp_path).rope_parameters["rope_theta"] == 5e6


def test_full_weights_are_saved_in_fp32_and_name_the_precision_that_they_were_trained_in(tiny, tmp_path):
    policy = make_policy(tiny(), rank=0, precision="bf16")
    policy.save(tmp_path)

    assert transformers.AutoConfig.from_pretrained(tmp_path).dtype == torch.bfloat16
    saved = dict(load_model(str(tmp_path), torch.float32).named_parameters())
    assert all(torch.equal(saved[name], weight) for name, weight in policy.parameters.items())


def test_a_private_name_that_transformers_has_dropped_is_not_set_in_silence(tiny):
    model = load_model(tiny(), torch.float32)
    del model.generation_config._from_model_config
    with pytest.raises(InputError, match=r"GenerationConfig\._from_model_config"):
        add_stop_ids(model, [99])
