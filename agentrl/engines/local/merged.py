"""Views of the policy that decode faster.

On a CPU in fp32, projections are fused and weights are packed. In half precision, the weights are cast ahead.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model import tensor_cores
from agentrl.model.cpu import llama, onednn, packing
from agentrl.model.lora import AFFINE_TYPES, FusedLoraLinear, merged_weight
from agentrl.model.policy import Policy
from agentrl.model.tree import attention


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
    head_stays = policy.uses_tree and not tensor_cores.is_supported(policy.device, policy.dtype)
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
    if type(module) in AFFINE_TYPES:
        memo[id(module)] = _fuse(module)
    elif isinstance(module, llama.FusedDecoderLayer):
        memo[id(module)] = _FusedDecoderLayer(module)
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
        self._down = torch.cat(downs).T.contiguous()  # [in_features, ranks]
        self._up = torch.block_diag(*ups).T.contiguous()  # [ranks, out_features]

    @property
    def weight(self) -> Tensor:
        return _merged_weights(self._layers)  # for the head, and the rare model that reads it

    @property
    def bias(self) -> Tensor | None:
        return packing.joined_bias(self._layers)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = self._product(inputs)
        if len(self._up):
            outputs.view(-1, outputs.shape[-1]).addmm_(inputs.reshape(-1, inputs.shape[-1]) @ self._down, self._up)
        return outputs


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
    return torch.cat(weights) if len(weights) > 1 else weights[0].detach()


class _InferenceRMSNorm:
    """RMSNorm (Zhang and Sennrich, 2019) over the last dimension, of size n, in four operations.

    x / sqrt(mean(x²) + eps) * weight  =  x / hypot(‖x‖, sqrt(eps n)) * (weight sqrt(n))
    """

    def __init__(self, norm: Any) -> None:
        sqrt_size = len(norm.weight) ** 0.5
        self._weight = norm.weight * sqrt_size
        self._min_length = torch.tensor(norm.variance_epsilon**0.5 * sqrt_size)

    def __call__(self, hidden: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).hypot_(self._min_length)
        return (hidden / length).mul_(self._weight)


class _FusedDecoderLayer(torch.nn.Module):
    """A Llama-style decoder layer for inference, in as few calls as possible.

    On the few tokens of a decode step, a call costs more than its arithmetic. So it works in place, and calls
    `forward` on its projections directly, past the hooks of `Module.__call__`.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attn = layer.self_attn
        self._layer_index = attn.layer_idx
        self._head_dim = attn.head_dim
        self._scale = attn.scaling
        self._window = attention.window_of(attn)

        qkv = (attn.q_proj, attn.k_proj, attn.v_proj)
        self._head_counts = [projection.out_features // attn.head_dim for projection in qkv]
        self._qkv_proj = _fuse(*qkv).forward
        self._o_proj = _fuse(attn.o_proj).forward
        mlp = llama.mlp_parts(layer)
        self._gate_up_proj = _fuse(*mlp.gate_and_up).forward
        self._down_proj = _fuse(mlp.down).forward
        self._residual_scale = llama.residual_scale(layer)

        self._attention_norm = _InferenceRMSNorm(layer.input_layernorm)
        self._mlp_norm = _InferenceRMSNorm(layer.post_attention_layernorm)
        self._has_qk_norm = hasattr(attn, "q_norm")
        if self._has_qk_norm:
            self._q_norm = _InferenceRMSNorm(attn.q_norm)
            self._k_norm = _InferenceRMSNorm(attn.k_norm)

    def forward(self, hidden: Tensor, *, position_embeddings: Any, layout: attention.Blocks, **_: Any) -> Tensor:
        """Takes and returns [1, tokens, hidden]."""
        attended = self._attention(self._attention_norm(hidden), position_embeddings, layout)
        hidden = hidden.add(attended, alpha=self._residual_scale)
        return hidden.add_(self._mlp(self._mlp_norm(hidden)), alpha=self._residual_scale)

    def _attention(self, hidden: Tensor, position_embeddings: Any, layout: attention.Blocks) -> Tensor:
        num_tokens = hidden.shape[1]
        heads = self._qkv_proj(hidden).view(num_tokens, -1, self._head_dim)  # [tokens, all heads, head_dim]
        query, key, value = heads.split_with_sizes(self._head_counts, 1)  # views of `heads`
        if self._has_qk_norm:
            query.copy_(self._q_norm(query))
            key.copy_(self._k_norm(key))

        # RoPE (Su et al., 2021), on the queries and keys at once.
        cos, sin = llama.rotary_factors(*position_embeddings)
        num_value_heads = self._head_counts[-1]
        query_and_key = heads[:, :-num_value_heads]
        halves_swapped = query_and_key.roll(self._head_dim // 2, -1)
        query_and_key.mul_(cos).addcmul_(halves_swapped, sin)

        if layout.store:
            key, value = layout.store(self._layer_index, key, value)
        attended = layout.attend(query, key, value, self._window, self._scale)  # [tokens, query heads, head_dim]
        return self._o_proj(attended.view(1, num_tokens, -1))

    def _mlp(self, hidden: Tensor) -> Tensor:
        """SwiGLU (Shazeer, 2020)."""
        gate, up = self._gate_up_proj(hidden).chunk(2, -1)
        return self._down_proj(F.silu(gate).mul_(up))
