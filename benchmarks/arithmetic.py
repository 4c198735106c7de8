"""The floating-point operations that distinct tokens need, and the rate at which this machine can do them."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.episode import Episode
from agentrl.model.cpu import onednn
from agentrl.model.tree.trie import Tree

FLOPS_PER_MULTIPLY_ADD = 2
PRODUCTS_PER_SYNC = 4  # between two waits for the device


def needed_flops(config: Any, episodes: Sequence[Episode], passes: str, rank: int = 0) -> float:
    """The operations that a Llama-like model needs to `sample` the episodes, or to `update` on them.

    With a LoRA `rank`, the update has frozen weights. Nothing counts that is done twice or in vain: no recomputation,
    no masked attention, no wrong draft.
    """
    if not episodes:
        return 0.0
    tree = Tree.of([episode.ids[:-1] for episode in episodes])

    hidden = config.hidden_size
    head_dim = getattr(config, "head_dim", None) or hidden // config.num_attention_heads
    query_width = config.num_attention_heads * head_dim
    key_width = config.num_key_value_heads * head_dim
    # A layer has seven matrices, each of `hidden` by some width: query and output, key and value, and the MLP's three.
    widths = [query_width] * 2 + [key_width] * 2 + [config.intermediate_size] * 3

    # Multiply-adds of one forward pass.
    layers = config.num_hidden_layers
    weights = len(tree) * layers * hidden * sum(widths)
    weights += _count_predicting_nodes(episodes, tree) * hidden * config.vocab_size
    query_key_pairs = int((tree.depth + 1).sum())
    attention = 2 * layers * query_width * query_key_pairs  # the scores, and then the weighted values
    adapters = len(tree) * layers * rank * sum(hidden + width for width in widths)
    if passes == "sample":
        return FLOPS_PER_MULTIPLY_ADD * (weights + attention)  # the sampler's adapters are merged

    # The backward pass has two products for each of the forward pass, or one where the weight is frozen.
    weight_products = 2 if rank else 3
    return FLOPS_PER_MULTIPLY_ADD * (weight_products * weights + 3 * (attention + adapters))


def _count_predicting_nodes(episodes: Sequence[Episode], tree: Tree) -> int:
    """The nodes that predict a sampled token. The head runs only there."""
    nodes: set[int] = set()
    for episode, path in zip(episodes, tree.paths, strict=True):
        nodes.update(path[np.array(episode.positions) - 1].tolist())
    return len(nodes)


def throughput(device: str = "cpu", dtype: torch.dtype = torch.float32, size: int = 2048, seconds: float = 3) -> float:
    """Operations a second of a large matrix product, sustained. It is the best of two shapes and of the libraries."""
    libraries: list[Callable[[Tensor, Tensor], Tensor]] = [F.linear]
    if device == "cpu" and onednn.AVAILABLE:
        libraries.append(onednn.linear_kernel)

    square = (size, size)
    layer_shaped = (size // 2, size * 2)  # Granite's MLP, at the default size
    rates = []
    for in_features, out_features in (square, layer_shaped):
        for multiply in libraries:
            x = torch.randn(size, in_features, device=device, dtype=dtype)
            weight = torch.randn(out_features, in_features, device=device, dtype=dtype)
            flops = FLOPS_PER_MULTIPLY_ADD * size * in_features * out_features
            rates.append(flops * _products_per_second(multiply, x, weight, seconds))
    return max(rates)


def _products_per_second(
    multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, weight: Tensor, seconds: float
) -> float:
    multiply(x, weight).sum().item()  # to warm up

    count = 0
    start = time.perf_counter()
    while time.perf_counter() - start < seconds:
        for _ in range(PRODUCTS_PER_SYNC):
            product = multiply(x, weight)
        count += PRODUCTS_PER_SYNC
        product[0, 0].item()  # reading a value waits for a GPU to finish
    return count / (time.perf_counter() - start)
