"""Attention of each node to its ancestors, registered with transformers so that models keep their own code.

Queries go block by block, each over only the keys that its nodes can see. No N x N matrix is ever made.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from agentrl.learn.tree import Tree

NAME = "agentrl_tree"
BLOCK = 64

# Takes a layer's new keys and values, as [tokens, heads, width], and returns all that the blocks index.
Store = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Block:
    """Some consecutive queries."""

    keys: np.ndarray  # which keys any of them sees
    visible: np.ndarray  # [queries, keys]: the key is the query itself or an ancestor
    query_depth: np.ndarray
    key_depth: np.ndarray


class Layout:
    """Who attends to whom in one forward pass. It reaches the attention layers as a keyword argument."""

    def __init__(self, blocks: Sequence[Block], device: torch.device, store: Store | None = None) -> None:
        self.blocks, self.store = blocks, store
        self.keys = torch.from_numpy(np.concatenate([block.keys for block in blocks])).to(device)
        self.query_counts = [len(block.query_depth) for block in blocks]
        self.key_counts = [len(block.keys) for block in blocks]
        self._masks: dict[tuple[int | None, torch.dtype], list[Tensor]] = {}

    @classmethod
    def of(cls, tree: Tree, device: torch.device) -> "Layout":
        blocks, start = [], 0
        while start < len(tree):
            # Each block copies its ancestors' keys. Blocks grow with depth, so that the copies stay linear in the tree.
            queries = np.arange(start, min(start + max(BLOCK, tree.depth[start] // 8), len(tree)))
            # In depth-first order, an ancestor that comes before the block is an ancestor of its first node.
            keys = np.concatenate([np.flatnonzero(tree.end[:start] > start), queries])
            visible = (keys <= queries[:, None]) & (queries[:, None] < tree.end[keys])
            blocks.append(Block(keys, visible, tree.depth[queries], tree.depth[keys]))
            start += len(queries)
        return cls(blocks, device)

    def masks(self, window: int | None, dtype: torch.dtype) -> list[Tensor]:
        """Additive masks, made once for all layers. A sliding window counts depth, not node numbers."""
        if (window, dtype) not in self._masks:
            masks = []
            for block in self.blocks:
                near = block.query_depth[:, None] - block.key_depth < window if window else True
                mask = np.where(block.visible & near, np.float32(0), np.float32(-np.inf))
                masks.append(torch.from_numpy(mask).to(self.keys.device, dtype))
            self._masks[window, dtype] = masks
        return self._masks[window, dtype]


def _window(module: Any) -> int | None:
    """The layer's sliding window, for models that put it only in the mask that we replace."""
    kinds = getattr(module.config, "layer_types", None)
    sliding = not kinds or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if sliding else None


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """Takes and returns [tokens, heads, width]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (query, key, value))
    if len(query) > BLOCK:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)[0].transpose(0, 1)
    # In a small block, the heads that share a key head go as further queries, so that its keys are read once.
    stacked = q.reshape(1, k.shape[1], -1, q.shape[-1])
    output = F.scaled_dot_product_attention(stacked, k, v, mask.repeat(q.shape[1] // k.shape[1], 1), scale=scale)
    return output.reshape(q.shape[1], len(query), -1).transpose(0, 1)


def tree_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, *, layout: Layout, **options: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux", "position_bias"):
        if options.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    query, key, value = (x[0].transpose(0, 1).to(value.dtype) for x in (query, key, value))
    if layout.store:
        key, value = layout.store(module.layer_idx, key, value)
    blocks = zip(
        query.split(layout.query_counts),
        key.index_select(0, layout.keys).split(layout.key_counts),
        value.index_select(0, layout.keys).split(layout.key_counts),
        layout.masks(options.get("sliding_window") or _window(module), query.dtype),
        strict=True,
    )
    return torch.cat([_attend(*block, options.get("scaling")) for block in blocks])[None], None


AttentionInterface.register(NAME, tree_attention)
