"""Tree attention for sampling, in a few fixed shapes, so that a CUDA graph can replay a pass.

A graph repeats the same kernels on the same memory. So all that differs between two passes of one shape lies in two
tensors, which are overwritten. Padding repeats the last query or key, and so never reads an unwritten value.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.device import upload
from agentrl.model.tree.attention import Block, KeyValueStore
from agentrl.model.tree.batched import apply_to_blocks

BLOCK_QUERIES = 16
MIN_KEYS = 256


class FixedShape(NamedTuple):
    """Both are powers of two."""

    blocks: int
    keys: int  # of each block

    @classmethod
    def of(cls, blocks: Sequence[Block]) -> "FixedShape":
        """The least that holds these blocks."""
        keys = max(MIN_KEYS, *(len(block.keys) for block in blocks))
        return cls(_power_of_two(len(blocks)), _power_of_two(keys))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class FixedInputs:
    """The inputs of the passes of one shape.

    Attributes:
        tokens, positions, slots: each [queries].
        keys, key_depth: each [blocks * keys].
        visible: [blocks, BLOCK_QUERIES, keys].
    """

    def __init__(self, shape: FixedShape, device: torch.device) -> None:
        self.shape = shape
        sizes = [shape.blocks * BLOCK_QUERIES] * 3 + [shape.blocks * shape.keys] * 2
        self._integers = torch.empty(sum(sizes), dtype=torch.int64, device=device)
        self.tokens, self.positions, self.slots, self.keys, self.key_depth = self._integers.split(sizes)
        self.visible = torch.empty(shape.blocks, BLOCK_QUERIES, shape.keys, dtype=torch.bool, device=device)

    def fill(self, columns: Sequence[np.ndarray], blocks: Sequence[Block]) -> None:
        """Takes the tokens, positions and slots of a pass, and its blocks, of which only the last may be short."""
        queries = np.arange(len(self.tokens)).clip(max=len(columns[0]) - 1)
        keys = np.empty((2, *self.shape), np.int64)
        visible = np.zeros(self.visible.shape, bool)
        for index, own_queries in enumerate(queries.reshape(-1, BLOCK_QUERIES)):
            block = blocks[min(index, len(blocks) - 1)]
            keys[:, index] = np.stack([block.keys, block.key_depth]).take(np.arange(self.shape.keys), 1, mode="clip")
            visible[index, :, : len(block.keys)] = block.visible[own_queries % BLOCK_QUERIES]

        integers = np.concatenate([*(column[queries] for column in columns), keys.ravel()])
        self._integers.copy_(upload(integers, self.visible.device, np.int64))
        self.visible.copy_(upload(visible, self.visible.device))


class FixedBlocks:
    """The `AttentionLayout` of one pass over `inputs`. It gives the result of `Blocks`, from the device alone."""

    def __init__(self, inputs: FixedInputs, store: KeyValueStore | None = None) -> None:
        self.store = store
        self._inputs = inputs
        self._mask = functools.cache(functools.partial(_additive_mask, inputs))  # once for all layers

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """See `AttentionLayout.attend`."""

        def attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> list[Tensor]:
            return [F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale)]

        mask = self._mask(window, query.dtype, query.shape[1] // key.shape[1])
        return apply_to_blocks(attention, query, key, value, self._inputs.keys, mask)[0]


def _additive_mask(inputs: FixedInputs, window: int | None, dtype: torch.dtype, group_size: int) -> Tensor:
    """[blocks, 1, group_size * BLOCK_QUERIES, keys]."""
    blocks = inputs.shape.blocks
    visible = inputs.visible
    if window:
        visible = visible & (inputs.key_depth.view(blocks, 1, -1) > inputs.positions.view(blocks, -1, 1) - window)
    mask = torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)
    return mask[:, None].repeat(1, 1, group_size, 1)
