"""Ray, and the address of its cluster. These checks neither import nor start it."""

import socket
from collections.abc import Iterator
from urllib.parse import urlsplit

from packaging.specifiers import SpecifierSet

from agentrl.config.config import Config
from agentrl.config.settings import ParallelSettings
from agentrl.errors import InputError
from agentrl.model.distributed.ray.rank import cluster_address
from agentrl.system.packages import NOT_INSTALLED, package_version
from agentrl.system.processes import require_linux
from agentrl.training.setup.checks.result import Check, attempt, pip_install

RAY_VERSIONS = ">=2.61,<2.62"  # as in pyproject.toml
CONNECT_SECONDS = 5


def check_ray(settings: ParallelSettings) -> Iterator[Check]:
    if settings.launcher != "ray":
        return
    yield _check_package()
    address = settings.address
    if address and address != "auto":
        yield attempt("ray cluster", lambda: _describe_cluster(address))


def servers_are_actors(config: Config) -> bool:
    """Whether Ray places the run's servers, so that they take nothing of the trainer's GPUs."""
    is_on_ray = config.parallel.launcher == "ray" or cluster_address() is not None
    return is_on_ray and config.servers is not None and config.servers.can_be_actors


def _check_package() -> Check:
    try:
        require_linux("parallel.launcher: training on Ray", "Leave it out, to train in one process.")
    except InputError as error:
        return Check("ray", "fail", str(error))

    version = package_version("ray")
    install = pip_install(f"ray[train]{RAY_VERSIONS}")
    if version == NOT_INSTALLED:
        return Check("ray", "fail", "parallel.launcher: Ray is not installed. It is the extra agentrl[ray].", install)
    if not SpecifierSet(RAY_VERSIONS).contains(version, prereleases=True):
        return Check("ray", "warn", f"Ray {version} is outside {RAY_VERSIONS}.", install)
    return Check("ray", "ok", version)


def _describe_cluster(address: str) -> str:
    """Ray itself would try a dead address for many minutes."""
    try:
        parts = urlsplit(f"//{address}")
        port = parts.port
    except ValueError:
        port = None
    if not port or "/" in address:
        raise InputError(
            "parallel.address must be auto, or HOST:PORT of the cluster's head, such as 10.0.0.1:6379. "
            "Run the command on a node of the cluster, or send it there with ray job submit."
        )
    try:
        socket.create_connection((parts.hostname, port), CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(f"parallel.address: nothing answers at {address} ({error.strerror or error})") from None
    return f"{address} answered"
