"""Frozen linear layers that are stored in fp16 and multiplied in fp32, by torch's FBGEMM.

A decode step on a CPU mostly waits for the weights to come from memory. Most models are published in bf16, whose values
fp16 can hold, so the same product reads half as many bytes.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

PackedLinear = Any  # a torch.ScriptObject
FP16_UNDERFLOW = 2.0**-25  # half of fp16's smallest step, and about what fp32 itself rounds off a weight of 0.5

# Frozen weights never change, so they are packed once for all steps, and for all adapters on the same model.
# The keys are the first weight's memory, and then the addresses of all.
_PACKED: "weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], PackedLinear | None]]"
_PACKED = weakref.WeakKeyDictionary()


def linear_kernel(x: Tensor, packed: PackedLinear) -> Tensor:
    """`F.linear`, without a gradient."""
    return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)


def kernels_work() -> bool:
    """Whether this build of torch has the kernels, and they multiply rightly."""
    x = torch.arange(24.0, device="cpu").view(3, 8) / 7
    weight = torch.arange(40.0, device="cpu").view(5, 8)
    bias = weight[:, 0].clone()
    try:
        result = linear_kernel(x, torch.ops.quantized.linear_prepack_fp16(weight, bias))
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(result, F.linear(x, weight, bias))


AVAILABLE = kernels_work()


def pack_frozen(layers: Sequence[Any]) -> PackedLinear | None:
    """Linear layers that take the same input, as one. None if any is trained, or if fp16 would round a weight."""
    if not AVAILABLE or any(parameter.requires_grad for layer in layers for parameter in layer.parameters()):
        return None
    by_addresses = _PACKED.setdefault(layers[0].weight.untyped_storage(), {})
    addresses = tuple(layer.weight.data_ptr() for layer in layers)
    if addresses not in by_addresses:
        by_addresses[addresses] = _pack(layers)
    return by_addresses[addresses]


def _pack(layers: Sequence[Any]) -> PackedLinear | None:
    weight = torch.cat([layer.weight for layer in layers])
    if (weight.half() - weight).abs_().max() > FP16_UNDERFLOW:
        return None
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return torch.ops.quantized.linear_prepack_fp16(weight, bias)
