"""Frozen linear layers with LoRA adapters as one autograd function, which keeps little for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.cpu.onednn import product
from agentrl.model.cpu.packing import PackedProduct


def fused_lora(
    x: Tensor,
    gate: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    downs: Tensor,
    ups: Sequence[Tensor],
    packed: PackedProduct | None = None,
) -> tuple[Tensor, ...]:
    """The outputs of several layers that read the same input: `input @ (weight + up @ down).T + bias` for each.

    Args:
        x: [tokens, in_features].
        gate: [tokens, in_features]. With it, the input is `silu(gate) * x`, which is not kept but computed again in the
            backward pass. Without it, the input is `x`.
        weights: each layer's [out_features, in_features], frozen.
        biases: each layer's [out_features] or None, frozen.
        downs: [layers * rank, in_features]: the layers' `down`s, stacked so that they take one product.
        ups: each layer's [out_features, rank].
        packed: the product with all of the weights and biases, if it is faster than theirs.

    Returns:
        Each layer's [tokens, out_features], in the precision of `x`.
    """
    downs, *ups = (tensor.to(x.dtype) for tensor in (downs, *ups))
    gate = None if gate is None else gate.to(x.dtype)
    # Autograd follows only those tensors that are arguments by themselves, so the lists are spread out.
    return _FusedLoraFunction.apply(x, gate, packed, biases, downs, *weights, *ups)


class _FusedLoraFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate: Tensor | None,
        packed: PackedProduct | None,
        biases: Sequence[Tensor | None],
        downs: Tensor,
        *weights_and_ups: Tensor,
    ) -> tuple[Tensor, ...]:
        layers = len(biases)
        weights = weights_and_ups[:layers]
        ups = weights_and_ups[layers:]

        inputs = x if gate is None else F.silu(gate).mul_(x)
        low_ranks = product(inputs, downs)  # [tokens, layers * rank]
        ctx.save_for_backward(x, gate, low_ranks, downs, *weights_and_ups)

        outputs = []
        bases = packed(inputs, None).split([len(weight) for weight in weights], 1) if packed else ()
        for layer, low_rank in enumerate(low_ranks.chunk(layers, 1)):
            adapted = product(low_rank, ups[layer])
            outputs.append(
                adapted.add_(bases[layer]) if bases else product(inputs, weights[layer], biases[layer], adapted)
            )
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, gate, low_ranks, downs, *weights_and_ups = ctx.saved_tensors
        layers = len(grad_outputs)
        weights = weights_and_ups[:layers]
        ups = weights_and_ups[layers:]
        grad_outputs = tuple(grad_output.contiguous() for grad_output in grad_outputs)

        # Back through each `up`. Mind that `product(a, b)` is `a @ b.T`.
        grad_by_layer = []
        grad_ups = []
        for grad_output, up, low_rank in zip(grad_outputs, ups, low_ranks.chunk(layers, 1), strict=True):
            grad_by_layer.append(product(grad_output, up.T))
            grad_ups.append(product(low_rank.T, grad_output.T).T)
        grad_low_ranks = torch.cat(grad_by_layer, 1)  # [tokens, layers * rank]

        # The input's gradient comes through the adapters and through each frozen weight.
        grad_inputs = product(grad_low_ranks, downs.T)  # [tokens, in_features]
        for grad_output, weight in zip(grad_outputs, weights, strict=True):
            grad_inputs = product(grad_output, weight.T, plus=grad_inputs)

        if gate is None:
            grad_x = grad_inputs
            grad_gate = None
            inputs = x
        else:
            activation = F.silu(gate)
            grad_x = activation * grad_inputs
            grad_gate = torch.ops.aten.silu_backward(grad_inputs.mul_(x), gate)
            inputs = activation.mul_(x)
        grad_downs = product(grad_low_ranks.T, inputs.T)

        grad_weights = [None] * layers
        return grad_x, grad_gate, None, None, grad_downs, *grad_weights, *grad_ups
