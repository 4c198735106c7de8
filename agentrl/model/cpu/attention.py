"""Attention in bf16 on a CPU, as two batched products and a softmax.

torch's own kernel multiplies in fp32 through MKL, whatever its inputs are, and takes nearly three times as long.

`query` is [..., rows, head_dim], and `key` and `value` are [..., keys, head_dim]. An additive `mask` is
[..., queries, keys]. If there are more rows than queries, the heads that share a key head are stacked, and it repeats.
"""

from typing import Any

import torch
from torch import Tensor

from agentrl.model.cpu import bf16


def applies_to(query: Tensor) -> bool:
    return query.is_cpu and query.dtype == torch.bfloat16 and bf16.is_fast()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Scaled dot-product attention, with gradients. All scores exist at once, so pass few rows."""
    return _Attention.apply(_scaled(query, scale), key, value, mask)


def attend_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The same without gradients, and each row's logsumexp of its scores, in fp32."""
    scores = _scores(_scaled(query, scale), key, mask)
    weights = scores.softmax(-1)
    logsumexp = scores.amax(-1).float() - weights.amax(-1).float().log()  # read off the largest, to spare the exp
    return weights @ value, logsumexp


def _scaled(query: Tensor, scale: float | None) -> Tensor:
    return query * (query.shape[-1] ** -0.5 if scale is None else scale)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ key.mT
    if mask is not None:
        scores.unflatten(-2, (-1, mask.shape[-2])).add_(mask.unsqueeze(-3))
    return scores


class _Attention(torch.autograd.Function):
    """As in FlashAttention (Dao et al., 2022), the weights are not kept but computed again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        return _scores(query, key, mask).softmax(-1) @ value

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, mask = ctx.saved_tensors
        weights = _scores(query, key, mask).softmax(-1)
        grad_scores = torch._softmax_backward_data(grad_output @ value.mT, weights, -1, weights.dtype)
        return grad_scores @ key, grad_scores.mT @ query, weights.mT @ grad_output, None
