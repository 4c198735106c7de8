"""Finds the parts of a model that text never reaches, such as an encoder of images or sound and its projector.

Their names and places differ from model to model, so a short pass of text shows which they are.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from agentrl.model.device import upload

PROBE_IDS = [[0, 1]]


@torch.no_grad()
def unused_parameters(model: Any) -> set[Tensor]:
    """The parameters that no text depends on."""
    with _ParameterUses() as uses:
        model(input_ids=upload(PROBE_IDS, model.device, "int64"), use_cache=False)

    parameters = dict(model.named_parameters())
    used_parts = {_part(path) for path, parameter in parameters.items() if parameter in uses.seen}
    return {parameter for path, parameter in parameters.items() if _part(path) not in used_parts}


def _part(path: str) -> str:
    """A numbered block counts as one part, since other text may reach its other experts."""
    block = re.match(r".*?\.\d+\.", path)
    return block.group() if block else path


class _ParameterUses(TorchFunctionMode):
    """Collects the parameters from which a tensor is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Tensor] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # not just asked for its dtype or device
            self.seen.update(leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, torch.nn.Parameter))
        return result
