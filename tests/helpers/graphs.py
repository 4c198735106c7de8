"""What stands in for a CUDA graph on a CPU."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agentrl.engines.local.graphs import RefusingHostReads


class RecordedGraph(TorchDispatchMode):
    """Records the operations of some work. As a CUDA graph does, it replays just those, on the very same memory.

    No Python of the work runs again, so a number, a shape or a tensor that should have changed stays as it was.
    """

    def __init__(self, work):
        super().__init__()
        self.operations = []
        with self, RefusingHostReads():
            work()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator is not torch.ops.aten.lift_fresh.default, "on a GPU, this would be a copy from the host"
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.operations.append((operator, args, kwargs or {}, result))
        return result

    def __call__(self):
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in self.operations:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)
