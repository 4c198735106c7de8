"""LoRA adapters (Hu et al., 2021), through peft, with a forward pass that needs less memory than peft's.

An adapted layer computes y = W x + b + (alpha / rank) B A x, and trains only A and B. Here `down` is A with that scale,
[rank, in_features], and `up` is B, [out_features, rank].
"""

import functools
import re
import warnings
from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Any

import peft
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from agentrl.config.settings import LoraSettings
from agentrl.errors import InputError
from agentrl.model.cpu import onednn, packing
from agentrl.model.cpu.fused_lora import fused_lora
from agentrl.model.cpu.same_input import SameInput
from agentrl.model.moe import is_router, stacked_expert_weights
from agentrl.model.quantize import dequantized

ADAPTER = "default"  # peft's name for a model's only adapter
# peft refuses an adapter on the `out_proj` of these, since Mamba's fused kernel reads its weight directly.
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}


class FusedLoraLinear(peft.tuners.lora.Linear):
    """peft's LoRA layer, with a forward pass that makes no full-size tensor but its output."""

    same_input: SameInput | None = None

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """From [..., in_features] to [..., out_features]. With a `gate` of x's shape, the input is `silu(gate) * x`."""
        if self.same_input and onednn.is_eager_cpu(x):
            return self.same_input.output(self, x, functools.partial(_multiply, self.same_input.layers, None))
        if onednn.is_eager_cpu(x):
            return _multiply([self], gate, x)[0]
        return self.forward_with_base(x, self.base_layer.weight, self.base_layer.bias, gate)

    def scaled_down_weight(self) -> Tensor:
        """(alpha / rank) A, [rank, in_features]."""
        return self.lora_A[ADAPTER].weight * self.scaling[ADAPTER]

    def up_weight(self) -> Tensor:
        """B, [out_features, rank]."""
        return self.lora_B[ADAPTER].weight

    def forward_with_base(self, x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """`forward`, with `weight` and `bias` in place of the base layer's. The head passes them in fp32."""
        down = self.scaled_down_weight()
        up = self.up_weight()
        rows = x.reshape(-1, x.shape[-1])  # [tokens, in_features]
        if gate is not None:
            gate = gate.reshape(rows.shape)

        if onednn.is_eager_cpu(rows):
            (output,) = fused_lora(rows, gate, [weight], [bias], down, [up])
        else:
            if gate is not None:
                rows = F.silu(gate) * rows
            low_rank = F.linear(rows, down)  # [tokens, rank]
            output = F.linear(rows, weight, bias).addmm_(low_rank, up.T.to(low_rank.dtype))
        return output.view(*x.shape[:-1], len(weight))


def _multiply(layers: Sequence[FusedLoraLinear], gate: Tensor | None, x: Tensor) -> list[Tensor]:
    """The outputs of layers that read the same input, on a CPU."""
    bases = [layer.base_layer for layer in layers]
    dtype = onednn.product_dtype(bases[0])
    outputs = fused_lora(
        x.reshape(-1, x.shape[-1]).to(dtype),
        None if gate is None else gate.reshape(-1, x.shape[-1]),
        [base.weight for base in bases],
        [base.bias for base in bases],
        torch.cat([layer.scaled_down_weight() for layer in layers]),
        [layer.up_weight() for layer in layers],
        packing.for_updates(bases),
    )
    return [output.view(*x.shape[:-1], -1) for output in outputs]


# The layers that amount to one matrix and a bias, and nothing else.
AFFINE_TYPES = (FusedLoraLinear, *onednn.LINEAR_TYPES)


@dataclass(frozen=True)
class Layers:
    """Which linear layers get adapters. MoE routers never do."""

    attention: bool = True
    mlp: bool = True
    unembed: bool = False  # the output head


def add_adapters(
    model: Any, settings: LoraSettings, layers: Layers, unused: Set[Tensor], revision: str | None = None
) -> Any:
    """Give the model new adapters and freeze its other weights, in place. Returns peft's wrapper of the model.

    Layers whose weights are `unused` get none. `revision` is the base model's on the hub, which a saved adapter names.
    """
    experts = stacked_expert_weights(model) if settings.experts else None
    if settings.experts and not experts:
        raise InputError("lora.experts: this model has no stacked experts")
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=_target_modules(model, layers, unused),
        target_parameters=experts,
        revision=revision,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        task_type="CAUSAL_LM",
    )
    with warnings.catch_warnings():
        # peft warns of an adapter on a tied head, which `load_model` unties before it merges.
        warnings.filterwarnings("ignore", ".*(tie_word_embeddings|fan_in_fan_out)")
        wrapper = peft.get_peft_model(model, config)

    fuse_adapters(model)
    return wrapper


def fuse_adapters(model: Any) -> None:
    """Turn peft's layers into `FusedLoraLinear`s, in place."""
    for module in model.modules():
        if type(module) is peft.tuners.lora.Linear and type(module.base_layer) in onednn.LINEAR_TYPES:
            module.__class__ = FusedLoraLinear


def _target_modules(model: Any, layers: Layers, unused: Set[Tensor]) -> list[str]:
    """The names by which peft finds the chosen layers: short ones such as `q_proj`, or else whole paths."""
    refused_names = {"out_proj"} if model.config.model_type in MAMBA_TYPES else set()
    chosen_paths = []
    other_names = set()
    for path, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D):
            chosen = False
        elif module is model.get_output_embeddings():
            chosen = layers.unembed
        elif is_router(path) or module.weight in unused or _short_name(path) in refused_names:
            chosen = False
        elif re.search("attn|attention", path):
            chosen = layers.attention
        else:
            chosen = layers.mlp

        if chosen:
            chosen_paths.append(path)
        else:
            other_names.add(_short_name(path))

    targets = set()
    for path in chosen_paths:
        # A short name could match a module that was not chosen: GPT-2 has a c_proj in its attention and in its MLP.
        name = _short_name(path)
        targets.add(path if name in other_names else name)
    return sorted(targets)


def _short_name(path: str) -> str:
    return path.rpartition(".")[2]


def merged_weight(layer: Any) -> Tensor:
    """An adapted layer's weight with its adapter added in, W + (alpha / rank) B A. The layer is not changed."""
    weight = dequantized(getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight")))
    if type(layer.get_base_layer()) is onednn.WidenedLinear:
        weight = weight.float()
    if isinstance(layer, FusedLoraLinear) and weight.dtype == torch.float32:
        lora_a = layer.lora_A[ADAPTER].weight
        lora_b = layer.lora_B[ADAPTER].weight
        return torch.addmm(weight, lora_b, lora_a, alpha=layer.scaling[ADAPTER])
    return (weight + layer.get_delta_weight(ADAPTER)).to(weight.dtype)
