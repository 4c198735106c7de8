"""Joins the process group that torchrun or Ray has set up, and leaves it."""

import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from datetime import timedelta

from agentrl.config.settings import ParallelSettings
from agentrl.errors import InputError, RankLost, RunError
from agentrl.model.distributed.ranks import Ranks
from agentrl.system.processes import require_linux

# Ranks wait in an exchange for as long as the lead samples. The heartbeat, not this limit, finds those that are lost.
EXCHANGE_TIMEOUT = timedelta(days=7)

_joins = itertools.count()


@contextlib.contextmanager
def open_ranks(settings: ParallelSettings, device: str) -> Iterator[Ranks]:
    """This process among those that were started. One process without FSDP needs no process group, nor torch."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 and settings.mode == "ddp":
        yield Ranks()
        return

    require_linux("parallel: training with FSDP or in several processes", "Run one process, with --parallel.mode ddp.")
    import torch.distributed as dist

    from agentrl.model.distributed.heartbeat import Heartbeat, RankStatus

    owns_group = not dist.is_initialized()
    ranks = _join(device)
    if not ranks.is_lead:
        logging.getLogger("agentrl").setLevel(logging.ERROR)  # the lead says it all
    heartbeat = Heartbeat(ranks, settings.timeout)
    try:
        yield ranks
    except BaseException as error:
        if ranks.shared_error and ranks.shared_error in (error, error.__cause__):
            heartbeat.stop(RankStatus.DONE)  # waits for the others, since torchrun ends them once one has exited
        else:
            heartbeat.stop(RankStatus.FAILED)
        if owns_group and dist.get_backend() == "gloo":  # NCCL would wait for the others
            dist.destroy_process_group()
        if heartbeat.failure and isinstance(error, RuntimeError) and not isinstance(error, RunError):
            raise RankLost(heartbeat.failure) from error  # the transport's own words help nobody
        raise
    heartbeat.stop(RankStatus.DONE)
    if owns_group:
        dist.destroy_process_group()  # or its threads may abort the exit


def _join(device: str) -> Ranks:
    import torch
    import torch.distributed as dist

    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        if ":" in device or local_rank >= torch.cuda.device_count():
            raise InputError("each rank takes a GPU of its own: start no more than there are, and leave compute.device")
        torch.cuda.set_device(local_rank)
        backend = "cpu:gloo,cuda:nccl"

    if not dist.is_initialized():
        if "WORLD_SIZE" in os.environ:
            # torchrun's store outlives a run, and a script's next run must not read the addresses of the last.
            store, rank, world_size = next(dist.rendezvous("env://", timeout=EXCHANGE_TIMEOUT))
            store = dist.PrefixStore(f"agentrl-{next(_joins)}", store)
            dist.init_process_group(backend, timeout=EXCHANGE_TIMEOUT, store=store, rank=rank, world_size=world_size)
        elif sys.platform == "linux":  # FSDP in a single process
            dist.init_process_group(backend, timeout=EXCHANGE_TIMEOUT, store=dist.HashStore(), rank=0, world_size=1)
    return Ranks(dist.get_rank(), dist.get_world_size())
