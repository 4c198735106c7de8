"""Applies a grammar's masks to logits, for the sampler and the trainer alike."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from agentrl.chat.masks import Mask
from agentrl.model.device import upload

_BITS = [1 << bit for bit in range(8)]


def masked(logits: Tensor, masks: Sequence[Mask]) -> Tensor:
    """`logits`, [rows, vocab], with -inf where a row's mask forbids the token. `masks` may be empty."""
    if not any(masks):
        return logits
    vocab = logits.shape[1]
    width = (vocab + 7) // 8
    numbers, distinct = _numbered(masks)

    # The model's vocabulary may be padded beyond the tokenizer's, and no grammar allows the padding.
    packed = b"".join(mask[:width].ljust(width, b"\0") if mask else b"\xff" * width for mask in distinct)
    table = upload(np.frombuffer(bytearray(packed), np.uint8).reshape(-1, width, 1), logits.device)
    forbidden = (table & upload(_BITS, logits.device, np.uint8)).eq(0).flatten(1)[:, :vocab]
    return logits.masked_fill(forbidden.index_select(0, upload(numbers, logits.device)), -torch.inf)


def distinct_rows(nodes: np.ndarray, masks: Sequence[Mask]) -> tuple[np.ndarray, np.ndarray, list[Mask]]:
    """The rows of logits that targets need: the node of each, each target's row, and each row's mask.

    Target i follows `nodes[i]` under `masks[i]`, if there are any. One node can have been sampled under several.
    """
    if not masks:
        return *np.unique(nodes, return_inverse=True), []
    numbers, distinct = _numbered(masks)
    pairs, rows = np.unique(nodes.astype(np.int64) * len(distinct) + numbers, return_inverse=True)
    return pairs // len(distinct), rows, [distinct[number] for number in pairs % len(distinct)]


def _numbered(masks: Sequence[Mask]) -> tuple[np.ndarray, list[Mask]]:
    """For each mask its place among the distinct ones, and those."""
    places: dict[Mask, int] = {}
    numbers = [places.setdefault(mask, len(places)) for mask in masks]
    return np.array(numbers, np.int64), list(places)
