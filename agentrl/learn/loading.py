"""Loads tokenizers and models, and chooses their device and precision."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from agentrl.errors import InputError, brief
from agentrl.settings import ComputeSettings, LoraSettings


def choose_device(settings: ComputeSettings) -> tuple[torch.device, torch.dtype]:
    name = settings.device if settings.device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
    if name not in [
        "cpu",
        *["cuda"] * torch.cuda.is_available(),
        *map("cuda:{}".format, range(torch.cuda.device_count())),
    ]:
        raise InputError(f"compute.device: this machine has no {name}. The choices are auto, cpu, cuda and cuda:N.")
    precision = settings.precision
    if precision == "auto":
        precision = "fp32" if name == "cpu" else "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
    return torch.device(name), {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers each have their own kinds
        where = "the folder" if Path(name).is_dir() else "a folder or the hub model"
        raise InputError(f"model: cannot load {where} {name}. {brief(error)}") from error


def adapter_base(name: str) -> str | None:
    """The base model, if `name` is a folder that holds an adapter."""
    file = Path(name) / "adapter_config.json"
    return json.loads(file.read_text())["base_model_name_or_path"] if file.is_file() else None


def load_tokenizer(name: str) -> tuple[Any, list[int], int | None]:
    """The tokenizer, the stop ids of the model's configs and its context length. No weights are read."""
    with _explained(name):
        base = adapter_base(name) or name
        config = transformers.AutoConfig.from_pretrained(base, trust_remote_code=False).get_text_config()
        own = (Path(name) / "tokenizer_config.json").is_file()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name if own else base, trust_remote_code=False)
    stops = [getattr(config, "eos_token_id", None)]
    with contextlib.suppress(OSError):
        stops.append(transformers.GenerationConfig.from_pretrained(base).eos_token_id)
    ids = [token for stop in stops if stop is not None for token in (stop if isinstance(stop, list) else [stop])]
    return tokenizer, ids, getattr(config, "max_position_embeddings", None)


def load_model(name: str, dtype: torch.dtype) -> Any:
    """A plain transformers model. An adapter is merged into its base."""
    with _explained(name):
        base = adapter_base(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(base or name, dtype=dtype, trust_remote_code=False)
        return peft.PeftModel.from_pretrained(model, name).merge_and_unload() if base else model


def add_adapters(model: Any, settings: LoraSettings) -> Any:
    """Puts LoRA on the linear layers, in place, but for the head and MoE routers. Returns peft's wrapper."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module is not model.get_output_embeddings()
    }
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted({name.rpartition(".")[2] for name in layers} - {"gate", "router"}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="CAUSAL_LM",
    )
    return peft.get_peft_model(model, config)
