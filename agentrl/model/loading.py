"""Loads models, and chooses their device and precision."""

import copy
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import accelerate
import peft
import torch
import transformers

from agentrl.chat.loading import adapter_base, explain_load_errors, load_config, load_pretrained
from agentrl.config.settings import ComputeSettings
from agentrl.errors import InputError
from agentrl.model import stock, support

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FINGERPRINT_VALUES = 256  # read from the start of each weight
FINGERPRINT_LENGTH = 12  # hex digits


def choose_device(settings: ComputeSettings) -> tuple[torch.device, torch.dtype]:
    """The device and the precision that the settings ask for, with `auto` resolved for this machine."""
    name = settings.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    names = _device_names()
    if name not in names:
        raise InputError(f"compute.device: this machine has no {name}. The choices are auto, {', '.join(names)}.")

    precision = settings.precision
    if precision == "auto":
        if not name.startswith("cuda"):
            precision = "fp32"
        elif torch.cuda.is_bf16_supported(including_emulation=False):
            precision = "bf16"
        else:
            precision = "fp16"

    if name == "cuda":
        name = f"cuda:{torch.cuda.current_device()}"  # each thread has its own current device, so name this one
    return torch.device(name), DTYPES[precision]


def _device_names() -> list[str]:
    names = ["cpu"]
    if torch.cuda.is_available():
        names.append("cuda")
    for index in range(torch.cuda.device_count()):
        names.append(f"cuda:{index}")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator and accelerator.type != "cuda":
        names.append(accelerator.type)  # such as mps
    return names


def load_model(name: str, dtype: torch.dtype, trust_remote_code: bool = False, keep_lora: bool = False) -> Any:
    """Load a transformers model from a folder or the hub. If `name` is an adapter, it is merged into its base.

    With `keep_lora`, plain LoRA layers stay apart, so that the base's weights still fit in half precision.
    """
    with explain_load_errors(name):
        base = adapter_base(name)
        model = _load_language_model(base or name, dtype, trust_remote_code)
        if base:
            return _with_adapter(model, name, keep_lora)
        return model


def add_stop_ids(model: Any, ids: Iterable[int]) -> None:
    """List the ids in the model's generation config. That of a base model lacks the token that ends a turn."""
    listed = model.generation_config.eos_token_id
    if not isinstance(listed, list):
        listed = [] if listed is None else [listed]
    missing = sorted(set(ids) - set(listed))
    if missing:
        model.generation_config.eos_token_id = [*listed, *missing]
        # Or transformers may make it anew from config.json.
        stock.set_private(model.generation_config, "_from_model_config", False)


def spell_out_rope_theta(config_file: Path) -> None:
    """Puts `rope_theta` back where published configs have it. transformers saves it only within `rope_parameters`.

    SGLang's Granite reads the published place alone, and would take a default that makes it another model.
    """
    theta = (json.loads(config_file.read_bytes()).get("rope_parameters") or {}).get("rope_theta")
    if theta is not None:
        edit_config(config_file, rope_theta=theta)


def edit_config(config_file: Path, **fields: Any) -> None:
    """Sets these fields in a saved model's config.json."""
    config = json.loads(config_file.read_bytes())
    config_file.write_text(json.dumps(config | fields, indent=2) + "\n", encoding="utf-8")


def _load_language_model(name: str, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    config = load_config(name, trust_remote_code)
    support.check_trainable(name, config)

    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": trust_remote_code}
    method = support.quantization_method(config)
    if method:
        options["quantization_config"] = getattr(transformers, support.DEQUANTIZERS[method])(dequantize=True)

    if config.model_type == "gemma3n":  # its vision tower can't even be built without the timm package
        model = load_pretrained(transformers.AutoModelForCausalLM, name, config=config.text_config, **options)
        return stock.text_model(model)
    if support.trains_as_text_model(config):
        return stock.text_model(load_pretrained(transformers.AutoModelForImageTextToText, name, **options))
    if config.model_type == "minimind":
        options["dtype"] = torch.float32  # in which a probe can tell whether a stock model equals it

    model = load_pretrained(transformers.AutoModelForCausalLM, name, **options)
    if support.has_own_code(config):
        restore_computed_buffers(model)
    if config.model_type == "minimind":
        return _cast_parameters(stock.stock_minimind(model), dtype)
    if method:
        return _cast_parameters(model, dtype)  # dequantizing gives bf16, whatever was asked for
    return model


def _cast_parameters(model: Any, dtype: torch.dtype) -> Any:
    """Unlike `model.to`, it leaves the rotary embedding's frequencies in fp32."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def restore_computed_buffers(model: Any) -> None:
    """Fills the buffers that a model's own code computes and does not save, such as its rotary embedding's tables.

    transformers 5 builds a model without values, and leaves such buffers empty unless the code was written for that.
    """
    with accelerate.init_empty_weights(include_buffers=False):
        fresh = type(model)(model.config)
    saved = model.state_dict()
    for path, buffer in fresh.named_buffers():
        if path not in saved:
            owner, _, name = path.rpartition(".")
            setattr(model.get_submodule(owner), name, buffer)


def _with_adapter(model: Any, adapter: str, keep_lora: bool) -> Any:
    head = model.get_output_embeddings()
    targets = peft.PeftConfig.from_pretrained(adapter).target_modules or ()
    if any(module is head and path in targets for path, module in model.named_modules()):
        # Merged into a tied head, the adapter would change the input embeddings too.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = False
    wrapper = peft.PeftModel.from_pretrained(model, adapter)
    return model if keep_lora and _has_only_plain_lora(model) else wrapper.merge_and_unload()


def _has_only_plain_lora(model: Any) -> bool:
    """Whether each of peft's layers adds just B A x to a linear layer, and all have one rank."""
    layers = [module for module in model.modules() if type(module).__module__.startswith("peft.")]
    return all(
        type(layer) is peft.tuners.lora.Linear
        and type(layer.base_layer) is torch.nn.Linear
        and not (layer.lora_variant or any(layer.lora_bias.values()))
        and layer.r == layers[0].r
        for layer in layers
    )


def copy_sharing_weights(model: Any) -> Any:
    """A copy of the model with modules and parameters of its own, whose weights lie in the original's memory."""
    memo: dict[int, Any] = {}  # deepcopy takes what is in its memo as already copied
    for parameter in model.parameters():
        memo[id(parameter)] = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    for buffer in model.buffers():
        memo[id(buffer)] = buffer.detach()
    return copy.deepcopy(model, memo)


def fingerprint(model: Any) -> str:
    """A short hash of the model's weights, apart from its adapters. A saved adapter holds that of its base.

    It reads only shapes and signs, so it does not depend on the model's path or precision.
    """
    digest = hashlib.sha256()
    for name, weight in model.named_parameters():
        if ".lora_" in name:
            continue
        signs = (weight.flatten()[:FINGERPRINT_VALUES] > 0).tolist()
        digest.update(repr((tuple(weight.shape), signs)).encode())
    return digest.hexdigest()[:FINGERPRINT_LENGTH]
