"""The side of a rank that a Ray worker has started: how it knows, and how its error gets back to the user."""

import contextlib
import os
import pickle
from collections.abc import Iterator
from pathlib import Path

from agentrl.errors import InputError, RankLost, RunError
from agentrl.system.files.atomic import atomic

ADDRESS_VARIABLE = "AGENTRL_RAY_ADDRESS"
ERROR_FILE_VARIABLE = "AGENTRL_RAY_ERROR_FILE"


def cluster_address() -> str | None:
    """The address of the Ray cluster that started this rank, if one did."""
    return os.environ.get(ADDRESS_VARIABLE)


def report_error(error: Exception) -> bool:
    """Hands the error to this rank's worker, if it has one. The user's command then prints it, once for all ranks."""
    error_file = os.environ.get(ERROR_FILE_VARIABLE)
    if error_file is None:
        return False
    # A subclass, or the error's cause, may not survive pickling.
    kind = next((kind for kind in (InputError, RankLost) if isinstance(error, kind)), RunError)
    with atomic(Path(error_file)) as partial:
        partial.write_bytes(pickle.dumps(kind(str(error))))
    return True


@contextlib.contextmanager
def reporting_errors() -> Iterator[None]:
    """Under Ray, an error that the command would print is reported in its place."""
    try:
        yield
    except (InputError, RunError, OSError) as error:
        if report_error(error):
            raise SystemExit(1) from None
        raise


def read_error(error_file: Path) -> InputError | RunError | None:
    """The error that a rank has reported, if any."""
    if not error_file.exists():
        return None
    return pickle.loads(error_file.read_bytes())
