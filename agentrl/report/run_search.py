"""Finds the runs in folders, and names them."""

import contextlib
import glob
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import RESULTS_FILE

MAX_DEPTH = 4  # of a run below the folder that is searched


def is_run(path: Path) -> bool:
    """Also one that has no run.json yet: it is starting, or was killed as it started."""
    return _is_run(_entries(path))


def runs_in(place: Path) -> dict[str, Path]:
    """The runs at or below a folder, by real path. A place that does not exist is read as a pattern, as in runs/*."""
    matches = [place] if os.path.lexists(place) else sorted(glob.glob(str(place)))  # noqa: PTH207, as it may be absolute
    runs: dict[str, Path] = {}
    for match in matches:
        for path in _runs_below(Path(os.path.realpath(match)), MAX_DEPTH):
            real_path = os.path.realpath(path)
            if real_path not in runs or runs[real_path].is_symlink():  # a link such as runs/latest is no name
                runs[real_path] = path
    return runs


def run_names(runs: Sequence[Path], places: Iterable[Path]) -> list[str]:
    """Each run's path, without the folders that all share. A new run in one of the `places` renames no other."""
    if not runs:
        return []
    folders = [run.parent for run in runs]
    for place in places:
        fixed_parts = itertools.takewhile(lambda part: not glob.has_magic(part), Path(os.path.realpath(place)).parts)
        folder = Path(*fixed_parts)
        if any(folder in run.parents for run in runs):
            folders.append(folder)
    shared = os.path.commonpath(folders)
    return [printable(run.relative_to(shared).as_posix()) for run in runs]


def _runs_below(folder: Path, depth: int) -> Iterator[Path]:
    entries = _entries(folder)
    if _is_run(entries):
        yield folder
    elif depth:
        for name in sorted(entries):
            with contextlib.suppress(OSError):  # such as a loop of links
                if not name.startswith(".") and entries[name].is_dir():
                    yield from _runs_below(folder / name, depth - 1)


def _is_run(entries: dict[str, os.DirEntry[str]]) -> bool:
    if "run.json" in entries:
        return True
    if ".lock" not in entries or RESULTS_FILE in entries:
        return False
    # Other programs leave a .lock too.
    is_bare = all(name.startswith(".") or name.endswith(".log") or name == "data" for name in entries)
    return is_bare or "config.yaml" in entries


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry for entry in entries}
    except OSError:
        return {}
