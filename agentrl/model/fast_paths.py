"""Finds out which fast paths a model allows, and turns them on.

A model can be any architecture that transformers knows, and its code may have been patched. So a fast path is used only
if it gives the same result as the plain one on a small probe.
"""

import logging
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agentrl.errors import brief
from agentrl.model import fusion
from agentrl.model.cpu import bf16
from agentrl.model.device import upload
from agentrl.model.tree import attention
from agentrl.model.tree.attention import HeadShape
from agentrl.model.tree.flex import FlexLayout
from agentrl.model.tree.trie import Ids, Tree
from agentrl.system.cleanup import at_cleanup

log = logging.getLogger(__name__)

TREE_LAYER_TYPES = {"full_attention", "sliding_attention"}  # other layers mix tokens in ways that no mask governs
FP32_LOGPROB_TOLERANCE = 1e-3  # for the largest gap
HALF_LOGPROB_TOLERANCE = 0.1  # for the mean gap, as a share of the log-probs' standard deviation
FP32_FLEX_TOLERANCE = 1e-4  # for the norm of the gap, as a share of the result's norm
HALF_FLEX_TOLERANCE = 3e-2

_turned_off_cudnn = threading.Event()


def probe_ids(vocab_size: int) -> list[Ids]:
    """Three short rows of random tokens, which share their first half."""
    prefix, *branches = np.random.default_rng(0).integers(vocab_size, size=(4, 6)).tolist()
    return [(*prefix, *branch) for branch in branches]


def avoid_cudnn_attention() -> None:
    """torch prefers cuDNN's attention on recent GPUs. It builds a plan for each new shape, and most of ours are new.

    The choice must also hold while a backward pass recomputes a layer, so it stands until the run ends.
    """
    if torch.backends.cuda.cudnn_sdp_enabled():
        torch.backends.cuda.enable_cudnn_sdp(False)
        _turned_off_cudnn.set()


@at_cleanup
def _restore_cudnn_attention() -> None:
    if _turned_off_cudnn.is_set():
        torch.backends.cuda.enable_cudnn_sdp(True)
        _turned_off_cudnn.clear()


def choose_plain_attention(model: Any) -> None:
    """Switch the model to eager attention if it caps its scores, since sdpa would leave the cap out."""
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")


@torch.no_grad()
def try_tree_attention(model: Any, dtype: torch.dtype, expected: Tensor, score_tree: Callable[[], Tensor]) -> bool:
    """Switch the model to tree attention if that gives its own result. Returns whether it did, and warns if not.

    `expected` has a probe's log-probs row by row, and `score_tree` gives them as a tree.
    """
    fallback = model.config._attn_implementation
    try:
        _check_layer_types(model.config.get_text_config())
        model.set_attn_implementation(attention.IMPLEMENTATION)
        check_logprobs(score_tree(), expected, dtype)
    except Exception as error:  # an untried architecture can fail in any way
        model.set_attn_implementation(fallback)
        reason = error if isinstance(error, NotImplementedError) else brief(error)
        log.warning("The token tree can't serve this model (%s): using unshared rows, which is slower.", reason)
        return False
    return True


def _check_layer_types(config: Any) -> None:
    layer_types = getattr(config, "layer_types", None) or ()
    unsupported = set(layer_types) - TREE_LAYER_TYPES
    if unsupported:
        raise NotImplementedError(f"it has {min(unsupported)} layers")


