"""Linear layers in fp32 on a CPU, through oneDNN.

torch sends them to MKL, which leaves AVX-512 unused on AMD's processors and then takes over twice as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

AVAILABLE = torch.backends.mkldnn.is_available()
X86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")  # elsewhere torch has another BLAS
Gradients = tuple[Tensor | None, ...]


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` without a gradient. The weight may be a transposed view, or `packed`."""
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # or it takes a kernel that is hundreds of times slower
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def packed(weight: Tensor) -> Tensor:
    """Laid out once as oneDNN reads it. Doing that on every call dominates on a decoding step's few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def suits(x: Tensor, weight: Tensor) -> bool:
    plain = x.is_cpu and x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return AVAILABLE and X86 and plain and not torch.compiler.is_compiling() and x.numel() > 0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by the faster way where there is one."""
    if not suits(x, weight):
        return F.linear(x, weight, bias)
    return _Plain.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class Linear(torch.nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


LINEAR = (torch.nn.Linear, Linear)  # other subclasses may compute anything


def speed_up(model: torch.nn.Module) -> None:
    """In place."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear


class _Plain(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_output: Tensor) -> Gradients:
        (x, weight), wanted = context.saved_tensors, context.needs_input_grad
        return (
            onednn(of_output, weight.T) if wanted[0] else None,
            onednn(of_output.T, x.T) if wanted[1] else None,
            of_output.sum(0) if wanted[2] else None,
        )


class Adapted(torch.autograd.Function):
    """A frozen layer plus `up @ down`, on rows. With a gate its input is `silu(gate) * x`, which is not kept."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, gate: Tensor | None, down: Tensor, up: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        rows = x if gate is None else F.silu(gate).mul_(x)
        low = onednn(rows, down)
        context.save_for_backward(x, gate, down, up, weight, low)
        return onednn(rows, weight, bias).addmm_(low, up.T)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, of_output: Tensor) -> Gradients:
        x, gate, down, up, weight, low = context.saved_tensors
        of_output = of_output.contiguous()
        of_low, of_up = onednn(of_output, up.T), onednn(low.T, of_output.T).T
        of_rows = onednn(of_output, weight.T).addmm_(of_low, down)
        if gate is None:
            return of_rows, None, onednn(of_low.T, x.T), of_up, None, None
        opened = F.silu(gate)
        of_x = opened * of_rows
        of_gate = torch.ops.aten.silu_backward(of_rows.mul_(x), gate)
        return of_x, of_gate, onednn(of_low.T, opened.mul_(x).T), of_up, None, None
