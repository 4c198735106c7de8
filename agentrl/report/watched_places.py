"""The runs in the places that `agentrl watch` was given, as they come, change and go."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

from agentrl.report.compared_run import ComparedRun, read_run, run_status
from agentrl.report.run_search import run_names, runs_in
from agentrl.report.task_scores import file_stamp

WATCHED_FILES = ("run.json", "config.yaml", "metrics.jsonl", "episodes")
VERSION_DIGITS = 16


def run_version(path: Path) -> str:
    """It changes whenever there is news of the run."""
    return version_of(run_status(path), *(file_stamp(path / name) for name in WATCHED_FILES))


def version_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:VERSION_DIGITS]


class WatchedPlaces:
    def __init__(self, places: Sequence[Path]) -> None:
        self.places = places
        self._found: dict[str, Path] = {}  # by real path. A run that has gone stays, so that it can be marked.
        self._read: dict[Path, tuple[str, ComparedRun]] = {}  # each with the version that it was read at

    def names(self) -> dict[Path, str]:
        """Looks for new runs, and gives the name of each that was ever seen."""
        for place in self.places:
            self._found |= runs_in(place)
        paths = sorted(set(self._found.values()))
        return dict(zip(paths, run_names(paths, self.places), strict=True))

    def runs(self) -> tuple[str, list[ComparedRun]]:
        """A version of them all, and the runs. Only those with news are read again."""
        names = self.names()
        for path, name in names.items():
            version = version_of(run_version(path), name)  # before it is read, or news could be missed
            if path not in self._read or self._read[path][0] != version:
                self._read[path] = version, read_run(path, name)
        return version_of(*(self._read[path][0] for path in names)), [self._read[path][1] for path in names]

    def only_run(self) -> Path | None:
        """The run, if the one place is a run's own folder."""
        places = {os.path.realpath(place) for place in self.places}
        return self._found.get(places.pop()) if len(places) == 1 else None
