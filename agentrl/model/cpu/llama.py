"""The decoder layer of Llama and its closest relatives in fewer operations, for the token tree in fp32 on a CPU.

Any other pass, and any other model, runs transformers' own code.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.lora import AFFINE_TYPES, SILU_TYPES, FusedLoraLinear, apply_to_same_input, is_llama_mlp
from agentrl.model.tree.attention import AttentionLayout, window_of

# By name, since a probe can't show that another model differs only at far positions or large values.
SUPPORTED_LAYERS = {
    f"{family}DecoderLayer" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Granite", "GraniteMoeHybrid")
}


class MlpParts(NamedTuple):
    """A SwiGLU MLP, `down(silu(gate) * up)`."""

    gate_and_up: tuple[Any, ...]  # two linear layers, or one whose output has both side by side
    down: Any


def mlp_parts(layer: Any) -> MlpParts:
    if hasattr(layer, "shared_mlp"):  # Granite 4
        return MlpParts((layer.shared_mlp.input_linear,), layer.shared_mlp.output_linear)
    return MlpParts((layer.mlp.gate_proj, layer.mlp.up_proj), layer.mlp.down_proj)


def residual_scale(layer: Any) -> float:
    """The factor on what attention and the MLP add to the hidden states."""
    return getattr(layer, "residual_multiplier", 1.0)


class _RMSNormFunction(torch.autograd.Function):
    """RMSNorm (Zhang and Sennrich, 2019): y = weight * x * r, where r = 1 / sqrt(mean(x²) + epsilon).

    `x` is [..., width] and `weight` is [width]. Autograd would go over the rows twice as often as this does.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight)
        inverse_rms = (mean_square + epsilon).rsqrt()  # [..., 1]
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad_times_x = grad_output * x

        # dx = r * (dy * weight - x * projection), where projection = r² * mean(dy * weight * x)
        projection = (grad_times_x @ weight)[..., None] * inverse_rms.square() / len(weight)
        grad_x = (grad_output * weight).addcmul_(x, projection, value=-1).mul_(inverse_rms)

        # dweight = the sum over all rows of dy * x * r
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = grad_times_x.mul_(inverse_rms).flatten(0, -2).sum(0)
        return grad_x, grad_weight, None


def _rms_norm(x: Tensor, norm: Any) -> Tensor:
    return _RMSNormFunction.apply(x, norm.weight, norm.variance_epsilon)


@functools.cache
def _rotation_signs(head_dim: int) -> Tensor:
    """[head_dim]: -1 in the first half and 1 in the second."""
    return torch.tensor([-1.0, 1.0]).repeat_interleave(head_dim // 2)


def rotary_factors(cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """The two factors of a rotary embedding (RoPE; Su et al., 2021), which is `x * cos + swap_halves(x) * signed_sin`.

    Takes transformers' `cos` and `sin`, [1, tokens, head_dim]. Returns `cos` and `signed_sin`, [tokens, 1, head_dim].
    transformers negates one half of each head. Putting that sign in the sine does it once for all heads.
    """
    return cos.transpose(0, 1), sin.transpose(0, 1) * _rotation_signs(sin.shape[-1])


def _rotate(x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Apply `rotary_factors` to queries or keys, [tokens, heads, head_dim]."""
    half = x.shape[-1] // 2
    return (x * cos).addcmul_(x.roll(half, -1), signed_sin)


class FusedDecoderLayer:
    """A mixin that takes over the forward pass of one of the `SUPPORTED_LAYERS`, and keeps its parts and weights."""

    self_attn: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def forward(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        """Takes and returns hidden states, [1, tokens, hidden]."""
        layout = options.get("layout")
        if layout is None or not x.is_cpu:  # FSDP may have moved the layer to a GPU
            return super().forward(x, *arguments, **options)  # type: ignore[misc]

        cos, signed_sin = rotary_factors(*options["position_embeddings"])
        scale = residual_scale(self)
        x = x.add(self._self_attention(_rms_norm(x, self.input_layernorm), cos, signed_sin, layout), alpha=scale)
        return x.add(self._mlp(_rms_norm(x, self.post_attention_layernorm)), alpha=scale)

    def _mlp(self, x: Tensor) -> Tensor:
        if hasattr(self, "mlp"):
            return self.mlp(x)
        (gate_and_up,), down = mlp_parts(self)
        gate, up = gate_and_up(x).chunk(2, -1)
        return down(up, gate) if isinstance(down, FusedLoraLinear) else down(F.silu(gate) * up)

    def _self_attention(self, x: Tensor, cos: Tensor, signed_sin: Tensor, layout: AttentionLayout) -> Tensor:
        attention = self.self_attn
        tokens = x.shape[1]

        query, key, value = apply_to_same_input(x, attention.q_proj, attention.k_proj, attention.v_proj)
        query = query.view(tokens, -1, attention.head_dim)  # [tokens, heads, head_dim]
        key = key.view(tokens, -1, attention.head_dim)  # [tokens, kv_heads, head_dim]
        value = value.view(tokens, -1, attention.head_dim)  # [tokens, kv_heads, head_dim]

        if hasattr(attention, "q_norm"):  # Qwen3 norms each head
            query = _rms_norm(query, attention.q_norm)
            key = _rms_norm(key, attention.k_norm)
        query = _rotate(query, cos, signed_sin)
        key = _rotate(key, cos, signed_sin)

        if layout.store is not None:
            key, value = layout.store(attention.layer_idx, key, value)
        output = layout.attend(query, key, value, window_of(attention), attention.scaling)
        return attention.o_proj(output.view(1, tokens, -1))


def fuse_layers(model: torch.nn.Module) -> bool:
    """Make each supported layer a `FusedDecoderLayer`, in place. Returns whether the model has any."""
    layers: list[Any] = [module for module in model.modules() if _is_supported(module)]
    for layer in layers:
        layer.__class__ = _fused_class(layer.__class__)
    return bool(layers)


def unfuse_layers(model: torch.nn.Module) -> None:
    """Undo `fuse_layers`, in place."""
    for module in model.modules():
        if isinstance(module, FusedDecoderLayer):
            _, original_class = type(module).__bases__
            module.__class__ = original_class


def _is_supported(module: Any) -> bool:
    if type(module).__name__ not in SUPPORTED_LAYERS:
        return False
    if hasattr(module, "shared_mlp"):  # Granite 4 may have Mamba layers, experts, and no rotary embedding
        is_dense = module.self_attn is not None and not module.has_experts
        if not is_dense or module.self_attn.config.position_embedding_type != "rope":
            return False
        if type(module.shared_mlp.activation) not in SILU_TYPES:
            return False
    elif not is_llama_mlp(module.mlp):
        return False
    projections = [part for name, part in module.named_modules() if name.endswith(("_proj", "_linear"))]
    return all(type(projection) in AFFINE_TYPES for projection in projections)


@functools.cache
def _fused_class(original_class: type) -> type:
    return type(f"Fused{original_class.__name__}", (FusedDecoderLayer, original_class), {})
