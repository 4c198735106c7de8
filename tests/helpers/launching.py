"""Starts ranks. As a script, each rank runs the commands that it is given as JSON, in one process group."""

import contextlib
import json
import secrets
import socket
import subprocess
import sys


def free_port():
    """One below those that the system hands out, or any connection could take it before its server has started."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def torchrun(count, *flags):
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *where, *map(str, flags)]


def run_on(count, commands):
    done = subprocess.run(
        torchrun(count, __file__, json.dumps(commands, default=str)), capture_output=True, text=True, timeout=1800
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def sample_by_gumbel(probs, row_index, uniforms):
    """Stands in for inverse transform sampling, where runs that round differently must sample the same tokens.

    There, rounding moves the boundary between any two tokens, and a few thousand draws are likely to hit one. Here it
    matters only if the two best perturbed logits tie.
    """
    import torch

    generators = [torch.Generator().manual_seed(int(uniform * 2**53)) for uniform in uniforms.tolist()]
    noise = torch.stack([torch.empty(probs.shape[1]).exponential_(generator=generator) for generator in generators])
    return (probs[row_index] / noise).argmax(-1)


if __name__ == "__main__":
    import torch.distributed as dist

    from agentrl.cli import main
    from agentrl.engines.local import sampling

    sampling._inverse_transform_sample = sample_by_gumbel
    dist.init_process_group("gloo")
    for command in json.loads(sys.argv[1]):
        assert main(command) == 0, command
    dist.destroy_process_group()
