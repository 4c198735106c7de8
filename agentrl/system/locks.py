"""A lock on a file, which the system releases however the process ends."""

import sys
from typing import TextIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def lock_exclusively(file: TextIO) -> None:
    """Locks the file until it is closed. Raises BlockingIOError if another holds the lock."""
    if sys.platform == "win32":
        try:
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        except PermissionError as error:
            raise BlockingIOError(*error.args) from None
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