def check_logprobs(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raises NotImplementedError if they differ by more than rounding in this precision explains."""
    gaps = (actual - expected).abs()
    if dtype == torch.float32:
        close = gaps.max() < FP32_LOGPROB_TOLERANCE
    else:
        close = gaps.mean() < HALF_LOGPROB_TOLERANCE * expected.std()
    if not close:
        raise NotImplementedError(f"a probe's log-probs differ by {gaps.max():.2g}")


@torch.no_grad()
def try_fusion(model: Any, score: Callable[[], Tensor]) -> None:
    """Switch the model's parts to their fused forms for a CPU, unless a probe's log-probs then differ."""
    expected = fusion.fuse(model, score)
    if not torch.allclose(score(), expected, atol=FP32_LOGPROB_TOLERANCE):
        log.warning("The fused layers can't serve this model: using its own, which is slower.")
        fusion.unfuse(model)


@torch.no_grad()
def try_bf16_weights(model: Any, score_tree: Callable[[], Tensor], rounds: bool) -> bool:
    """Store the frozen weights in bf16, if that holds them and the model's code allows. Returns whether.

    If it `rounds`, they are multiplied in bf16 too.
    """
    expected = score_tree()
    try:
        with bf16.storing_in_bf16(model, rounds):
            check_logprobs(score_tree(), expected, torch.bfloat16 if rounds else torch.float32)
    except (NotImplementedError, RuntimeError) as error:  # the second, where its code reads a weight by itself
        log.log(logging.INFO if rounds else logging.DEBUG, "Multiplying in fp32, and not in bf16: %s.", error)
        return False
    return True


class _ShapeRecorder:
    """An `AttentionLayout` that only notes each layer's shape."""

    def __init__(self) -> None:
        self.shapes: list[HeadShape] = []
        self.store: attention.KeyValueStore | None = self._note_layer
        self._layers: set[int] = set()

    def _note_layer(self, layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer in self._layers:  # shared prefixes and the sampler's cache keep keys by layer
            raise NotImplementedError("it runs a layer more than once")
        self._layers.add(layer)
        return key, value

    def attend(self, query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float | None) -> Tensor:
        self.shapes.append(HeadShape.of(query, key, value))
        return value.new_zeros(*query.shape[:2], value.shape[2])


def head_shapes(model: Any) -> list[HeadShape]:
    """Those of each layer of a model with tree attention. Raises NotImplementedError for a looped model."""
    recorder = _ShapeRecorder()
    ids = upload([[0, 1]], model.device, np.int64)
    model.base_model(input_ids=ids, position_ids=ids, use_cache=False, layout=recorder)
    return recorder.shapes


def unfit_for_flex_attention(shapes: Iterable[HeadShape], device: torch.device, dtype: torch.dtype) -> set[HeadShape]:
    """The shapes for which FlexAttention does not give the values and gradients of `Blocks`. It warns of each."""
    unfit = set()
    for shape in dict.fromkeys(shapes):
        if problem := _flex_attention_problem(device, dtype, shape):
            log.warning(
                "Flex attention can't be used for heads of size %d (%s): those attend block by block, which is slower.",
                shape.key_size,
                problem,
            )
            unfit.add(shape)
    return unfit


def _flex_attention_problem(device: torch.device, dtype: torch.dtype, shape: HeadShape) -> str | None:
    """Why FlexAttention can't be used here, or None if it can."""
    rng = np.random.default_rng(0)

    # A tree of several tiles, whose first nodes are keys only, as they are below a shared prefix.
    prefix = (0,) * 150
    branches = [tuple(rng.integers(99, size=70).tolist()) for _ in range(3)]
    tree = Tree.of([prefix + branch for branch in branches])
    start = 20

    def random_input(tokens: int, head_count: int, size: int) -> Tensor:
        values = rng.normal(size=(tokens, head_count, size))
        return upload(values, device, np.float32).to(dtype).requires_grad_()

    query = random_input(len(tree) - start, shape.heads, shape.key_size)
    key = random_input(len(tree), shape.kv_heads, shape.key_size)
    value = random_input(len(tree), shape.kv_heads, shape.value_size)
    output_gradient = random_input(len(query), shape.heads, shape.value_size).detach()

    def output_and_gradients(layout: attention.AttentionLayout) -> list[Tensor]:
        output = layout.attend(query, key, value, window=None, scale=None)
        gradients = torch.autograd.grad(output, [query, key, value], grad_outputs=output_gradient)
        return [output, *gradients]

    try:
        by_blocks = output_and_gradients(attention.Blocks.of(tree, device, start))
        by_flex = output_and_gradients(FlexLayout(tree, device, start))
    except Exception as error:  # it needs a compiler, and a GPU that has room for its tiles
        return brief(error)

    gap = max(_relative_gap(actual, expected) for actual, expected in zip(by_flex, by_blocks, strict=True))
    tolerance = FP32_FLEX_TOLERANCE if dtype == torch.float32 else HALF_FLEX_TOLERANCE
    if gap < tolerance:
        return None
    return f"a probe differs by {gap:.2g}"


def _relative_gap(actual: Tensor, expected: Tensor) -> float:
    return ((expected - actual).float().norm() / expected.float().norm()).item()


def compile_mlps(model: torch.nn.Module) -> None:
    """Compile each layer's MLP, in place, for any number of tokens."""
    for path, module in model.named_modules():
        if path.endswith(".mlp"):
            module.compile(dynamic=True)
