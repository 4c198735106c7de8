"""Tree attention in one CUDA kernel, through torch's FlexAttention.

FlexAttention cuts the [queries, keys] mask into square tiles. It skips the empty ones, computes the full ones without a
mask, and asks a function about each pair in the others. Which tile is which follows from the tree's `end` and `depth`,
so the whole mask is never made.
"""

import functools
import logging
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._dynamo import config as dynamo_config
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from agentrl.model.device import upload
from agentrl.model.tree.attention import Blocks, HeadShape, KeyValueStore
from agentrl.model.tree.trie import Tree

log = logging.getLogger(__name__)

TILE = 128  # queries or keys along a tile's side
MIN_TILES = 2  # the compiler makes a kernel of its own for a size of 1
MAX_COMPILATIONS = 32  # a run needs a few: with and without a gradient, for each shape of its model's heads


class FlexLayout:
    """The `AttentionLayout` for CUDA. It takes the arguments of `Blocks.of`, and gives the same result.

    Off CUDA it runs uncompiled, which is only good for tests. On CUDA it never does, since that builds the scores of
    all pairs of nodes: past `MAX_COMPILATIONS`, it warns and attends block by block. So it does in layers whose heads
    have one of the `unfit` shapes.
    """

    def __init__(
        self,
        tree: Tree,
        device: torch.device,
        start: int = 0,
        store: KeyValueStore | None = None,
        unfit: Collection[HeadShape] = (),
    ) -> None:
        self.store = store
        self._unfit = unfit
        self._mask_for_window = functools.cache(lambda window: block_mask(tree, start, window, device))
        self._blocks = functools.cache(lambda: Blocks.of(tree, device, start))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        """See `AttentionLayout.attend`."""
        if HeadShape.of(query, key, value) in self._unfit:
            return self._blocks().attend(query, key, value, window, scale)

        mask = self._mask_for_window(window)
        padded_queries, padded_keys = mask.seq_lengths
        inputs = (_pad_and_batch(query, padded_queries), *(_pad_and_batch(x, padded_keys) for x in (key, value)))
        if scale is None:
            scale = query.shape[-1] ** -0.5

        # Autocast has nothing left to cast, and each state of it would be compiled anew.
        try:
            with (
                torch.autocast(query.device.type, enabled=False),
                dynamo_config.patch(recompile_limit=MAX_COMPILATIONS),
            ):
                output = _kernel(compiled=query.is_cuda)(*inputs, block_mask=mask, scale=scale, enable_gqa=True)
        except FailOnRecompileLimitHit:
            _warn_of_too_many_compilations()
            return self._blocks().attend(query, key, value, window, scale)
        return output[0].transpose(0, 1)[: len(query)]


@functools.cache
def _kernel(compiled: bool) -> Callable[..., Any]:
    if compiled:
        return torch.compile(flex_attention, dynamic=True, fullgraph=True)  # which raises at the limit
    return flex_attention


@functools.cache
def _warn_of_too_many_compilations() -> None:
    log.warning("Flex attention was compiled %d times: new shapes go block by block, slowly.", MAX_COMPILATIONS)


def _pad_and_batch(tensor: Tensor, length: int) -> Tensor:
    """From [tokens, heads, head_dim] to [1, heads, length, head_dim]."""
    padded = F.pad(tensor, (0, 0, 0, 0, 0, length - len(tensor)))
    return padded.transpose(0, 1)[None]


def block_mask(tree: Tree, start: int, window: int | None, device: torch.device) -> BlockMask:
    """The mask in which the nodes from `start` on are queries, and all nodes are keys."""
    # Both sides are padded to whole tiles, with nodes that see only themselves, so that no query's row is empty.
    # There are always more keys than queries, since equal sizes too would get a kernel of their own.
    queries = max(_round_up_to_tiles(len(tree) - start), MIN_TILES * TILE)
    keys = _round_up_to_tiles(max(start, 1) + queries)
    end = np.concatenate([tree.end, np.arange(len(tree), keys) + 1])  # [keys]
    depth = np.pad(tree.depth, (0, keys - len(tree)))  # [keys]
    query_depth = depth[start : start + queries]  # [queries]

    # A key is seen by the queries in its subtree, which are counted from `start`. All that `visible` reads is a tensor
    # and not a number, so that another tree needs no other kernel.
    subtree_start = upload(np.arange(keys) - start, device)
    subtree_end = upload(end - start, device)
    key_depth = upload(depth, device)
    depth_before_window = upload(query_depth - (window or keys), device)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        in_subtree = (subtree_start[key] <= query) & (query < subtree_end[key])
        return in_subtree & (key_depth[key] > depth_before_window[query])

    tiles = _classify_tiles(end, depth, query_depth, start, window)
    partial_counts, partial_indices = _list_tiles(tiles.nonempty & ~tiles.full, device)
    full_counts, full_indices = _list_tiles(tiles.full, device)
    return BlockMask.from_kv_blocks(
        partial_counts, partial_indices, full_counts, full_indices, BLOCK_SIZE=TILE, mask_mod=visible
    )


def _round_up_to_tiles(length: int) -> int:
    return math.ceil(length / TILE) * TILE


class _Tiles(NamedTuple):
    nonempty: np.ndarray  # [query tiles, key tiles]: some query may see some key
    full: np.ndarray  # [query tiles, key tiles]: every query sees every key


def _classify_tiles(
    key_end: np.ndarray, key_depth: np.ndarray, query_depth: np.ndarray, start: int, window: int | None
) -> _Tiles:
    """Apply the tree's rule, key <= query < end[key], to the extremes of each tile. The first query is node `start`."""
    key_end = key_end.reshape(-1, TILE)  # [key tiles, TILE]
    key_depth = key_depth.reshape(-1, TILE)  # [key tiles, TILE]
    query_depth = query_depth.reshape(-1, TILE)  # [query tiles, TILE]

    first_query = start + TILE * np.arange(len(query_depth))[:, None]  # [query tiles, 1]
    last_query = first_query + TILE - 1
    first_key = TILE * np.arange(len(key_end))  # [key tiles]
    last_key = first_key + TILE - 1

    nonempty = (first_key <= last_query) & (first_query < key_end.max(1))
    full = (last_key <= first_query) & (last_query < key_end.min(1))
    if window:
        least_distance = query_depth.min(1)[:, None] - key_depth.max(1)
        greatest_distance = query_depth.max(1)[:, None] - key_depth.min(1)
        nonempty &= least_distance < window
        full &= greatest_distance < window
    return _Tiles(nonempty, full)


def _list_tiles(chosen: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
    """A [query tiles, key tiles] choice, in the form that `BlockMask` takes.

    That is how many key tiles each query tile has, [1, 1, query tiles], and the key tiles' indices with the chosen ones
    first, [1, 1, query tiles, key tiles].
    """
    counts = chosen.sum(1)
    indices = np.argsort(~chosen, axis=1, kind="stable")
    return upload(counts[None, None], device, np.int32), upload(indices[None, None], device, np.int32)
