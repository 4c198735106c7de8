"""Runs agentrl on the pretend device, and prints what it counted as a line of JSON.

Usage: python -m tests.helpers.pretend_runs, with a JSON list of the commands' flags on stdin.
"""

import json
import sys

import torch

from agentrl.cli import main
from agentrl.engines.local.engine import LocalEngine
from agentrl.model.distributed import shards
from agentrl.training import loop
from tests.helpers import pretend_device


def count_calls(owner, name, before=lambda: None):
    original = getattr(owner, name)

    def counted(*args, **kwargs):
        before()
        pretend_device.operations[name] += 1
        return original(*args, **kwargs)

    setattr(owner, name, counted)


def move(tensor, device):
    """torch lets `.data` be set to a tensor of another device only among the devices that it ships with."""
    if tensor.device.type != torch.device(device).type:
        torch.utils.swap_tensors(tensor, tensor.to(device))


def clear_counts():
    pretend_device.operations.clear()
    pretend_device.host_reads.clear()


def run_commands():
    """The counts begin with RL, after the loading and its probes."""
    pretend_device.install()
    shards.move = move
    count_calls(loop, "train_rl", before=clear_counts)
    count_calls(LocalEngine, "_step")

    results = []
    for flags in json.load(sys.stdin):
        status = main(flags)
        results.append({"status": status, "reads": dict(pretend_device.host_reads), **pretend_device.operations})
    print(json.dumps(results))


if __name__ == "__main__":
    run_commands()
