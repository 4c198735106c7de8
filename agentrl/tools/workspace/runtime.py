"""What a workspace needs of the place where its commands run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO

from agentrl.tools.workspace.task import Phase

OTHER_RUNTIMES = "Use a container, as with --env_args.runtime docker."


@dataclass(frozen=True)
class Quota:
    """Of one workspace."""

    memory_mb: int
    disk_mb: int
    processes: int


@dataclass(frozen=True)
class Ran:
    """How a script ended."""

    status: int
    output: bytes  # stdout and stderr together
    stopped: str = ""  # the limit that ended it, as in "it ran for over 60 seconds"

    @property
    def ok(self) -> bool:
        return not self.status and not self.stopped

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\0", "").rstrip()


class Runtime(ABC):
    """One private copy of a task's image. Scripts are for bash, and start in the task's working folder."""

    @abstractmethod
    async def prepare(self) -> None:
        """Does what the task's episodes share. Raises InputError if this runtime can't honour the task."""

    @abstractmethod
    async def run(self, script: str, phase: Phase, timeout: float, stdin: IO[bytes] | None = None) -> Ran:
        """Runs a script of agentrl's."""

    @abstractmethod
    async def run_in_shell(self, script: str, timeout: float) -> Ran:
        """Runs a script of the model's. What it starts in the background lives on, unless a limit stops it."""

    @abstractmethod
    async def end_work(self) -> bool:
        """Ends all that the model has left running. Returns whether the tests can be run."""

    @abstractmethod
    async def close(self) -> None:
        """Frees everything, whether or not it has started."""
