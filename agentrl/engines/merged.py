"""A view of the policy that decodes faster on a CPU."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from agentrl.learn import products
from agentrl.learn.lora import LeanLinear, merged_weight
from agentrl.learn.policy import Policy

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # they read the same input, as a rule


class _Packed:
    """Layers with one input as one product."""

    def __init__(self, layers: Sequence[Any]) -> None:
        weights = [merged_weight(layer) if isinstance(layer, LeanLinear) else layer.weight for layer in layers]
        self.sizes = [len(weight) for weight in weights]
        self.weight = products.packed(torch.cat(weights) if weights[1:] else weights[0].detach())
        self.bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def output(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._outputs:
            whole = products.onednn(x, self.weight, self.bias)
            if len(self.sizes) == 1:
                return whole
            self._input, self._outputs = x, dict(enumerate(whole.split(self.sizes, -1)))
        output = self._outputs.pop(index)
        self._input = self._input if self._outputs else None
        return output.contiguous() if len(self.sizes) > 2 else output  # attention may view it in any shape


class _Part(torch.nn.Module):
    def __init__(self, packed: _Packed, index: int) -> None:
        super().__init__()
        self._packed, self._index = packed, index
        self.bias = None if packed.bias is None else packed.bias.split(packed.sizes)[index]

    @property
    def weight(self) -> Tensor:
        return self._packed.weight.to_dense().split(self._packed.sizes)[self._index]  # for the rare model that reads it

    def forward(self, x: Tensor) -> Tensor:
        return self._packed.output(self._index, x)


@torch.no_grad()
def sampling_model(policy: Policy) -> Any:
    """The policy with a packed copy of its linear layers, adapters added in. All other weights are shared.

    In half precision the sum would round a small adapter away, and on a GPU memory is short: there it is the policy.
    """
    if policy.device.type != "cpu" or policy.dtype != torch.float32 or not products.AVAILABLE:
        return policy.model
    shared: dict[int, Any] = {id(x): x for x in itertools.chain(policy.model.parameters(), policy.model.buffers())}
    for path, parent in policy.model.named_modules():
        if hasattr(parent, "base_layer") or ".lora_" in path:
            continue
        layers = {
            name: child for name, child in parent.named_children() if type(child) in (LeanLinear, *products.LINEAR)
        }
        groups = [
            [layers.pop(name) for name in names]
            for names in SIBLINGS
            if layers.keys() >= set(names)
            and len({(layers[n].in_features, layers[n].bias is None) for n in names}) == 1
        ]
        for group in [*groups, *([layer] for layer in layers.values())]:
            packed = _Packed(group)
            shared |= {id(layer): _Part(packed, index) for index, layer in enumerate(group)}
    return copy.deepcopy(policy.model, shared).eval()  # deepcopy takes what is in its memo as already copied
