"""LoRA adapters, through peft, with a forward pass that makes no full-size tensor but the layer's output."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from agentrl.settings import LoraSettings


class LeanLinear(peft.tuners.lora.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return self.adapted(x, self.base_layer.weight, self.base_layer.bias)

    def adapted(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = F.linear(rows := x.reshape(-1, x.shape[-1]), weight, bias)
        down = F.linear(rows, self.lora_A["default"].weight * self.scaling["default"])
        return output.addmm_(down, self.lora_B["default"].weight.T.to(down.dtype)).view(*x.shape[:-1], -1)


@dataclass(frozen=True)
class Layers:
    """Which linear layers get adapters. MoE routers never do."""

    attention: bool = True
    mlp: bool = True
    unembed: bool = False


def add_adapters(model: Any, settings: LoraSettings, layers: Layers) -> Any:
    """In place. Returns peft's wrapper."""

    def wanted(name: str, module: Any) -> bool:
        if module is model.get_output_embeddings():
            return layers.unembed
        return layers.attention if re.search("attn|attention", name) else layers.mlp

    linear = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    chosen = {name for name, module in linear.items() if wanted(name, module)}
    shared = {name.rpartition(".")[2] for name in linear.keys() - chosen}  # GPT-2 has a c_proj of each kind
    targets = {name if name.rpartition(".")[2] in shared else name.rpartition(".")[2] for name in chosen}
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=sorted(targets - {"gate", "router"}),
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in linear.values()),
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")  # load_model unties to merge
        wrapper = peft.get_peft_model(model, config)
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear and type(module.base_layer) is torch.nn.Linear:
            module.__class__ = LeanLinear
    return wrapper


def merged_weight(layer: Any) -> Tensor:
    weight = layer.base_layer.weight
    if isinstance(layer, LeanLinear) and weight.dtype == torch.float32:
        up, down = layer.lora_B["default"].weight, layer.lora_A["default"].weight
        return torch.addmm(weight, up, down, alpha=layer.scaling["default"])
    return (weight + layer.get_delta_weight("default")).to(weight.dtype)
