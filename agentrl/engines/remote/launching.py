"""Starts inference servers on loopback, each on its own GPUs or on the CPU."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from agentrl.engines.remote.backend import Backend, GpuPlace
from agentrl.engines.remote.process import local_world_size
from agentrl.engines.remote.server import RemoteServer
from agentrl.engines.remote.starting import start_server
from agentrl.errors import InputError
from agentrl.model.distributed.ray.rank import cluster_address
from agentrl.model.policy import Policy


@contextlib.contextmanager
def start_servers(
    backend: Backend, policy: Policy, device: torch.device, max_tokens: int, folder: Path, tokenizer: Any = None
) -> Iterator[list[RemoteServer]]:
    """Starts servers with the policy's weights, waits until they are ready, and kills them when the block ends.

    On CUDA they take consecutive GPUs, from the trainer's `device` on, unless Ray places them. Their log and temporary
    files go in `folder`. With the policy's `tokenizer`, they take grammars.
    """
    engine = backend.kind.engine
    log_path = folder / f"{engine}.log"
    ray_address = cluster_address() if backend.settings.can_be_actors else None
    places = [] if ray_address else server_places(backend, device)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=f"{engine}-", dir=folder.resolve())))
        model_path = scratch / "model"
        policy.save_merged(model_path, policy.dtype)
        if tokenizer is not None:
            tokenizer.save_pretrained(model_path)

        def flags_for(gpu: GpuPlace | None) -> list[str]:
            flags = backend.server_flags(policy, model_path, gpu, max_tokens)
            if tokenizer is None:
                return flags
            return [flag for flag in flags if flag != "--skip-tokenizer-init"] + backend.kind.grammar_flags.split()

        if ray_address:
            from agentrl.engines.remote.actors import start_actors  # which needs Ray

            on_cuda = device.type == "cuda"
            servers = stack.enter_context(start_actors(backend, ray_address, on_cuda, flags_for, scratch, log_path))
        else:
            servers = []
            for number, gpu in enumerate(places):
                server = stack.enter_context(start_server(backend, flags_for(gpu), scratch / str(number), log_path))
                servers.append(server)

        # Only after all have started, so that they load side by side.
        for server in servers:
            assert server.process
            server.process.wait_until_ready()
        yield servers


def server_places(backend: Backend, device: torch.device) -> list[GpuPlace | None]:
    """The GPU of each server to start beside a trainer on `device`, or None for one on the CPU."""
    if device.type != "cuda":
        return [None] * (backend.settings.servers or 1)
    if backend.settings.weights == "broadcast":
        raise InputError(
            f"{backend.kind.engine}.weights: NCCL can't broadcast within one GPU. Use disk, or servers on other GPUs."
        )

    # Our own GPU stands for all: asking another would take memory there, and the other ranks hold what we hold.
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    gpus = server_gpus(backend, device.index or 0, torch.cuda.device_count(), local_world_size())
    return [GpuPlace(index, free_bytes, total_bytes) for index in gpus]


def server_gpus(backend: Backend, first_gpu: int, num_gpus: int, num_ranks: int) -> list[int]:
    """The first GPU of each server that is started. By default they cover the GPUs of this host's ranks."""
    span = backend.gpus_per_server()
    count = backend.settings.servers or max(1, num_ranks // span)
    if first_gpu + count * span > num_gpus:
        raise InputError(
            f"{backend.kind.engine}.servers: {count} servers of {span} GPUs each, "
            f"from GPU {first_gpu} on, don't fit on {num_gpus}"
        )
    return [first_gpu + number * span for number in range(count)]
