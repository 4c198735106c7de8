"""Frozen linear layers that are stored in bf16, in a model that otherwise computes in fp32.

Most models are published in bf16, so storing them so loses nothing. A processor with bf16 instructions also multiplies
twice as fast in it. Products, attention and the MLPs' gates are then in bf16. The residual stream, the norms and the
adapters' own weights stay in fp32.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from agentrl.model.cpu import onednn

# Logits reach 30, where bf16 has steps of 0.125. So those of the likeliest tokens are computed again, in fp32.
EXACT_LOGITS = 16
_BUCKET_SIZE = 128


@functools.cache
def is_fast() -> bool:
    """Whether this processor multiplies bf16 by instructions of its own."""
    capabilities = torch.cpu.get_capabilities()
    return onednn.PREFERRED and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextlib.contextmanager
def storing_in_bf16(model: Any, rounds: bool) -> Iterator[None]:
    """Changes the model in place and for good, unless the block raises. If it `rounds`, products are in bf16 too.

    Raises NotImplementedError if a linear layer is trained, or has a weight that bf16 would round.
    """
    layers = [
        module for path, module in model.named_modules() if type(module) is onednn.TunedLinear and "lora_" not in path
    ]
    weights = list(dict.fromkeys(parameter for layer in layers for parameter in layer.parameters()))
    if any(weight.requires_grad for weight in weights):
        raise NotImplementedError("its own weights are trained")

    with contextlib.ExitStack() as undo:
        for weight in weights:
            # bf16 is the upper half of fp32.
            if any(part.view(torch.int32).bitwise_and(0xFFFF).count_nonzero() for part in weight.data.split(256)):
                raise NotImplementedError("it was not published in bf16")
            weight.data = weight.data.bfloat16()
            undo.callback(_to_fp32, weight)
        for layer in layers:
            layer.__class__ = onednn.Bf16Linear if rounds else onednn.WidenedLinear
            undo.callback(setattr, layer, "__class__", onednn.TunedLinear)
        for norm in model.modules():
            if rounds and hasattr(norm, "kept_dtype"):
                norm.kept_dtype = torch.bfloat16
                undo.callback(delattr, norm, "kept_dtype")
        hook = model.get_input_embeddings().register_forward_hook(_output_in_fp32)  # it may share the head's weight
        undo.callback(hook.remove)
        yield
        undo.pop_all()


def _to_fp32(weight: Tensor) -> None:
    weight.data = weight.data.float()


def _output_in_fp32(module: Any, inputs: Any, output: Tensor) -> Tensor:
    return output.float()


def with_exact_top(logits: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`logits`, [rows, vocab], in fp32, with each row's largest computed again from `states` and `weight`."""
    logits = logits.float()
    tokens = _largest(logits.detach())
    exact = torch.einsum("nh,nkh->nk", states, weight[tokens].float())
    return logits.scatter_(1, tokens, exact if bias is None else exact + bias[tokens])


def _largest(logits: Tensor) -> Tensor:
    """`topk`'s indices. It looks only in the buckets with the largest entries, which is several times as fast."""
    rows, vocab = logits.shape
    if vocab % _BUCKET_SIZE or vocab < 4 * EXACT_LOGITS * _BUCKET_SIZE:
        return logits.topk(min(EXACT_LOGITS, vocab)).indices
    in_buckets = logits.view(rows, -1, _BUCKET_SIZE)
    buckets = in_buckets.amax(-1).topk(EXACT_LOGITS).indices
    places = in_buckets[torch.arange(rows)[:, None], buckets].flatten(1).topk(EXACT_LOGITS).indices
    return buckets.gather(1, places // _BUCKET_SIZE) * _BUCKET_SIZE + places % _BUCKET_SIZE
