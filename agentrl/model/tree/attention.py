"""Tree attention: each node attends to itself and its ancestors, and to no other branch.

The tree's nodes go through the model as one sequence, with their depths as position ids. Attention is the only part of
a transformer that mixes tokens. So with the mask below, each node gets the hidden state that it has in its own row.
This is the mask for the rows `A B C`, `A B D E` and `A F`:

                keys
                A B C D E F
    queries  A  x
             B  x x
             C  x x x
             D  x x . x          a causal mask would also allow the dots
             E  x x . x x
             F  x . . . . x

The whole [nodes, nodes] mask is never made. Queries go block by block, each block over only the keys that its nodes can
see. The function is registered with transformers' `AttentionInterface`, so that models keep their own code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from agentrl.model.cpu import attention as cpu_attention
from agentrl.model.cpu import onednn
from agentrl.model.device import upload
from agentrl.model.tree.trie import Tree

IMPLEMENTATION = "agentrl_tree"  # the name under which transformers knows `tree_attention`
SMALL_BLOCK = 64  # queries in a block near the root
DEPTH_PER_QUERY = 8  # deeper down, a block has one query for every so many ancestors
UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias")  # s_aux holds attention sinks

# Takes a layer's index and its new keys and values, [tokens, kv_heads, head_dim]. Returns all keys and values that the
# queries may attend to, earlier ones included. The sampler's KV cache is one, and a shared prefix is another.
KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


class AttentionLayout(Protocol):
    """Who attends to whom in one forward pass. It reaches the attention layers as the keyword argument `layout`."""

    store: KeyValueStore | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """Scaled dot-product attention under this layout's mask, within a sliding window if there is one.

        `query` and the result are [queries, heads, head_dim]. `key` and `value` are [keys, kv_heads, head_dim].
        """


class HeadShape(NamedTuple):
    """Of an attention layer. Those of one model may differ, as Gemma 4's do."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor) -> "HeadShape":
        """From the arguments of `AttentionLayout.attend`."""
        return cls(query.shape[1], key.shape[1], key.shape[2], value.shape[2])


@dataclass(frozen=True)
class Block:
    """Some consecutive queries, and the keys that they see."""

    keys: np.ndarray  # [keys]: the indices of the keys that any of the queries sees
    visible: np.ndarray  # [queries, keys]: whether the key is the query's own or an ancestor's
    query_depth: np.ndarray  # [queries]
    key_depth: np.ndarray  # [keys]


class Blocks:
    """The `AttentionLayout` that works on any device: one call of torch's attention for each block of queries."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, store: KeyValueStore | None = None) -> None:
        self.blocks = blocks
        self.store = store
        self.keys = upload(np.concatenate([block.keys for block in blocks]), device)
        self.query_counts = [len(block.query_depth) for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        self._mask_cache: dict[tuple[int | None, torch.dtype, int], list[Tensor]] = {}
        self._chunk_cache: dict[tuple[int | None, torch.dtype], list[cpu_attention.ChunkedBlock]] = {}

    @classmethod
    def of(cls, tree: Tree, device: torch.device, start: int = 0, store: KeyValueStore | None = None) -> "Blocks":
        """The layout in which the nodes from `start` on are queries. Keys of earlier nodes must come from `store`."""
        blocks = []
        while start < len(tree):
            # Each block copies its ancestors' keys. Blocks grow with depth, so that the copies stay linear in the tree.
            size = max(SMALL_BLOCK, tree.depth[start] // DEPTH_PER_QUERY)
            stop = min(start + size, len(tree))
            blocks.append(_tree_block(tree, start, stop))
            start = stop
        return cls(blocks, device, store)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """See `AttentionLayout.attend`."""
        is_update_in_fp32 = torch.is_grad_enabled() and query.dtype == torch.float32 and onednn.is_eager_cpu(query)
        if is_update_in_fp32 or cpu_attention.applies_to(query):
            return cpu_attention.attend_blocks(query, key, value, self._chunked(window, query.dtype), scale)

        queries = query.split(self.query_counts)
        keys = key.index_select(0, self.keys).split(self.key_counts)
        values = value.index_select(0, self.keys).split(self.key_counts)
        group_size = query.shape[1] // key.shape[1]  # query heads for each key head
        masks = self._masks(window, query.dtype, group_size)

        outputs = []
        for block_query, block_key, block_value, mask in zip(queries, keys, values, masks, strict=True):
            outputs.append(_attend_block(block_query, block_key, block_value, mask, scale))
        return torch.cat(outputs)

    def _chunked(self, window: int | None, dtype: torch.dtype) -> list[cpu_attention.ChunkedBlock]:
        """The blocks as a CPU takes them, made once for all layers."""
        if (window, dtype) not in self._chunk_cache:
            chunks = [cpu_attention.chunks_of(visible_within(block, window), dtype) for block in self.blocks]
            self._chunk_cache[window, dtype] = list(zip(self.keys.split(self.key_counts), chunks, strict=True))
        return self._chunk_cache[window, dtype]

    def _masks(self, window: int | None, dtype: torch.dtype, group_size: int) -> list[Tensor]:
        """Each block's additive mask, made once for all layers."""
        cache_key = (window, dtype, group_size)
        if cache_key not in self._mask_cache:
            masks = []
            for block in self.blocks:
                mask = upload(_additive_mask(block, window), self.keys.device).to(dtype)
                masks.append(mask.repeat(group_size, 1) if group_size > 1 and _stacks_heads(mask) else mask)
            self._mask_cache[cache_key] = masks
        return self._mask_cache[cache_key]


