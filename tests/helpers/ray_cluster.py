"""Ray, cut off from every network. As a script, it runs a cluster of two nodes until its stdin closes.

Ray's head asks cloud metadata addresses as it starts, even with usage statistics off. So it runs only in a network
namespace that has nothing but loopback, and with a configuration that names no cloud.
"""

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.helpers.files import ROOT
from tests.helpers.processes import require

NEW_NAMESPACE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@dataclass(frozen=True)
class Isolation:
    """How to run a command inside the namespace."""

    prefix: list[str]
    variables: dict[str, str]
    folder: Path  # Ray's home, with all its logs
    address: str | None = None  # of the cluster, if one runs there
    pid: int | None = None  # of the process that started it


@contextlib.contextmanager
def isolation():
    """Each command gets a new namespace. Skips the test where none can be made."""
    require(importlib.util.find_spec("ray"), "needs Ray: run make install EXTRAS=ray")
    try:
        subprocess.run([*NEW_NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ray is started only in a network namespace, which needs iproute2 and the right to make one")

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # pytest's paths are too long for sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        variables = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "GLOO_SOCKET_IFNAME": "lo",
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
        }
        yield Isolation(NEW_NAMESPACE, variables, Path(home))


@contextlib.contextmanager
def running_cluster():
    """Each command joins the namespace of a cluster. Its two nodes have one CPU each, so no two workers share one."""
    with isolation() as outer:
        command = [*outer.prefix, sys.executable, "-m", __name__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=ROOT, env=outer.variables, **pipes) as cluster:
            address = cluster.stdout.readline().strip()
            assert address, "the cluster did not start"
            enter = ["nsenter", f"--target={cluster.pid}", "--user", "--net", "--preserve-credentials"]
            yield Isolation(enter, outer.variables, outer.folder, address, cluster.pid)
            cluster.communicate(timeout=300)


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    nodes = Cluster()
    try:
        nodes.add_node(num_cpus=1, num_gpus=0, include_dashboard=False)
        nodes.add_node(num_cpus=1, num_gpus=0)
        print(nodes.address, flush=True)
        sys.stdin.read()
    finally:
        nodes.shutdown()
