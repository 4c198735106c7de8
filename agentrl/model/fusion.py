"""Finds the parts of a model that have a faster form on a CPU, by what they compute and not by their names.

A module is tried on tiny, ordinary and huge values, so that one which clamps them, or differs in any other way, keeps
its own code. So does the model around these parts, whatever its family.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.model.cpu import onednn
from agentrl.model.cpu.norm import rms_norm
from agentrl.model.cpu.same_input import SameInput
from agentrl.model.lora import AFFINE_TYPES, FusedLoraLinear

PROBE_SCALES = (1e-3, 1.0, 1e3)
TOLERANCE = 1e-4  # of a row's norm

Result = TypeVar("Result")


class Fused:
    """A mixin that takes over the forward pass of a module, and keeps its parts and weights."""

    def forward(self, x: Tensor, *others: Any, **options: Any) -> Tensor:
        if others or options or not onednn.is_eager_cpu(x):  # FSDP may have moved the module to a GPU
            return super().forward(x, *others, **options)  # type: ignore[misc]
        return self.fused_forward(x)

    def fused_forward(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class FusedNorm(Fused):
    """RMSNorm, whose result is in fp32."""

    weight: Tensor
    fused_epsilon: float
    fused_offset: int  # Gemma's gain is its weight plus 1
    kept_dtype = torch.float32  # of the input, for the backward pass

    def fused_forward(self, x: Tensor) -> Tensor:
        gain = self.weight + self.fused_offset if self.fused_offset else self.weight
        return rms_norm(x.float(), gain, self.fused_epsilon, self.kept_dtype)


class FusedSwiGLU(Fused):
    """`down(silu(gate(x)) * up(x))` (Shazeer, 2020), which leaves the gating to `down`.

    That layer gates again in the backward pass, which spares a quarter of what an update keeps in memory.
    """

    fused_layers: tuple[str, ...]  # the names of gate, up and down. The first two may be halves of one layer.

    def fused_forward(self, x: Tensor) -> Tensor:
        *first, down = (getattr(self, name) for name in self.fused_layers)
        gate, up = first[0](x).chunk(2, -1) if len(first) == 1 else (layer(x) for layer in first)
        return down(up, gate) if isinstance(down, FusedLoraLinear) else down(F.silu(gate) * up)


@torch.no_grad()
def fuse(model: torch.nn.Module, run: Callable[[], Result]) -> Result:
    """Switches the model's parts to their faster forms, in place. `run` is a forward pass, which shows the layers that
    read the same input. Returns its result, from before the change."""
    with _finding_same_inputs(model) as groups:
        result = run()

    for module in model.modules():
        for mixin, attributes in itertools.chain(_as_norm(module), _as_swiglu(module)):
            if _try_as(mixin, attributes, module):
                break
    for layers in groups:
        group = SameInput(layers)
        for layer in layers:
            layer.same_input = group
    return result


def unfuse(model: torch.nn.Module) -> None:
    """Undoes `fuse`."""
    for module in model.modules():
        vars(module).pop("same_input", None)
        if isinstance(module, Fused):
            module.__class__ = type(module).__bases__[1]


@contextlib.contextmanager
def _finding_same_inputs(model: torch.nn.Module) -> Iterator[list[list[Any]]]:
    """After the block, the list has each group of sibling layers that got the same tensors in all their calls."""
    inputs: dict[Any, list[Tensor]] = defaultdict(list)  # they are kept, so that their ids stay their own
    groups: list[list[Any]] = []
    with contextlib.ExitStack() as hooks:
        for layer in model.modules():
            if type(layer) in AFFINE_TYPES:
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, given: inputs[layer].extend(given)))
        yield groups

    for parent in model.modules():
        alike = defaultdict(list)
        for layer in parent.children():
            if inputs.get(layer):
                alike[type(layer), layer.bias is None, *map(id, inputs[layer])].append(layer)
        groups += [layers for layers in alike.values() if len(layers) > 1]


Candidates = Iterator[tuple[type[Fused], dict[str, Any]]]  # each form that a module might have, with its attributes


def _as_norm(module: Any) -> Candidates:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if isinstance(epsilon, float) and [name for name, _ in module.named_parameters()] == ["weight"]:
        for offset in (0, 1):
            yield FusedNorm, {"fused_epsilon": epsilon, "fused_offset": offset}


def _as_swiglu(module: Any) -> Candidates:
    layers = {name: child for name, child in module.named_children() if type(child) in AFFINE_TYPES}
    if len(layers) not in (2, 3) or any(name.split(".")[0] not in layers for name, _ in module.named_parameters()):
        return
    for names in itertools.permutations(layers):
        *first, down = (layers[name] for name in names)
        if all(layer.out_features * len(first) == 2 * down.in_features for layer in first):
            yield FusedSwiGLU, {"fused_layers": names}


def _try_as(mixin: type, attributes: dict[str, Any], module: Any) -> bool:
    """Gives the module that form, if both compute the same."""
    generator = torch.Generator().manual_seed(0)
    if mixin is FusedNorm:
        width = module.weight.shape[-1]
        weights = {"weight": torch.randn(module.weight.shape, generator=generator)}  # its own may all be 1
    else:
        width = getattr(module, attributes["fused_layers"][0]).in_features
        weights = {}
    x = torch.randn(1, len(PROBE_SCALES), width, generator=generator) * torch.tensor(PROBE_SCALES)[:, None]

    own_class: type = type(module)
    vars(module).update(attributes)
    with contextlib.suppress(Exception):  # another kind of module can refuse this input in any way
        expected = torch.func.functional_call(module, weights, x)
        module.__class__ = _fused_class(mixin, own_class)
        actual = torch.func.functional_call(module, weights, x)
        gaps = (actual - expected).norm(dim=-1)
        if actual.shape == expected.shape and (gaps <= TOLERANCE * expected.norm(dim=-1)).all():
            return True
    module.__class__ = own_class
    return False


@functools.cache
def _fused_class(mixin: type, own_class: type) -> type:
    return type(f"Fused{own_class.__name__}", (mixin, own_class), {})
