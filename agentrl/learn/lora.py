"""LoRA adapters, through peft, with a forward pass that makes no full-size tensor but the layer's output."""

from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from agentrl.settings import LoraSettings


class LeanLinear(peft.tuners.lora.Linear):
    def forward(self, x: Tensor) -> Tensor:
        base, rows = self.base_layer, x.reshape(-1, x.shape[-1])
        output = F.linear(rows, base.weight, base.bias)
        down = F.linear(rows, self.lora_A["default"].weight * self.scaling["default"])
        return output.addmm_(down, self.lora_B["default"].weight.T.to(down.dtype)).view(*x.shape[:-1], -1)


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
