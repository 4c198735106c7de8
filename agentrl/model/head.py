"""The output head, in fp32: from last hidden states to logits, log-probs and entropy.

Logits, [tokens, vocab], are the largest tensor of a step. So only a chunk of them exists at a time, and none are kept
for the backward pass.

In half precision on a GPU the head's inputs are rounded, as a server's are, but its logits are not.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from agentrl.chat.masks import Mask
from agentrl.model import tensor_cores
from agentrl.model.cpu import bf16, packing
from agentrl.model.cpu.onednn import WidenedLinear, linear
from agentrl.model.device import upload
from agentrl.model.lora import AFFINE_TYPES, FusedLoraLinear
from agentrl.model.masks import distinct_rows, masked

CHUNK = 256  # hidden states whose logits exist at once
GPU_CHUNK = 1024  # each chunk reads the head's weight and adds to its gradient, which fewer rows would not pay for
SOFTMAX_ROWS = 8  # at a time on a CPU, so that they stay in its cache and a chunk's logits need no copy
MIN_LOGPROB = -1e4  # in the entropy, where a probability of 0 times a log-prob of -inf would be NaN

_FP32_WEIGHTS: "weakref.WeakKeyDictionary[torch.nn.Linear, Tensor]" = weakref.WeakKeyDictionary()


class HeadOutput(NamedTuple):
    """What the head says about some target tokens."""

    logprobs: Tensor  # [targets]
    entropy: Tensor  # [targets]: of the distribution in which each target is scored


def logits(model: Any, hidden: Tensor, temperature: float = 1.0) -> Tensor:
    """From last hidden states, [tokens, hidden], to logits divided by the temperature, [tokens, vocab]."""
    head = model.get_output_embeddings()
    config = model.config.get_text_config()
    scale = _logit_scale(config)
    softcap = _logit_softcap(config)

    if softcap:
        return torch.tanh(_project(head, hidden.float()) * scale / softcap) * softcap / temperature
    if getattr(head, "bias", None) is not None or tensor_cores.half_dtype(hidden.device):
        return _project(head, hidden.float()) * scale / temperature
    # The logits are linear in the hidden states, which are far smaller, so those are scaled in their place.
    return _project(head, hidden.float() * (scale / temperature))


@contextlib.contextmanager
def unrounded_logits(model: Any) -> Iterator[None]:
    """Makes the model's own forward pass give its logits in fp32 under autocast, as `logits` does."""
    head = model.get_output_embeddings()
    if type(head) not in AFFINE_TYPES:
        yield
        return

    def forward(states: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(states.device.type):
            return type(head).forward(head, states)
        return _project(head, states.flatten(0, -2).float()).unflatten(0, states.shape[:-1])

    vars(head)["forward"] = forward
    try:
        yield
    finally:
        vars(head).pop("forward", None)


def _logit_scale(config: Any) -> float:
    multiplier = getattr(config, "logit_scale", None) or 1
    divisor = getattr(config, "logits_scaling", None) or 1
    return multiplier / divisor


def _logit_softcap(config: Any) -> float | None:
    return getattr(config, "final_logit_softcapping", None)


def _project(head: Any, states: Tensor) -> Tensor:
    """Apply the head, with a result in fp32 whatever the precision of its weights."""
    half = tensor_cores.half_dtype(states.device)
    if half and isinstance(head, torch.nn.Linear):
        product = tensor_cores.linear(states, head.weight, half)
        return product if head.bias is None else product + head.bias

    with torch.autocast(states.device.type, enabled=False):
        if getattr(head, "in_bf16", False):
            return bf16.with_exact_top(head(states), states, head.weight, head.bias)
        if not torch.is_grad_enabled() and (packed := packing.for_updates([head])):
            return packed(states, None)
        if isinstance(head, torch.nn.Linear):
            return linear(states, _fp32_weight(head), _fp32_bias(head))
        if isinstance(head, FusedLoraLinear):
            return head.forward_with_base(states, _fp32_weight(head.base_layer), _fp32_bias(head.base_layer))
        return head(states)


def _fp32_weight(head: torch.nn.Linear) -> Tensor:
    """The head's weight, [vocab, hidden], for a product in fp32. A frozen one in half precision is cast only once."""
    if type(head) is WidenedLinear:
        return head.weight  # each product widens it part by part
    if head in _FP32_WEIGHTS:
        return _FP32_WEIGHTS[head]
    if head.weight.dtype == torch.float32 or head.weight.requires_grad:
        return head.weight.float()

    with torch.inference_mode(False):  # the sampler may ask first, and the trainer must be able to use the copy
        _FP32_WEIGHTS[head] = head.weight.float()
    return _FP32_WEIGHTS[head]


def _fp32_bias(head: torch.nn.Linear) -> Tensor | None:
    return None if head.bias is None else head.bias.float()


def score_logits(logits: Tensor, rows: Tensor, targets: Tensor, entropy_grad: bool = False) -> HeadOutput:
    """Score token `targets[i]` in row `rows[i]` of `logits`, [rows, vocab].

    The entropy, H = -sum(p log p), has a gradient only with `entropy_grad`.
    """
    logprobs = logits.log_softmax(-1)
    with (
        torch.set_grad_enabled(entropy_grad and torch.is_grad_enabled()),
        torch.autocast(logits.device.type, enabled=False),
    ):
        entropy = -torch.einsum("nv,nv->n", logits.softmax(-1), logprobs.clamp(min=MIN_LOGPROB))
    return HeadOutput(logprobs[rows, targets], entropy[rows])


def score_targets(
    model: Any,
    hidden: Tensor,
    nodes: np.ndarray,
    targets: np.ndarray,
    temperature: float,
    entropy_grad: bool = False,
    masks: Sequence[Mask] = (),
) -> HeadOutput:
    """Score token `targets[i]` as the one that follows node `nodes[i]`. `hidden` is [nodes, hidden].

    Logits are computed only for the nodes that have a target, and only once for a node that has several. With
    `masks`, target i is scored among the tokens that `masks[i]` allows.
    """
    distinct_nodes, rows, row_masks = distinct_rows(nodes, masks)  # target i reads row `rows[i]` of their logits

    # Sort the targets by row, so that those of each chunk lie together. The three arrays are uploaded in one copy.
    chunk_size = CHUNK if hidden.is_cpu else GPU_CHUNK
    order = rows.argsort(kind="stable")
    targets_per_chunk = np.bincount(rows // chunk_size).tolist()
    indices = np.stack([rows[order] % chunk_size, targets[order], order.argsort()])
    rows_in_chunk, sorted_targets, original_order = upload(indices, hidden.device)
    states = hidden.index_select(0, upload(distinct_nodes, hidden.device))

    score_chunk = _choose_chunk_scorer(model, hidden, temperature, entropy_grad)
    chunks = zip(
        states.split(chunk_size),
        rows_in_chunk.split(targets_per_chunk),
        sorted_targets.split(targets_per_chunk),
        [row_masks[start : start + chunk_size] for start in range(0, len(states), chunk_size)],
        strict=True,
    )
    outputs = [score_chunk(*chunk) for chunk in chunks]

    logprobs = torch.cat([output.logprobs for output in outputs]).index_select(0, original_order)
    entropy = torch.cat([output.entropy for output in outputs]).index_select(0, original_order)
    return HeadOutput(logprobs, entropy)


def _choose_chunk_scorer(
    model: Any, hidden: Tensor, temperature: float, entropy_grad: bool
) -> Callable[[Tensor, Tensor, Tensor, Sequence[Mask]], HeadOutput]:
    """The cheapest way to score a chunk's states, rows and targets that keeps no logits for the backward pass."""

    def score(states: Tensor, rows: Tensor, targets: Tensor, masks: Sequence[Mask]) -> HeadOutput:
        return score_logits(masked(logits(model, states, temperature), masks), rows, targets, entropy_grad)

    frozen = _head_is_frozen_and_linear(model)
    no_backward_pass = not hidden.requires_grad and (frozen or not torch.is_grad_enabled())
    if no_backward_pass:
        return score
    # This shortcut subtracts rows that are nearly equal, for which half precision is too coarse.
    if frozen and not entropy_grad and not tensor_cores.half_dtype(hidden.device):
        return functools.partial(_score_with_frozen_head, model, temperature)
    return functools.partial(checkpoint, score, use_reentrant=False)  # the backward pass computes the logits again


def _head_is_frozen_and_linear(model: Any) -> bool:
    head = model.get_output_embeddings()
    if not isinstance(head, torch.nn.Linear) or _logit_softcap(model.config.get_text_config()):
        return False
    return not any(parameter.requires_grad for parameter in head.parameters())


def _score_with_frozen_head(
    model: Any, temperature: float, states: Tensor, rows: Tensor, targets: Tensor, masks: Sequence[Mask]
) -> HeadOutput:
    """Score a chunk and find its gradient in the same pass, so that no logit is computed twice.

    With logits = c (W h + b), the gradient of log p(t) by the hidden state h is c (W[t] - sum_v p(v) W[v]): the
    target's row of the head, less the mean row.
    """
    with torch.no_grad(), torch.autocast(states.device.type, enabled=False):
        chunk_logits = masked(logits(model, states, temperature), masks)  # [states, vocab]
        target_logits = chunk_logits[rows, targets]
        parts = chunk_logits.split(SOFTMAX_ROWS if states.is_cpu else len(states))
        logsumexp, entropy = torch.cat([_softmax_in_place(part) for part in parts], 1)[:, rows]
        probs = chunk_logits

        head = model.get_output_embeddings()
        rounds = getattr(head, "in_bf16", False)
        weight = head.weight if rounds else _fp32_weight(head)
        scale = _logit_scale(model.config.get_text_config())
        mean_row = _rounded_mean_row(probs, weight) if rounds else linear(probs, weight.T)  # [states, hidden]
        gradient = (weight[targets] - mean_row[rows]) * (scale / temperature)  # [targets, hidden]

    # Hand the gradient to autograd, by adding a term that is worth zero and has that gradient.
    surrogate = (states.float().index_select(0, rows) * gradient).sum(-1)
    return HeadOutput(target_logits - logsumexp + (surrogate - surrogate.detach()), entropy)


def _softmax_in_place(logits: Tensor) -> Tensor:
    """Turns `logits`, [rows, vocab], into probabilities. Returns their logsumexp and their entropy, [2, rows]."""
    probs = logits.softmax(-1)
    # Every logit exceeds its log-prob by the row's logsumexp, which is read off the largest one.
    logsumexp = logits.amax(-1) - probs.amax(-1).log()
    logprobs = logits.sub_(logsumexp[:, None]).clamp_(min=MIN_LOGPROB)
    entropy = -logprobs.mul_(probs).sum(-1)
    logits.copy_(probs)
    return torch.stack([logsumexp, entropy])


def _rounded_mean_row(probs: Tensor, weight: Tensor) -> Tensor:
    """`probs @ weight`, multiplied in bf16. It overwrites `probs`."""
    # The likeliest token's row is added in fp32, since it is about to be subtracted from its near equal.
    largest, token = probs.max(-1, keepdim=True)
    others = probs.scatter_(1, token, 0.0).bfloat16()
    return linear(others, weight.T).float().addcmul_(largest, weight[token[:, 0]].float())
