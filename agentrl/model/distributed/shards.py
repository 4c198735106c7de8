"""Functions that take both kinds of tensor: those that FSDP has split over the ranks, and plain ones."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from agentrl.model.device import local_part

BUCKET_SIZE = 2**26  # numbers in one exchange


def gather_full(tensor: Tensor) -> Tensor:
    """The whole tensor. If it is sharded, every rank must call this."""
    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    return tensor


def shard_like(value: Tensor, like: Tensor) -> Tensor:
    """A whole tensor that every rank holds, sharded as `like` is.

    `value` comes back as it is if `like` is plain, if it is sharded already, or if it has another shape, as an
    optimizer's step count has.
    """
    if not isinstance(like, DTensor) or isinstance(value, DTensor) or value.shape != like.shape:
        return value

    # With no source rank, each rank cuts its part from its own copy, and nothing is sent.
    distributed = distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
    result = torch.empty_like(like)
    local_part(result).copy_(local_part(distributed))
    return result


def move(tensor: Tensor, device: torch.device | str) -> None:
    """Move this rank's part of the tensor to `device`, in place."""
    part = local_part(tensor)
    part.data = part.data.to(device)


def buckets(tensors: Sequence[Tensor], size: int = BUCKET_SIZE) -> Iterator[list[int]]:
    """The tensors' indices in consecutive groups. A group ends once it holds `size` numbers."""
    bucket: list[int] = []
    numbers = 0
    for index, tensor in enumerate(tensors):
        bucket.append(index)
        numbers += tensor.numel()
        if numbers >= size:
            yield bucket
            bucket = []
            numbers = 0
    if bucket:
        yield bucket


@torch.no_grad()
def sum_gradients(parameters: Sequence[Tensor]) -> None:
    """Make each parameter's gradient the sum over all ranks. Every rank calls this once for each update.

    DDP's wrapper can't do it, since it expects one backward pass for each forward pass.
    """
    replicated = []
    for parameter in parameters:
        if not isinstance(parameter, DTensor):
            replicated.append(parameter)
        elif parameter.grad is not None:
            local_part(parameter.grad).mul_(dist.get_world_size())  # FSDP has already taken the mean

    with_gradient = _with_gradient_on_any_rank(replicated)
    for indices in buckets(with_gradient):
        _all_reduce_gradients([with_gradient[index] for index in indices])


def _with_gradient_on_any_rank(parameters: Sequence[Tensor]) -> list[Tensor]:
    has_gradient = [int(parameter.grad is not None) for parameter in parameters]
    counts = torch.tensor([*has_gradient, 0])  # one more, so that the tensor is never empty
    dist.all_reduce(counts)
    return [parameter for parameter, count in zip(parameters, counts.tolist()[:-1], strict=True) if count]


def _all_reduce_gradients(parameters: Sequence[Tensor]) -> None:
    """Sum the gradients in one exchange. A rank that has none for a parameter adds zeros."""
    gradients = []
    for parameter in parameters:
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients.append(gradient.flatten())
    flat = torch.cat(gradients)
    del gradients  # so that each old gradient is freed as it is replaced

    dist.all_reduce(flat)
    totals = flat.split([parameter.numel() for parameter in parameters])
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total.view_as(parameter)
