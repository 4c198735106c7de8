"""Tree attention for sampling on a CPU, which reads the prefix that all streams share only once.

This is the split of Hydragen (Juravsky et al. 2024). One call attends all queries to the shared keys, with no mask.
Another attends each block to the keys of its own. Each part's logsumexp then says how much it counts:

    output = lerp(own output, shared output, sigmoid(shared logsumexp − own logsumexp))
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agentrl.model.cpu import attention as cpu_attention
from agentrl.model.tree.attention import Block, Blocks, KeyValueStore
from agentrl.model.tree.batched import BatchedBlocks

MAX_PADDED_QUERIES = 64  # a larger block has a call of its own, since padding would cost more than the call


def _attention_and_logsumexp(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """In fp32 it is torch's own attention on a CPU, whose public form does not return the logsumexp."""
    if cpu_attention.applies_to(query):
        return cpu_attention.attend_with_logsumexp(query, key, value, mask, scale)
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    return kernel(query, key, value, attn_mask=mask, scale=scale)


class CascadeBlocks:
    """An `AttentionLayout` without a gradient. It takes the arguments of `Blocks`, and gives the same result."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, store: KeyValueStore | None = None) -> None:
        self.store = store
        self._blocks = blocks
        self._device = device
        self._max_depth = max(block.query_depth.max() for block in blocks)

        self._is_shared = _shared_keys(blocks)
        shared = np.flatnonzero(self._is_shared)
        self._has_shared = len(shared) > 0
        is_first_rows = self._has_shared and shared[-1] == len(shared) - 1  # as a rule, and then nothing is copied
        self._shared = slice(len(shared)) if is_first_rows else torch.from_numpy(shared)

    @functools.cached_property
    def _own(self) -> BatchedBlocks:
        own = [_with_keys(block, ~self._is_shared[block.keys]) for block in self._blocks]
        return BatchedBlocks(own, self._device, max_padded_queries=MAX_PADDED_QUERIES)

    @functools.cached_property
    def _whole(self) -> Blocks:
        return Blocks(self._blocks, self._device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """See `AttentionLayout.attend`."""
        is_cut = window and window <= self._max_depth
        if len(self._blocks) == 1 or is_cut or key.shape != value.shape:  # the kernel takes one size of head
            return self._whole.attend(query, key, value, window, scale)
        if not self._has_shared:
            return self._own.attend(query, key, value, None, scale)

        attention = functools.partial(_attention_and_logsumexp, scale=scale)
        own, own_logsumexp = self._own.apply(attention, query, key, value, None)

        # The heads that share a key head go as further queries, so that its keys are read once.
        queries, heads, head_dim = query.shape
        stacked = query.transpose(0, 1).reshape(1, key.shape[1], -1, head_dim)
        shared_key, shared_value = (tensor[self._shared].transpose(0, 1)[None] for tensor in (key, value))
        shared, logsumexp = attention(stacked, shared_key, shared_value, None)
        shared = shared.reshape(heads, queries, head_dim).transpose(0, 1)

        weight = torch.sigmoid(logsumexp.reshape(heads, queries).T - own_logsumexp)
        return own.lerp_(shared, weight[..., None].to(own.dtype))


def _shared_keys(blocks: Sequence[Block]) -> np.ndarray:
    """For each key, whether it is an ancestor of every query."""
    min_depth = min(block.query_depth.min() for block in blocks)
    seen_by_block = [block.keys[block.visible.all(0) & (block.key_depth < min_depth)] for block in blocks]
    num_keys = max(block.keys.max() for block in blocks) + 1
    return np.bincount(np.concatenate(seen_by_block), minlength=num_keys) == len(blocks)


def _with_keys(block: Block, is_kept: np.ndarray) -> Block:
    return Block(block.keys[is_kept], block.visible[:, is_kept], block.query_depth, block.key_depth[is_kept])
