"""Replays decode passes as CUDA graphs: one launch, in place of one for each operation. It has never run on a GPU."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from agentrl.errors import brief
from agentrl.model.tree.attention import Block
from agentrl.model.tree.fixed import FixedInputs, FixedShape

log = logging.getLogger(__name__)

Work = Callable[[], None]
Capture = Callable[[Work], Work]  # records a pass, and returns what replays it


class GraphedPasses:
    """Runs a pass as it is when its shape is new, and from then on as a graph. `capture` makes those."""

    def __init__(self, device: torch.device, capture: Capture) -> None:
        self.problem: str | None = None  # why a capture failed. No other is then tried.
        self.replays = 0
        self._device = device
        self._capture = capture
        self._inputs: dict[FixedShape, FixedInputs] = {}
        self._graphs: dict[FixedShape, Work] = {}

    def run(
        self, forward: Callable[[FixedInputs], None], columns: Sequence[np.ndarray], blocks: Sequence[Block]
    ) -> None:
        """`forward` leaves all its results in tensors that outlive it, and may be repeated."""
        shape = FixedShape.of(blocks)
        is_new = shape not in self._inputs
        if is_new:
            self._inputs[shape] = FixedInputs(shape, self._device)
        inputs = self._inputs[shape]
        inputs.fill(columns, blocks)

        if not is_new and shape not in self._graphs:
            try:
                self._graphs[shape] = self._capture(functools.partial(forward, inputs))
            except Exception as error:  # an untried architecture can fail in any way, and memory can run out
                self.problem = brief(error)
        if shape in self._graphs:
            self._graphs[shape]()
            self.replays += 1
        else:
            forward(inputs)

    def forget(self) -> None:
        """For when the tensors that the passes write have moved."""
        self._graphs.clear()


@functools.cache
def warn_of_no_graphs(problem: str) -> None:
    """Once for each problem."""
    log.warning("CUDA graphs can't be used (%s): launching each operation by itself, which is slower.", problem)


class RefusingHostReads(TorchDispatchMode):
    """Raises at an operation whose values the host must read, or whose shape depends on them. No graph can hold one."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:  # in inference mode, an operation arrives before it is taken apart
            result = operator.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result

        reads = bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
        if operator is torch.ops.aten.index.Tensor:
            reads = any(isinstance(index, Tensor) and index.dtype == torch.bool for index in args[1])
        if reads:
            raise NotImplementedError(f"the model waits for the device, in {operator.overloadpacket.__name__}")
        return operator(*args, **kwargs)


def capture_for(device: torch.device) -> Capture | None:
    """What makes graphs on this device, if it has any."""
    return _CudaCapture(device) if device.type == "cuda" else None


class _CudaCapture:
    """Its graphs share their memory, since each leaves its results elsewhere, and only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last_graph: torch.cuda.CUDAGraph | None = None  # a pool lives only as long as one of its graphs

    def __call__(self, work: Work) -> Work:
        graph = torch.cuda.CUDAGraph()
        main, side = torch.cuda.current_stream(self._device), _side_stream(self._device)
        # A cast that autocast has kept would be freed while the graph still reads it.
        autocast = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side), autocast:
                work()  # libraries set themselves up for each stream, which a capture forbids
                side.synchronize()
                pool = self._last_graph.pool() if self._last_graph else None
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
        finally:
            main.wait_stream(side)
        self._last_graph = graph
        return graph.replay


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream can't be captured. cuBLAS keeps memory for each stream, so all captures use this one."""
    return torch.cuda.Stream(device)
