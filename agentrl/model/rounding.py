"""How much of its training a model loses when it is saved in half precision.

A published weight is one of the values that its precision has. If training moved it by less than half the distance to
the next, it is rounded straight back.
"""

from typing import Any

import torch
from torch import Tensor

SAMPLE_VALUES = 2**16  # about so many are taken of each weight, so that two whole models need never be in memory


def sample_weights(model: Any) -> dict[str, tuple[Tensor, int]]:
    """By name, evenly spaced values of each weight, and for how many each stands."""
    samples = {}
    for name, weight in model.state_dict().items():
        if weight.is_floating_point():
            stride = weight.numel() // SAMPLE_VALUES | 1  # odd, so that it does not stay in a few columns
            samples[name] = weight.flatten()[::stride].to(torch.float32, copy=True), stride
    return samples


def share_lost(
    before: dict[str, tuple[Tensor, int]], after: dict[str, tuple[Tensor, int]], dtype: torch.dtype
) -> float:
    """1 − (Δ' · Δ) / (Δ · Δ), for the change Δ of the weights and what is left of it, Δ', once they are rounded."""
    kept = whole = 0.0
    for name, (trained, stride) in after.items():
        if name in before and before[name][0].shape == trained.shape:
            start = before[name][0].double()
            change = trained.double() - start
            kept += stride * float((trained.to(dtype).double() - start) @ change)
            whole += stride * float(change @ change)
    return min(max(1 - kept / whole, 0.0), 1.0) if whole else 0.0