def _tree_block(tree: Tree, start: int, stop: int) -> Block:
    """The block whose queries are the nodes from `start` up to `stop`."""
    queries = np.arange(start, stop)
    # In depth-first order, any query's ancestor that comes before the block is an ancestor of the first query too.
    ancestors = np.flatnonzero(tree.end[:start] > start)
    keys = np.concatenate([ancestors, queries])
    visible = (keys <= queries[:, None]) & (queries[:, None] < tree.end[keys])
    return Block(keys, visible, tree.depth[queries], tree.depth[keys])


def visible_within(block: Block, window: int | None) -> np.ndarray:
    """[queries, keys]: whether the query attends to the key, in a layer with this sliding window."""
    if not window:
        return block.visible
    distance = block.query_depth[:, None] - block.key_depth  # along the row, not between node numbers
    return block.visible & (distance < window)


def _additive_mask(block: Block, window: int | None) -> np.ndarray:
    """[queries, keys]: 0 where the query attends to the key, and -inf elsewhere."""
    return np.where(visible_within(block, window), np.float32(0), np.float32(-np.inf))


def _stacks_heads(by_query: Tensor) -> bool:
    """Whether the heads that share a key head go as further queries, so that its keys are read once.

    On CUDA they always do, or torch would keep all scores: its efficient kernel takes no grouped heads.
    """
    return len(by_query) <= SMALL_BLOCK or not by_query.is_cpu


def _attend_block(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Attention for one block. Takes and returns [tokens, heads, head_dim]."""
    queries, heads, head_dim = query.shape
    kv_heads = key.shape[1]
    is_stacked = _stacks_heads(query)

    # torch wants [1, heads, tokens, head_dim].
    query = query.transpose(0, 1)[None]
    key = key.transpose(0, 1)[None]
    value = value.transpose(0, 1)[None]
    if not is_stacked:
        output = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
        return output[0].transpose(0, 1)

    stacked = query.reshape(1, kv_heads, -1, head_dim)  # [1, kv_heads, group_size * queries, head_dim]
    output = F.scaled_dot_product_attention(stacked, key, value, mask, scale=scale)
    return output.reshape(heads, queries, -1).transpose(0, 1)


def window_of(module: Any) -> int | None:
    """An attention layer's sliding window, or None. Some models put it only in the mask, which we replace."""
    layer_types = getattr(module.config, "layer_types", None)
    if layer_types and layer_types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(module.config, "sliding_window", None)


def tree_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: AttentionLayout,
    **options: Any,
) -> tuple[Tensor, None]:
    """The function that a transformers attention layer calls, once it has its queries, keys and values.

    `query` is [1, heads, tokens, head_dim], and `key` and `value` are [1, kv_heads, tokens, head_dim]. Returns the
    output, [1, tokens, heads, head_dim], and None in place of the attention weights.
    """
    for option in UNSUPPORTED_OPTIONS:
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")

    query = query[0].transpose(0, 1).to(value.dtype)
    key = key[0].transpose(0, 1).to(value.dtype)
    value = value[0].transpose(0, 1)
    if layout.store is not None:
        key, value = layout.store(module.layer_idx, key, value)

    window = options.get("sliding_window") or window_of(module)
    output = layout.attend(query, key, value, window, options.get("scaling"))
    return output[None], None


AttentionInterface.register(IMPLEMENTATION, tree_attention)
