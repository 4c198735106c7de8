"""Frozen linear layers in half the bytes, packed for forward passes.

A decode step on a CPU mostly waits for the weights to come from memory. Most models are published in bf16, whose values
fp16 can hold. So torch's FBGEMM stores them in fp16 and multiplies in fp32, with the same result. Layers that are
multiplied in bf16 anyway are packed for oneDNN.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.cpu import onednn

# `F.linear` with fixed weights and without a gradient, from an input and a term to add to the result.
PackedProduct = Callable[[Tensor, Tensor | None], Tensor]
FP16_UNDERFLOW = 2.0**-25  # half of fp16's smallest step, and about what fp32 itself rounds off a weight of 0.5
_CHECKED_ROWS = 256  # at a time, so that they stay in the processor's cache

# Frozen weights never change, so they are packed once for all steps, and for all adapters on the same model.
# The keys are the first weight's memory, and then the addresses of all.
_PACKED: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], PackedProduct | None]]"
_PACKED = weakref.WeakKeyDictionary()


def _pack_fp16(weight: Tensor, bias: Tensor | None) -> PackedProduct:
    packed = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def multiply(x: Tensor, plus: Tensor | None) -> Tensor:
        output = torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
        return output if plus is None else output.add_(plus)

    return multiply


def kernels_work() -> bool:
    """Whether this build of torch has the kernels, and they multiply rightly."""
    x = torch.arange(24.0, device="cpu").view(3, 8) / 7
    weight = torch.arange(40.0, device="cpu").view(5, 8)
    bias = weight[:, 0].clone()
    try:
        result = _pack_fp16(weight, bias)(x, None)
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(result, F.linear(x, weight, bias))


AVAILABLE = kernels_work()


def pack_frozen(layers: Sequence[Any]) -> PackedProduct | None:
    """Linear layers that take the same input, as one. None if any is trained, or if fp16 would round a weight."""
    if any(parameter.requires_grad for layer in layers for parameter in layer.parameters()):
        return None
    by_addresses = _PACKED.setdefault(layers[0].weight.untyped_storage(), {})
    addresses = tuple(layer.weight.data_ptr() for layer in layers)
    if addresses not in by_addresses:
        by_addresses[addresses] = _pack(layers)
    return by_addresses[addresses]


def for_updates(layers: Sequence[Any]) -> PackedProduct | None:
    """The sampler's packed copy, where it is also the fastest for an update's forward pass."""
    return pack_frozen(layers) if type(layers[0]) is onednn.WidenedLinear and not onednn.PREFERRED else None


def joined_bias(layers: Sequence[Any]) -> Tensor | None:
    """The bias of linear layers whose outputs come side by side."""
    if layers[0].bias is None:
        return None
    return torch.cat([layer.bias for layer in layers]).to(onednn.product_dtype(layers[0]))


def _pack(layers: Sequence[Any]) -> PackedProduct | None:
    weight = torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight.detach()
    bias = joined_bias(layers)
    if onednn.product_dtype(layers[0]) == torch.bfloat16:
        packed = onednn.pack_weight(weight)
        return lambda x, plus: onednn.linear_kernel(x, packed, bias, plus)
    weight = weight.float()
    if not AVAILABLE or any((rows.half() - rows).abs_().max() > FP16_UNDERFLOW for rows in weight.split(_CHECKED_ROWS)):
        return None
    return _pack_fp16(weight, bias)
