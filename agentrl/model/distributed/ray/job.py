"""What the user's command asks of a Ray cluster."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from agentrl.episode import Json

# These describe a host, or a place among the ranks, so each node keeps its own.
HOST_VARIABLES = re.compile(
    r"PATH|HOME|USER|LOGNAME|HOSTNAME|SHELL|PWD|OLDPWD|TMPDIR|VIRTUAL_ENV|PYTHONHOME"
    r"|(LD|CUDA|NVIDIA|RAY|AGENTRL_RAY|KUBERNETES|SLURM|CONDA|XDG|SSH|MASTER|TORCHELASTIC)_.*"
    r"|.*_SOCKET_IFNAME|(LOCAL_)?(RANK|WORLD_SIZE)"
)


@dataclass(frozen=True)
class Job:
    """What each rank is started with."""

    recipe: Json  # all settings of the run
    working_folder: Path
    variables: dict[str, str] = field(repr=False)  # the user's environment, with its keys


@dataclass(frozen=True)
class Resources:
    """What a run reserves. Each worker and each server takes one CPU, and on CUDA its GPUs."""

    workers: int
    servers: int = 0
    gpus_per_server: int = 1

    @property
    def cpus(self) -> int:
        return self.workers + self.servers

    @property
    def gpus(self) -> int:
        return self.workers + self.servers * self.gpus_per_server


def portable_variables() -> dict[str, str]:
    """The environment variables of this process that hold on any host.

    Send them as the arguments of an actor's method. Ray would write those of a `runtime_env` to its logs.
    """
    return {name: value for name, value in os.environ.items() if not HOST_VARIABLES.fullmatch(name)}
