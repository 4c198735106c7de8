"""Tree attention for sampling, where a call can cost more than its arithmetic.

`Blocks` makes a call for each block. Here blocks of about one size are padded to one shape, and go in a single call.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.cpu import attention as cpu_attention
from agentrl.model.device import upload
from agentrl.model.tree.attention import Block, KeyValueStore, visible_within

SIZE_RATIO = 4  # of the most to the fewest queries among blocks that are padded to one shape
FEW_KEYS = 512  # blocks with more are padded to one shape only with those that have at least half as many
KEY_MULTIPLE = 16  # CUDA's memory-efficient kernel wants the mask's rows aligned

# Takes a query, key and value, each [blocks, kv_heads, tokens, head_dim], and a mask. Returns tensors whose first three
# dimensions are the query's.
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Sequence[Tensor]]


class BatchedBlocks:
    """An `AttentionLayout` that takes the arguments of `Blocks`, and gives the same result."""

    def __init__(
        self,
        blocks: Sequence[Block],
        device: torch.device,
        store: KeyValueStore | None = None,
        max_padded_queries: float = math.inf,
    ) -> None:
        self.store = store
        query_counts = [len(block.query_depth) for block in blocks]
        first_queries = np.cumsum([0, *query_counts[:-1]])

        indices_by_size = defaultdict(list)
        for index, count in enumerate(query_counts):
            is_alone = count > max_padded_queries
            key_size = (len(blocks[index].keys) // FEW_KEYS).bit_length()
            indices_by_size[math.ceil(math.log(count, SIZE_RATIO)), key_size, index if is_alone else None].append(index)

        self._batches = []
        places = np.empty(sum(query_counts), np.int64)  # of each query, among the padded outputs of all batches
        next_place = 0
        for indices in indices_by_size.values():
            batch = _PaddedBlocks([blocks[index] for index in indices], first_queries[indices], device)
            self._batches.append(batch)
            for index in indices:
                own = np.arange(query_counts[index])
                places[first_queries[index] + own] = next_place + own
                next_place += batch.max_queries
        self._places = upload(places, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """See `AttentionLayout.attend`."""

        def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> list[Tensor]:
            kernel = cpu_attention.attend if cpu_attention.applies_to(queries) else F.scaled_dot_product_attention
            return [kernel(queries, keys, values, mask, scale=scale)]

        return self.apply(attention, query, key, value, window)[0]

    def apply(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> list[Tensor]:
        """Each of the kernel's results, as [queries, heads, ...]."""
        by_batch = [batch.apply(kernel, query, key, value, window) for batch in self._batches]
        return [torch.cat(parts).index_select(0, self._places) for parts in zip(*by_batch, strict=True)]


class _PaddedBlocks:
    """Blocks of one shape. Padding repeats a block's last query or key, so that it never reads an unwritten value."""

    def __init__(self, blocks: Sequence[Block], first_queries: np.ndarray, device: torch.device) -> None:
        self._blocks = blocks
        self.max_queries = max(len(block.query_depth) for block in blocks)
        self._max_keys = math.ceil(max(len(block.keys) for block in blocks) / KEY_MULTIPLE) * KEY_MULTIPLE

        queries = []
        keys = []
        for block, first in zip(blocks, first_queries, strict=True):
            queries.append(first + np.arange(self.max_queries).clip(max=len(block.query_depth) - 1))
            keys.append(block.keys.take(np.arange(self._max_keys), mode="clip"))
        self._queries = upload(np.concatenate(queries), device)
        self._keys = upload(np.concatenate(keys), device)
        self._masks: dict[tuple[int | None, torch.dtype, int], Tensor] = {}

    def apply(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, window: int | None) -> list[Tensor]:
        """Each of the kernel's results, as [blocks * max_queries, heads, ...]."""
        mask = self._mask(window, query.dtype, query.shape[1] // key.shape[1])
        return apply_to_blocks(kernel, query.index_select(0, self._queries), key, value, self._keys, mask)

    def _mask(self, window: int | None, dtype: torch.dtype, group_size: int) -> Tensor:
        """The additive mask, [blocks, 1, group_size * max_queries, max_keys], made once for all layers."""
        cache_key = (window, dtype, group_size)
        if cache_key not in self._masks:
            hidden = np.ones((len(self._blocks), 1, self.max_queries, self._max_keys), bool)
            for index, block in enumerate(self._blocks):
                queries, keys = block.visible.shape
                hidden[index, 0, :queries, :keys] = ~visible_within(block, window)
                hidden[index, 0, queries:, 0] = False  # a query that saw nothing would give NaN
            is_hidden = upload(hidden, self._keys.device).repeat(1, 1, group_size, 1)
            self._masks[cache_key] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
        return self._masks[cache_key]


def apply_to_blocks(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, key_indices: Tensor, mask: Tensor
) -> list[Tensor]:
    """Each of the kernel's results for blocks of one shape, as [blocks * queries, heads, ...].

    `query` has their queries, and `key_indices` the rows of their keys and values, both block after block.
    """
    count = len(mask)
    heads = query.shape[1]

    def by_block(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (count, -1)).transpose(1, 2)  # [blocks, heads, tokens, head_dim]

    # The heads that share a key head go as further queries, so that its keys are read once.
    stacked = by_block(query).reshape(count, key.shape[1], -1, query.shape[-1])
    keys, values = (by_block(tensor.index_select(0, key_indices)) for tensor in (key, value))
    results = []
    for result in kernel(stacked, keys, values, mask):
        by_head = result.reshape(count, heads, -1, *result.shape[3:])
        results.append(by_head.transpose(1, 2).flatten(0, 1))
    return results
