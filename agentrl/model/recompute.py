"""Activation checkpointing for a model that stays in eval mode."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def decoder_layers(model: Any) -> list[Any]:
    """The model's transformer blocks, which transformers marks as the units of checkpointing."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


@contextlib.contextmanager
def activation_checkpointing(model: Any, kept_share: float = 0.0) -> Iterator[None]:
    """A forward pass in this context keeps only each layer's input. The backward pass computes the layer again.

    The last `kept_share` of the layers keep their activations, and so are computed only once.

    transformers' own checkpointing works only on a layer in training mode, which would turn on its dropout.
    """
    layers = decoder_layers(model)
    with contextlib.ExitStack() as undo:
        for layer in layers[: math.ceil(len(layers) * (1 - kept_share))]:
            layer.forward = partial(_run_checkpointed, layer.forward)
            undo.callback(delattr, layer, "forward")
        yield


def _run_checkpointed(forward: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
