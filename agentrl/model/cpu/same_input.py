"""Linear layers that a model calls one after another on the same tensor, such as those of queries, keys and values.

Multiplied together, they read that tensor once, and keep one copy of it for the backward pass.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


class SameInput:
    """A group of such layers. The first that is called computes the outputs of all, and the others collect theirs."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self.layers = layers
        self._input: Tensor | None = None
        self._waiting: dict[Any, Tensor] = {}  # outputs, by layer

    def output(self, layer: Any, x: Tensor, multiply_all: Callable[[Tensor], Sequence[Tensor]]) -> Tensor:
        """That of one layer. `multiply_all` gives those of all, in their order."""
        if x is not self._input or layer not in self._waiting:
            self._waiting = dict(zip(self.layers, multiply_all(x), strict=True))
        output = self._waiting.pop(layer)
        self._input = x if self._waiting else None
        return output
