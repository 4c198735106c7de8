"""Attention on a CPU, as two batched products and a softmax.

In bf16, torch's own kernel multiplies in fp32 through MKL, and takes nearly three times as long. In fp32 it is as fast,
but an update would keep each block's copy of its keys, which is five times the memory.

Unless a function says otherwise, `query` is [..., rows, head_dim], and `key` and `value` are [..., keys, head_dim]. An
additive `mask` is [..., queries, keys], or has only the last keys. If a query has several rows, one for each head
that shares the keys, they are neighbours.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.model.cpu import bf16

CHUNK_QUERIES = 64  # whose scores exist at once


class Chunk(NamedTuple):
    """Consecutive queries of a block."""

    keys: int  # how many of the block's keys they need. The later ones are hidden from them all.
    mask: Tensor  # [queries, the last of those keys]. They all see the earlier ones.


ChunkedBlock = tuple[Tensor, Sequence[Chunk]]  # the indices of its keys, and its chunks


def chunks_of(visible: np.ndarray, dtype: torch.dtype) -> list[Chunk]:
    """From a block's [queries, keys]: whether the query attends to the key."""
    chunks = []
    for start in range(0, len(visible), CHUNK_QUERIES):
        part = visible[start : start + CHUNK_QUERIES]
        keys = int(np.flatnonzero(part.any(0))[-1]) + 1
        masked = part[:, part[:, :keys].all(0).argmin() : keys]
        chunks.append(Chunk(keys, torch.from_numpy(np.where(masked, np.float32(0), np.float32(-np.inf))).to(dtype)))
    return chunks


def applies_to(query: Tensor) -> bool:
    """Whether it is faster than torch's kernel."""
    return query.is_cpu and query.dtype == torch.bfloat16 and bf16.is_fast()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Scaled dot-product attention, for sampling."""
    return _scores(_scaled(query, scale), key, mask).softmax(-1) @ value


def attend_with_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """The same, and each row's logsumexp of its scores, in fp32."""
    scores = _scores(_scaled(query, scale), key, mask)
    weights = scores.softmax(-1)
    logsumexp = scores.amax(-1).float() - weights.amax(-1).float().log()  # read off the largest, to spare the exp
    return weights @ value, logsumexp


def attend_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[ChunkedBlock], scale: float | None
) -> Tensor:
    """Attention with gradients, in blocks of consecutive queries.

    `query` and the result are [queries, heads, head_dim]. `key` and `value` are [keys, kv_heads, head_dim].
    """
    queries, heads, _ = query.shape
    by_key_head = _scaled(query, scale).unflatten(1, (key.shape[1], -1)).transpose(0, 1)
    inputs = (tensor.contiguous() for tensor in (by_key_head, key.transpose(0, 1), value.transpose(0, 1)))
    return _BlockAttention.apply(*inputs, blocks).transpose(0, 1).reshape(queries, heads, -1)


def _scaled(query: Tensor, scale: float | None) -> Tensor:
    return query * (query.shape[-1] ** -0.5 if scale is None else scale)


def _scores(query: Tensor, key: Tensor, mask: Tensor | None) -> Tensor:
    scores = query @ key.mT
    if mask is not None:
        scores[..., -mask.shape[-1] :].unflatten(-2, (mask.shape[-2], -1)).add_(mask.unsqueeze(-2))
    return scores


class _BlockAttention(torch.autograd.Function):
    """As in FlashAttention (Dao et al., 2022), only the inputs are kept, and the backward pass finds the weights again.

    `query` and the result are [kv_heads, queries, group_size, head_dim]. `key` and `value` are
    [kv_heads, keys, head_dim].
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[ChunkedBlock]) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.blocks = blocks
        output = query.new_empty(*query.shape[:-1], value.shape[-1])
        for place, _, keys, values, mask in _chunks(key, value, blocks):
            _rows(output, place).copy_(_scores(_rows(query, place), keys, mask).softmax(-1) @ values)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_query = torch.empty_like(query)
        # Many blocks add to a key's gradient, so the sums are in fp32.
        grad_key, grad_value = (torch.zeros(tensor.transpose(0, 1).shape) for tensor in (key, value))

        for place, index, keys, values, mask in _chunks(key, value, ctx.blocks):
            rows, grad_rows = _rows(query, place), _rows(grad_output, place)
            weights = _scores(rows, keys, mask).softmax(-1)
            grad_scores = torch._softmax_backward_data(grad_rows @ values.mT, weights, -1, weights.dtype)
            _rows(grad_query, place).copy_(grad_scores @ keys)
            _add_rows(grad_key, index, (grad_scores.mT @ rows).transpose(0, 1))
            _add_rows(grad_value, index, (weights.mT @ grad_rows).transpose(0, 1))
        return grad_query, grad_key.transpose(0, 1), grad_value.transpose(0, 1), None


def _chunks(
    key: Tensor, value: Tensor, blocks: Sequence[ChunkedBlock]
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """For each chunk of each block: its queries' places, its keys' indices, those keys and values, and its mask."""
    start = 0
    for index, chunks in blocks:
        keys, values = key.index_select(1, index), value.index_select(1, index)
        for count, mask in chunks:
            yield slice(start, start + len(mask)), index[:count], keys[:, :count], values[:, :count], mask
            start += len(mask)


def _rows(tensor: Tensor, queries: slice) -> Tensor:
    """A view, [kv_heads, rows, head_dim]."""
    return tensor[:, queries].flatten(1, 2)


def _add_rows(total: Tensor, index: Tensor, rows: Tensor) -> None:
    """`index_add_` for indices that are all different, which this does several times as fast."""
    total.index_copy_(0, index, total.index_select(0, index).add_(rows))
