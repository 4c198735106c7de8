"""What a workspace needs of the place where its commands run."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import IO

from agentrl.tools.workspace.task import Phase

MAX_OUTPUT_BYTES = 16 * 2**20  # of one script
TOO_LONG = f"it printed over {MAX_OUTPUT_BYTES // 2**20} MB"
_ENDING_CHARS = 300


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
    def ending(self) -> str:
        """The end of the output, on one line. The last line alone often says only that something failed."""
        return " ".join(self.text.split())[-_ENDING_CHARS:]

    @property
    def ok(self) -> bool:
        return not self.status and not self.stopped

    @property
    def text(self) -> str:
        return self.output.decode(errors="replace").replace("\0", "").rstrip()


class Runtime(ABC):
    """One private copy of a task's image. Scripts are for bash, and start in the task's working folder."""

    # As the image has them. They are known once a script has run.
    workdir: str
    variables: dict[str, str]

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
    async def end_work(self) -> dict[str, bool]:
        """Ends all that the model has left running. Returns the files that it changed, as `read_listing` does."""

    @abstractmethod
    async def close(self) -> None:
        """Frees everything, whether or not it has started."""


def read_listing(listing: bytes) -> dict[str, bool]:
    """Paths, each with whether it is a symbolic link, from what `find` prints of their types and names."""
    return {entry[1:]: entry[0] == "l" for entry in os.fsdecode(listing).split("\0")[:-1]}
