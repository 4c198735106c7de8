"""Views of the policy that decode faster.

On a CPU in fp32, projections are fused and weights are packed. In half precision, the weights are cast ahead.
"""

import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from agentrl.model import tensor_cores
from agentrl.model.cpu import onednn, packing
from agentrl.model.cpu.same_input import SameInput
from agentrl.model.lora import AFFINE_TYPES, FusedLoraLinear, merged_weight
from agentrl.model.policy import Policy


@torch.no_grad()
def sampling_model(policy: Policy) -> Any:
    """The policy's model with a packed copy of its linear layers. All other weights are shared.

    In half precision merging would round a small adapter away, and on a GPU memory is short. There this returns
    `half_precision_model`.
    """
    model = policy.model
    if policy.device.type != "cpu" or policy.dtype != torch.float32 or not onednn.AVAILABLE:
        return half_precision_model(policy)

    memo = _sharing_memo(model)
    _add_replacements(model, memo)
    return copy.deepcopy(model, memo).eval()


@torch.no_grad()
def half_precision_model(policy: Policy) -> Any:
    """The policy's model, with its trained linear layers in the precision that it computes in.

    They are kept in fp32, and autocast would cast them again for every token.
    """
    model = policy.model
    if policy.dtype == torch.float32:
        return model

    memo = _sharing_memo(model)
    head_stays = not tensor_cores.is_supported(policy.device, policy.dtype)
    for layer in model.modules():
        if type(layer) not in onednn.LINEAR_TYPES or layer.weight.dtype == policy.dtype:
            continue
        if layer is model.get_output_embeddings() and head_stays:
            continue  # it is multiplied in fp32
        half = type(layer)(layer.in_features, layer.out_features, bias=False, device="meta")
        for name, parameter in layer.named_parameters():
            setattr(half, name, torch.nn.Parameter(parameter.to(policy.dtype), requires_grad=False))
        memo[id(layer)] = half
    return copy.deepcopy(model, memo).eval()


def _sharing_memo(model: torch.nn.Module) -> dict[int, Any]:
    """deepcopy takes what is in its memo as already copied. That both shares the tensors and can swap modules."""
    return {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}


def _add_replacements(module: torch.nn.Module, memo: dict[int, Any]) -> None:
    """Puts in `memo` the faster form of each module that has one, under the `id` of the original."""
    if id(module) in memo:
        return
    if group := getattr(module, "same_input", None):
        whole, own_group = _fuse(*group.layers), SameInput(group.layers)
        memo |= {id(layer): _Part(layer, whole, own_group) for layer in group.layers}
    elif type(module) in AFFINE_TYPES:
        memo[id(module)] = _fuse(module)
    elif not hasattr(module, "base_layer"):  # any other kind of adapter is left whole
        for child in module.children():
            _add_replacements(child, memo)


def _fuse(*layers: Any) -> torch.nn.Module:
    """Linear layers that take the same input, as one matrix product. Their outputs come side by side."""
    packed = packing.pack_frozen([getattr(layer, "base_layer", layer) for layer in layers])
    return _MergedLinear(*layers) if packed is None else _FrozenLinear(packed, *layers)


class _FrozenLinear(torch.nn.Module):
    """Frozen weights that half precision holds. Their adapters stay apart, since it would not hold the sum."""

    def __init__(self, product: packing.PackedProduct, *layers: Any) -> None:
        super().__init__()
        self._product = product
        self._layers = layers
        self.in_bf16 = getattr(layers[0], "in_bf16", False)

        # The layers' adapters as one, whose `up` has each one's on its diagonal.
        downs = []
        ups = []
        for layer in layers:
            is_adapted = isinstance(layer, FusedLoraLinear)
            downs.append(layer.scaled_down_weight() if is_adapted else torch.empty(0, layer.in_features))
            ups.append(layer.up_weight() if is_adapted else torch.empty(layer.out_features, 0))
        dtype = onednn.product_dtype(layers[0])
        self._down = torch.cat(downs).to(dtype)  # [ranks, in_features]
        self._up = torch.block_diag(*ups).to(dtype)  # [out_features, ranks]

    @property
    def weight(self) -> Tensor:
        return _merged_weights(self._layers)  # for the head, and the rare model that reads it

    @property
    def bias(self) -> Tensor | None:
        return packing.joined_bias(self._layers)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._down.dtype)
        adapted = onednn.product(onednn.product(inputs, self._down), self._up) if len(self._down) else None
        return self._product(inputs, adapted)


class _MergedLinear(torch.nn.Module):
    """Weights in fp32 with their adapters merged in, packed anew after every update."""

    def __init__(self, *layers: Any) -> None:
        super().__init__()
        self.packed = onednn.pack_weight(_merged_weights(layers))
        self.bias = packing.joined_bias(layers)

    @property
    def weight(self) -> Tensor:
        return self.packed.to_dense()  # for the rare model that reads it

    def forward(self, inputs: Tensor) -> Tensor:
        return onednn.linear_kernel(inputs, self.packed, self.bias)


def _merged_weights(layers: Sequence[Any]) -> Tensor:
    weights = [merged_weight(layer) if isinstance(layer, FusedLoraLinear) else layer.weight for layer in layers]
    return (torch.cat(weights) if len(weights) > 1 else weights[0].detach()).to(onednn.product_dtype(layers[0]))


class _Part(torch.nn.Module):
    """One of several linear layers that are multiplied as one, `whole`."""

    def __init__(self, layer: Any, whole: torch.nn.Module, group: SameInput) -> None:
        super().__init__()
        widths = [other.out_features for other in group.layers]
        # On the few tokens of a decode step a call costs more than its arithmetic, so `Module.__call__` is passed by.
        self.forward = functools.partial(
            group.output, layer, multiply_all=lambda inputs: whole.forward(inputs).split_with_sizes(widths, -1)
        )
        self._layers = [layer]

    @property
    def weight(self) -> Tensor:
        return _merged_weights(self._layers)  # for the rare model that reads it
