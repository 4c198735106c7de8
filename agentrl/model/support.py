"""Tells whether a model can be trained, and as what."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from agentrl.errors import InputError, brief
from agentrl.model import stock

# Checkpoints in these formats are read into full weights. gpt-oss comes in the first, and Ministral 3 in the second.
DEQUANTIZERS = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}
# transformers offers these multimodal models as language models too, but with their encoders or under their names.
TEXT_ONLY_PREFIXES = ("gemma3n", "gemma4", "qwen3_5")


def check_trainable(name: str, config: Any) -> None:
    """Raises InputError, with the reason, for a model that can't be trained."""
    reason = obstacle(config)
    if reason:
        raise InputError(f"model: {name} can't be trained: {reason}.")


@contextlib.contextmanager
def refusing_on_failure(name: str) -> Iterator[None]:
    """For a first pass over a few tokens. If the model fails at that, it is refused before any work."""
    try:
        yield
    except Exception as error:  # an untried architecture can fail in any way
        raise InputError(f"model: {name} can't be trained: it fails on a few tokens. {brief(error)}") from error


def obstacle(config: Any) -> str | None:
    """Why a model with this config can't be loaded as a `Policy`, or None."""
    method = quantization_method(config)
    if method and method not in DEQUANTIZERS:
        return (
            f"its weights are quantized with {method}. Start from the unquantized model, "
            "and pass --lora.quantize nf4 to save the memory"
        )
    if config.is_encoder_decoder:
        return "it is an encoder-decoder model, and only decoders are supported"
    if has_own_code(config):
        offers_language_model = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
        return None if offers_language_model else "its own code offers no AutoModelForCausalLM"
    if trains_as_text_model(config):
        return None if stock.text_config(config) else f"transformers has no text model for {config.model_type}"

    is_encoder = (
        getattr(config, "is_decoder", None) is False and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    if is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return f"a {config.model_type} model is no causal language model"
    return None


def has_own_code(config: Any) -> bool:
    """Whether the config's class came from the model's repository."""
    return type(config).__module__.startswith("transformers_modules.")


def trains_as_text_model(config: Any) -> bool:
    """Whether it is a multimodal model, of which only the text model is loaded."""
    is_multimodal = "text_config" in config.sub_configs
    if not is_multimodal or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    is_language_model = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return not is_language_model or config.model_type.startswith(TEXT_ONLY_PREFIXES)


def quantization_method(config: Any) -> str | None:
    """How the checkpoint's weights are quantized, if they are."""
    quantization = getattr(config, "quantization_config", None)
    if not quantization:
        return None
    return quantization.get("quant_method", "bitsandbytes")  # its early checkpoints name no method
