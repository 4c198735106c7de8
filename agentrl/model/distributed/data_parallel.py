"""Data parallelism: each rank learns from its shard of a batch, and the results are added up."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from agentrl.model.distributed import shards
from agentrl.model.distributed.ranks import Ranks

Item = TypeVar("Item")
Value = TypeVar("Value")


class DataParallel:
    """All that the learner, the trainer and the optimizer need from other ranks. By default there is one rank.

    Every rank must call the same methods in the same order.
    """

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()

    # Dividing the work

    def shard_groups(self, groups: Sequence[Sequence[Item]], costs: Sequence[int]) -> list[Item]:
        """The members of this rank's groups. A group stays on one rank, so that its shared prefix is computed once."""
        members: list[Item] = []
        for index in self.ranks.shard(costs):
            members.extend(groups[index])
        return members

    def map_groups(
        self, groups: Sequence[Sequence[Item]], costs: Sequence[int], function: Callable[[list[Item]], Sequence[Value]]
    ) -> list[Value]:
        """A value for each member of each group, in order, on every rank.

        Each rank calls `function` once, with the members of its own groups.
        """

        def map_local(local_groups: list[Sequence[Item]]) -> list[list[Value]]:
            members = [member for group in local_groups for member in group]
            values = iter(function(members))
            values_by_group = []
            for group in local_groups:
                values_by_group.append([next(values) for _ in group])
            return values_by_group

        values_by_group = self.ranks.map_sharded(groups, costs, map_local)
        return [value for values in values_by_group for value in values]

    def call_on_lead(self, function: Callable[[], Value]) -> Value:
        """Only the lead rank calls `function`. Every rank gets its result, or raises its error."""
        return self.ranks.call_on_lead(function)

    # Combining the results

    def sum_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Each metric's sum over the ranks. A rank that got no samples may lack some of the names."""
        values_by_name: dict[str, list[float]] = {}
        for rank_metrics in self.ranks.all_gather(metrics):
            for name, value in rank_metrics.items():
                values_by_name.setdefault(name, []).append(value)
        return {name: sum(values) for name, values in values_by_name.items()}

    def concatenate(self, values: np.ndarray) -> np.ndarray:
        """The values of all ranks, in the order of the ranks."""
        return np.concatenate(self.ranks.all_gather(values))

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Replaces each gradient by its sum over the ranks."""
        if self.ranks.world_size > 1:
            shards.sum_gradients(parameters)

    # Tensors that FSDP may have sharded. Plain ones pass too.

    @staticmethod
    def item(scalar: Tensor) -> float:
        """The value of a scalar, such as a norm, of which each rank may hold only its part."""
        return shards.gather_full(scalar).item()

    @staticmethod
    def shard_like(value: Tensor, like: Tensor) -> Tensor:
        """A value from a checkpoint, sharded as `like` is."""
        return shards.shard_like(value, like)

    @staticmethod
    def move(tensor: Tensor, device: torch.device | str) -> None:
        """Moves this rank's part of the tensor, in place."""
        shards.move(tensor, device)
