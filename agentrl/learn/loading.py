"""Loads models, and chooses their device and precision."""

from typing import Any

import peft
import torch
import transformers

from agentrl.chat.loading import adapter_base, explained
from agentrl.errors import InputError
from agentrl.settings import ComputeSettings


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


def load_model(name: str, dtype: torch.dtype) -> Any:
    """A plain transformers model. An adapter is merged into its base."""
    with explained(name):
        base = adapter_base(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(base or name, dtype=dtype, trust_remote_code=False)
        return peft.PeftModel.from_pretrained(model, name).merge_and_unload() if base else model
