"""A view of the policy that decodes faster on a CPU."""

import copy
import itertools
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from agentrl.learn.policy import Policy, merged_weight


class _FewRowsLinear(torch.nn.Module):
    """Computes (W xᵀ)ᵀ. For the few rows of a decoding step, BLAS does that up to twice as fast as x Wᵀ."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = (self.weight @ rows.T).T.contiguous() if len(rows) < 512 else rows @ self.weight.T
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], -1)


@torch.no_grad()
def sampling_model(policy: Policy) -> Any:
    """The policy with its adapters added into a copy of their layers. All other weights are shared.

    In half precision the sum would round a small adapter away, and on a GPU memory is short: there it is the policy.
    """
    if policy.device.type != "cpu" or policy.dtype != torch.float32:
        return policy.model
    shared: dict[int, Any] = {id(x): x for x in itertools.chain(policy.model.parameters(), policy.model.buffers())}
    for module in policy.model.modules():
        if isinstance(module, LoraLayer) and type(module.base_layer) is torch.nn.Linear:
            shared[id(module)] = _FewRowsLinear(merged_weight(module), module.base_layer.bias)
        elif type(module) is torch.nn.Linear:
            shared[id(module)] = _FewRowsLinear(module.weight, module.bias)
    return copy.deepcopy(policy.model, shared).eval()  # deepcopy takes what is in its memo as already copied
