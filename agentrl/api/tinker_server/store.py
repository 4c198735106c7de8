"""The folder of saved states and weights. A client's words become a path only after they have matched a pattern."""

import os
import re
import shutil
import uuid
from pathlib import Path

import filelock

from agentrl.errors import InputError
from agentrl.system.files.atomic import remove

MAX_NAME_BYTES = 200

_TINKER_PATH = re.compile(
    r"tinker://(?P<session>[0-9a-f]{32}):train:(?P<model>[0-9]{1,19})"
    r"/(?P<kind>weights|sampler_weights)"
    r"/(?P<name>\w[\w.+=@: -]*)"
)


class WeightsStore:
    """Maps tinker:// paths to folders below `folder`. One server at a time can hold it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        self._lock = filelock.FileLock(self.folder / ".lock", thread_local=False)
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"out: another process is using {self.folder}") from None
        except OSError as error:
            raise InputError(f"out: cannot keep states in {self.folder}: {error.strerror}") from None

        self._scratch = self.folder / ".samplers"
        remove(self._scratch)  # what a killed server left

    def folder_for(self, path: str) -> Path:
        """The folder of a tinker:// path, whether or not anything is saved there."""
        match = _TINKER_PATH.fullmatch(path)
        if not match or len(match["name"].encode()) > MAX_NAME_BYTES:
            raise InputError(
                f"{path[:300]!r} is no path of this server's. A name has at most {MAX_NAME_BYTES} bytes of letters, "
                "digits, spaces and _ . + = @ : -, and starts with a letter or a digit."
            )
        return self.folder / f"{match['session']}-{match['model']}" / match["kind"] / match["name"]

    def saved_folder(self, path: str) -> Path:
        """The folder of a tinker:// path at which something must be saved."""
        folder = self.folder_for(path)
        if not folder.is_dir():
            raise InputError(f"nothing is saved at {path}")
        return folder

    def new_scratch_folder(self) -> Path:
        """An unused place for weights that last only as long as their sampling client."""
        return self._scratch / uuid.uuid4().hex

    def snapshot(self, path: str) -> Path:
        """A scratch copy of what is saved at `path`, which a later save under the same name leaves as it is."""
        source = self.saved_folder(path)
        try:
            return shutil.copytree(source, self.new_scratch_folder(), copy_function=os.link)
        except OSError:  # a file system without hard links
            return shutil.copytree(source, self.new_scratch_folder())

    def close(self) -> None:
        """Delete the scratch folders, and let another server have the store."""
        remove(self._scratch)
        self._lock.release()
