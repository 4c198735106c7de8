"""Turns a loaded model into a stock transformers language model with the same weights.

The token tree, LoRA, FSDP and the inference servers all know the stock classes. So a multimodal model is trained as its
text model, and a MiniMind model as the Qwen3 or Llama model that it equals.
"""

import contextlib
import copy
import logging
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from agentrl.errors import InputError, brief

log = logging.getLogger(__name__)

# These text models have no class with a head. On text alone, their multimodal rotary embedding is the ordinary one.
STOCK_TEXT_TYPES = {"qwen3_vl_text": "qwen3", "qwen3_vl_moe_text": "qwen3_moe"}

PROBE_TOKENS = 32
PROBE_TOLERANCE = 1e-3  # for the largest gap between logits, in fp32

_MINIMIND_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_act",
    "max_position_embeddings",
    "rms_norm_eps",
    "bos_token_id",
    "eos_token_id",
)
_MINIMIND_MOE_FIELDS = (
    "num_experts",
    "num_experts_per_tok",
    "moe_intermediate_size",
    "norm_topk_prob",
    "router_aux_loss_coef",
)


def build(model_class: Any, config: Any, weights: Mapping[str, Tensor], dtype: torch.dtype) -> Any:
    """A model of that class with these weights. Raises ValueError unless they are just the ones that it needs."""
    model, info = model_class.from_pretrained(
        None, config=config, state_dict=dict(weights), dtype=dtype, output_loading_info=True
    )
    misfits = [*info["missing_keys"], *info["unexpected_keys"]]
    if misfits:
        raise ValueError(f"the weight {min(misfits)} does not fit a {model_class.__name__}")
    set_private(model, "_weight_conversions", None)  # so that it is saved in the usual layout, which servers read
    return model


def set_private(owner: Any, name: str, value: Any) -> None:
    """Sets an attribute that transformers may rename in any release, and does not do so in vain."""
    if not hasattr(owner, name):
        raise InputError(
            f"transformers {transformers.__version__} has no {type(owner).__name__}.{name}, on which agentrl relies. "
            "Run agentrl doctor for the versions that work."
        )
    setattr(owner, name, value)


def _build_language_model(config: Any, weights: Mapping[str, Tensor], source: Any) -> Any:
    model = build(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, weights, source.dtype)
    model.name_or_path = source.name_or_path
    with contextlib.suppress(AttributeError):  # a class of a model's own may have none
        model.generation_config = source.generation_config
    return model


def _has_tied_head(model: Any) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


# Multimodal models


def text_config(config: Any) -> Any:
    """The config of the stock language model that a multimodal model is trained as. None if there is none."""
    text = copy.deepcopy(config.get_text_config())
    if text.model_type in STOCK_TEXT_TYPES:
        fields = text.to_dict()
        model_type = STOCK_TEXT_TYPES[fields.pop("model_type")]
        rope = fields["rope_parameters"]
        fields["rope_parameters"] = {key: value for key, value in rope.items() if not key.startswith("mrope")}
        text = transformers.AutoConfig.for_model(model_type, **fields)
        if model_type == "qwen3_moe":
            text.norm_topk_prob = True  # Qwen3-VL always does so, and has no setting for it
    return text if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else None


def text_model(multimodal: Any) -> Any:
    """The language model inside a multimodal one, without the encoders of images and sound."""
    config = text_config(multimodal.config)
    config.tie_word_embeddings = _has_tied_head(multimodal)

    weights = {f"model.{name}": value for name, value in multimodal.get_decoder().state_dict().items()}
    weights["lm_head.weight"] = multimodal.get_output_embeddings().weight.detach()
    return _build_language_model(config, weights, multimodal)


# MiniMind


def stock_minimind(own: Any) -> Any:
    """The stock model that equals a MiniMind model in fp32, or else that model itself: its code is often edited."""
    try:
        stock = _build_language_model(_minimind_config(own), own.state_dict(), own)
        _check_same_logits(stock, own)
    except (AttributeError, RuntimeError, ValueError) as error:
        log.warning(
            "This MiniMind model equals no stock one (%s): running its own code, which is slower.", brief(error)
        )
        return own
    return stock


def _minimind_config(own: Any) -> Any:
    config = own.config
    attention = own.model.layers[0].self_attn
    fields = {name: getattr(config, name) for name in _MINIMIND_FIELDS}
    fields["head_dim"] = attention.head_dim
    fields["tie_word_embeddings"] = torch.equal(own.lm_head.weight, own.model.embed_tokens.weight)

    rope = {"rope_type": "default", "rope_theta": config.rope_theta}
    if getattr(config, "inference_rope_scaling", False):
        rope |= {**config.rope_scaling, "rope_type": "yarn"}
    fields["rope_parameters"] = rope

    if config.use_moe:
        return transformers.Qwen3MoeConfig(**fields, **{name: getattr(config, name) for name in _MINIMIND_MOE_FIELDS})
    if hasattr(attention, "q_norm"):  # from MiniMind 3 on
        return transformers.Qwen3Config(**fields)
    return transformers.LlamaConfig(**fields)


@torch.no_grad()
def _check_same_logits(model: Any, other: Any) -> None:
    ids = torch.randint(model.config.vocab_size, (1, PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    gap = (model(input_ids=ids).logits - other(input_ids=ids).logits).abs().max()
    if not gap < PROBE_TOLERANCE:
        raise ValueError(f"a probe's logits differ by {gap:.2g}")
