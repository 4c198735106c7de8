"""Tiny random models of today's architectures, as their makers publish them, each with its real chat template."""

import copy
from pathlib import Path

import torch
import transformers

from agentrl.training.evaluation.audit import add_missing_markers
from tests.helpers.models import TINY_CONFIG, real_template, tiny_tokenizer

TEXT = TINY_CONFIG | {"head_dim": 16, "vocab_size": 672}  # with room for the templates' markers
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
VISION = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
MROPE = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}

QWEN3_5_TEXT = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4_TEXT = TEXT | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "sliding_window": 8,
    "global_head_dim": 32,
    "vocab_size_per_layer_input": 672,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 30.0,
}

# By model type: its template among those of trl, and its config.
MODELS = {
    "qwen3_5": ("qwen3_5_think", {"text_config": QWEN3_5_TEXT, "vision_config": QWEN_VISION}),
    "qwen3_vl": (
        "qwen3_vl",
        {"text_config": TEXT | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION, "tie_word_embeddings": True},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl",
        {"text_config": TEXT | EXPERTS | {"rope_parameters": MROPE}, "vision_config": QWEN_VISION},
    ),
    "gemma4": ("gemma4_v10", {"text_config": GEMMA4_TEXT, "vision_config": VISION | {"num_key_value_heads": 2}}),
    "mistral3": ("mistral_medium_3_5", {"text_config": TEXT | {"model_type": "ministral3"}, "vision_config": VISION}),
    "lfm2": ("lfm2_2_5_v4", TEXT | {"layer_types": ["conv", "full_attention"]}),
    "gpt_oss": ("gptoss", TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}),
}


def save_todays_model(folder, model_type):
    """Returns the model that it saved."""
    template, fields = MODELS[model_type]
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(fields))
    is_multimodal = "text_config" in fields
    auto_class = transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    model.save_pretrained(folder)

    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = Path(real_template(template)).read_text()
    add_missing_markers(tokenizer, tokenizer.chat_template)
    tokenizer.save_pretrained(folder)
    return model
