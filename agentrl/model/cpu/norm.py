"""RMSNorm (Zhang and Sennrich, 2019) in few passes over its input: y = gain * x / sqrt(mean(x²) + epsilon).

`x` is [..., width] and `gain` is [width].
"""

from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, gain: Tensor, epsilon: float, kept: torch.dtype) -> Tensor:
    """The backward pass reads a copy of `x` in the precision `kept`."""
    if torch.is_grad_enabled():
        return _RMSNorm.apply(x, gain, epsilon, kept)
    return (x * _inverse_rms(x, epsilon)).mul_(gain)


def _inverse_rms(x: Tensor, epsilon: float) -> Tensor:
    """[..., 1]."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / x.shape[-1]).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """Autograd would go over the rows twice as often as this does. Below, r is the inverse RMS."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float, kept: torch.dtype) -> Tensor:
        inverse_rms = _inverse_rms(x, epsilon)
        ctx.save_for_backward(x.to(kept), gain, inverse_rms)
        return (x * inverse_rms).mul_(gain)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, gain, inverse_rms = ctx.saved_tensors
        x = x.float()
        grad_times_x = grad_output * x

        # dx = r * (dy * gain - x * projection), where projection = r² * mean(dy * gain * x)
        projection = (grad_times_x @ gain)[..., None] * inverse_rms.square() / len(gain)
        grad_x = (grad_output * gain).addcmul_(x, projection, value=-1).mul_(inverse_rms)

        # dgain = the sum over all rows of dy * x * r
        grad_gain = None
        if ctx.needs_input_grad[1]:
            grad_gain = grad_times_x.mul_(inverse_rms).flatten(0, -2).sum(0)
        return grad_x, grad_gain, None, None
