"""Linear layers on a CPU, by the faster of torch's two matrix libraries.

torch sends them to MKL, which leaves AVX-512 unused on AMD's processors and can then take twice as long as oneDNN.
Without AVX-512, MKL is the faster.

Throughout, `x` is [..., in_features] and `weight` is [out_features, in_features], as for `F.linear`. A weight may be
in bf16, as `bf16.py` explains. The result is in the precision of `x`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

WIDENED_ROWS = 4096  # of a weight in bf16, whose copy in fp32 exists at once


def linear_kernel(x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None) -> Tensor:
    """`F.linear` by oneDNN, without a gradient. The weight may be a transposed view, or come from `pack_weight`.

    `plus` is added before the result is rounded. Added afterwards in bf16, a small adapter's output would be lost.
    """
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # or oneDNN takes a kernel that is hundreds of times slower
    if plus is None:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.ops.mkldnn._linear_pointwise.binary(x, plus, weight, bias, "add")


def pack_weight(weight: Tensor) -> Tensor:
    """The weight, laid out as oneDNN reads it. Laying it out on every call dominates on a decoding step's few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight)


def kernels_work() -> bool:
    """Whether the two private kernels above exist and multiply rightly. Builds for Arm have other code behind them."""
    if not torch.backends.mkldnn.is_available():  # mkldnn is oneDNN's former name
        return False
    x = torch.arange(24.0, device="cpu").view(3, 8)
    weight = torch.arange(40.0, device="cpu").view(5, 8) / 7
    bias = weight[:, 0].clone()
    try:
        results = [linear_kernel(x, weight, bias), linear_kernel(x, pack_weight(weight), plus=bias.repeat(3, 1))]
    except (AttributeError, RuntimeError):
        return False
    return all(torch.allclose(result, F.linear(x, weight, bias)) for result in results)


AVAILABLE = kernels_work()
PREFERRED = AVAILABLE and torch.backends.cpu.get_cpu_capability() == "AVX512"


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, plus: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias + plus` by the faster library, without a gradient. It may overwrite `plus`."""
    if x.dtype != weight.dtype:
        return _widened_product(x, weight, bias, plus)
    if PREFERRED:
        return linear_kernel(x, weight, bias, plus)
    if plus is None:
        return F.linear(x, weight, bias)
    return (plus if bias is None else plus.add_(bias)).addmm_(x, weight.T)


def _widened_product(x: Tensor, weight: Tensor, bias: Tensor | None, plus: Tensor | None) -> Tensor:
    """`product` in fp32, of a weight that is stored in bf16."""
    if weight.is_contiguous():
        parts = [product(x, part.float()) for part in weight.split(WIDENED_ROWS)]
        result = torch.cat(parts, -1) if len(parts) > 1 else parts[0]
        plus = result if plus is None else result.add_(plus)
    else:  # a transposed view, whose stored rows are summed over
        for columns, part in zip(x.split(WIDENED_ROWS, -1), weight.split(WIDENED_ROWS, 1), strict=True):
            plus = product(columns, part.float(), plus=plus)
    assert plus is not None
    return plus if bias is None else plus.add_(bias)


def is_eager_cpu(x: Tensor) -> bool:
    """Whether the tuned layers can take this input: on a CPU, not empty, with no autocast or compiler."""
    if not x.is_cpu or x.dtype not in (torch.float32, torch.bfloat16):
        return False
    return x.numel() > 0 and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` by the faster library, with gradients, on any device."""
    if not (is_eager_cpu(x) and (PREFERRED or x.dtype != weight.dtype)):
        return F.linear(x, weight, bias)
    return _LinearFunction.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _LinearFunction(torch.autograd.Function):
    """`product` with a backward pass. `x` is [tokens, in_features]."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)  # only the weight's gradient reads x
        return product(x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad

        grad_x = product(grad_output, weight.T) if x_needs_grad else None
        grad_weight = product(grad_output.T, x.T) if weight_needs_grad else None
        grad_bias = grad_output.sum(0) if bias_needs_grad else None
        return grad_x, grad_weight, grad_bias


class TunedLinear(torch.nn.Linear):
    """torch's linear layer, multiplied by the faster library."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Bf16Linear(TunedLinear):
    """One whose frozen weight is in bf16, as its output then is, in a model that is otherwise in fp32."""

    in_bf16 = True

    def forward(self, x: Tensor) -> Tensor:
        return linear(x.bfloat16(), self.weight, self.bias)


class WidenedLinear(TunedLinear):
    """One whose frozen weight is stored in bf16, and multiplied in fp32."""


# By exact type: other subclasses may compute anything.
LINEAR_TYPES = (torch.nn.Linear, TunedLinear, Bf16Linear, WidenedLinear)


def product_dtype(layer: Any) -> torch.dtype:
    """The precision in which a linear layer, which may have an adapter, is multiplied outside autocast."""
    layer = getattr(layer, "base_layer", layer)
    return torch.float32 if type(layer) is WidenedLinear else layer.weight.dtype


def tune_linear_layers(model: torch.nn.Module) -> None:
    """Turn each of the model's plain linear layers into a `TunedLinear`, in place."""
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = TunedLinear
