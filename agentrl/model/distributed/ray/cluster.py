"""Starts Ray or connects to it, and checks that its nodes can take the run.

Ray is imported late, since it reads some of its settings from the environment as it is imported.
"""

import contextlib
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentrl.errors import InputError, RunError
from agentrl.model.distributed.ray.job import Resources
from agentrl.system.files.reading import file_digest
from agentrl.system.packages import package_version

log = logging.getLogger(__name__)

LOCAL_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps Ray on loopback
}
SHARING_ADVICE = (
    "The run folder, the working folder and the files that the settings name must be at the same paths on all nodes, "
    "as on a shared file system."
)


@contextlib.contextmanager
def open_cluster(address: str | None, cpus: int = 0) -> Iterator[None]:
    """Connects to the cluster at `address`. Without one, Ray runs here until the block ends, with room for `cpus`."""
    if address is None:
        os.environ.update(LOCAL_VARIABLES)
    import ray

    try:
        if address is None:
            log.info("Starting Ray on this machine.")
            with _hiding_signals_from_children():
                _init("local", num_cpus=cpus, include_dashboard=False)
        else:
            _init(address)
        yield
    finally:
        ray.shutdown()


def _init(address: str, **options: Any) -> None:
    import ray

    our_handler = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:  # Ray raises many kinds, the base class among them
        if address == "local":
            raise RunError(f"Ray did not start: {reason_of(error)}") from None
        raise InputError(f"parallel.address: cannot join Ray at {address}: {reason_of(error)}") from None
    finally:
        signal.signal(signal.SIGTERM, our_handler)  # Ray's would exit without saving


@contextlib.contextmanager
def _hiding_signals_from_children() -> Iterator[None]:
    """A terminal or `timeout` signals our whole process group. Ray's processes must stay until the ranks have saved."""
    if sys.platform != "linux":
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def reason_of(error: BaseException) -> str:
    """One of Ray's errors on one line, without the traceback of the process that raised it."""
    cause = getattr(error, "cause", None) or error
    text = str(cause).strip() or type(cause).__name__
    lines = text.splitlines()
    return lines[-1].strip() if "Traceback" in text else " ".join(text.split())


def on_node(node_id: str) -> dict[str, Any]:
    """The options of a task or an actor that runs on that node, and reserves nothing."""
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False)}


def has_gpus() -> bool:
    import ray

    return ray.cluster_resources().get("GPU", 0) > 0


def check_resources(needs: Resources, use_gpu: bool, is_local: bool) -> None:
    """Refuses a run that this machine can't hold. A cluster may grow or come free, so there it only warns."""
    import ray

    offered = ray.cluster_resources() if is_local else ray.available_resources()
    wanted = {"GPU": needs.gpus if use_gpu else 0, "CPU": needs.cpus}
    for name, count in wanted.items():
        if offered.get(name, 0) >= count:
            continue
        lack = f"the run needs {count} {name}s (workers: {needs.workers}, servers: {needs.servers})"
        if is_local:
            raise InputError(f"parallel.workers: {lack}, but this machine has {offered.get(name, 0):g}.")
        log.warning("Waiting for Ray: %s, but the cluster has %g free.", lack, offered.get(name, 0))


def check_nodes(run_folder: Path, folders: Sequence[Path], digests: Mapping[str, str], use_gpu: bool) -> None:
    """Raises `InputError` unless each node that could get a worker has agentrl and sees what this one sees.

    Args:
        run_folder: must be the very same folder on each.
        folders: must exist on each.
        digests: the start of the digest of each file that must be there, by its path.
    """
    import ray

    resource = "GPU" if use_gpu else "CPU"
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    with tempfile.NamedTemporaryFile(dir=run_folder, prefix=".", suffix=".partial") as marker:
        arguments = (package_version("agentrl"), Path(marker.name), folders, digests)
        answers = [ray.remote(find_lack).options(**on_node(node["NodeID"])).remote(*arguments) for node in nodes]
        for node, answer in zip(nodes, answers, strict=True):
            try:
                lack = answer.future().result()
            except ray.exceptions.RayError as error:
                lack = f"can't run agentrl, which must be installed on every node: {reason_of(error)}"
            if lack:
                raise InputError(f"the Ray node {node['NodeManagerAddress']} {lack}")


def find_lack(version: str, marker: Path, folders: Sequence[Path], digests: Mapping[str, str]) -> str | None:
    """Runs on a node, and says what it lacks."""
    if package_version("agentrl") != version:
        return f"has agentrl {package_version('agentrl')}, and this one {version}. Install the same on all."
    if not marker.exists():
        return f"does not share {marker.parent} with this one. {SHARING_ADVICE}"
    for folder in folders:
        if not folder.is_dir():
            return f"can't see {folder}. {SHARING_ADVICE}"
    for name, digest in digests.items():
        if not Path(name).is_file():
            return f"can't see {name}. {SHARING_ADVICE}"
        if not file_digest(Path(name)).startswith(digest):
            return f"has another {name} than this one. {SHARING_ADVICE}"
    return None
