"""A view of the policy that decodes faster on a CPU."""

import copy
import itertools
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from agentrl.learn.lora import merged_weight
from agentrl.learn.policy import Policy


class _PackedLinear(torch.nn.Module):
    """Weights laid out once for oneDNN. BLAS does that on every call, which dominates on a decoding step's few rows."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach())
        self.bias = None if bias is None else bias.detach()

    @property
    def weight(self) -> Tensor:
        return self._packed.to_dense()  # for the rare model that reads it

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self._packed, self.bias, "none", [], "")


@torch.no_grad()
def sampling_model(policy: Policy) -> Any:
    """The policy with a packed copy of its linear layers, adapters added in. All other weights are shared.

    In half precision the sum would round a small adapter away, and on a GPU memory is short: there it is the policy.
    """
    if policy.device.type != "cpu" or policy.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return policy.model
    shared: dict[int, Any] = {id(x): x for x in itertools.chain(policy.model.parameters(), policy.model.buffers())}
    for name, module in policy.model.named_modules():
        if isinstance(module, LoraLayer) and type(module.base_layer) is torch.nn.Linear:
            shared[id(module)] = _PackedLinear(merged_weight(module), module.base_layer.bias)
        elif type(module) is torch.nn.Linear and not name.endswith(".base_layer") and ".lora_" not in name:
            shared[id(module)] = _PackedLinear(module.weight, module.bias)
    return copy.deepcopy(policy.model, shared).eval()  # deepcopy takes what is in its memo as already copied
