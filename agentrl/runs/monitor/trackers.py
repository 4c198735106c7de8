"""Mirrors the metrics to trackers: SwanLab, Weights & Biases and TensorBoard.

Each runs in a process of its own (see tracker_process.py), so that none can fail, hang or slow training.
"""

import contextlib
import dataclasses
import importlib.util
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.config.config import SERVER_ENGINES, Config, all_settings
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.secrets import child_environment, redacted
from agentrl.system.workers import BackgroundWorker, WorkerProcess

log = logging.getLogger(__name__)

CLOSE_SECONDS = 60.0  # for a tracker to finish its work, before it is killed
_MAX_REASON_WORDS = 40


@dataclass(frozen=True)
class TrackerSetup:
    """What a tracker's process is told before the first line of metrics."""

    tracker: str  # its name, as in --track
    run_folder: str
    run_id: str
    config: dict[str, str]  # the run's settings by dotted name, without secrets
    online: bool
    project: str
    sample_every: int


class Tracker:
    """The training side of one tracker. It starts the tracker's process, and `send` never waits for it."""

    def __init__(self, setup: TrackerSetup) -> None:
        self._name = setup.tracker
        self._error: str | None = "it was killed"  # until the process says otherwise
        environment = child_environment(named=[f"{setup.tracker.upper()}_API_KEY"])
        process = WorkerProcess("agentrl.runs.monitor.tracker_process", environment)
        self._worker = BackgroundWorker(process, self._note_outcome, self._warn_if_failed)
        self._worker.send(dataclasses.asdict(setup))

    def send(self, line: Json) -> None:
        """Queues a line of metrics."""
        self._worker.send(line)

    def close(self) -> None:
        """Lets the tracker finish, and kills it if that takes too long or is interrupted."""
        with contextlib.closing(self._worker):
            self._worker.finish(CLOSE_SECONDS)

    def _note_outcome(self, message: Json) -> None:
        self._error = message["error"]

    def _warn_if_failed(self) -> None:
        if self._error:
            reason = " ".join(redacted(self._error).split()[:_MAX_REASON_WORDS])
            log.warning("The %s tracker stopped (%s). The run is not affected.", self._name, reason)


@contextlib.contextmanager
def open_trackers(config: Config, run: Path, run_id: str, history: Sequence[Json]) -> Iterator[list[Tracker]]:
    """Starts the trackers that --track names, and closes them at the end.

    A resumed run's `history` is sent again, so that a tracker ends up with just what metrics.jsonl holds.
    """
    settings = {}
    for name, _, value in all_settings(config):
        if name.partition(".")[0] not in SERVER_ENGINES:
            settings[name] = redacted(str(value))

    with contextlib.ExitStack() as stack:
        trackers = []
        for name in dict.fromkeys(config.track):  # each only once
            setup = TrackerSetup(
                tracker=name,
                run_folder=str(run.resolve()),
                run_id=run_id,
                config=settings,
                online=config.tracking.online,
                project=config.tracking.project,
                sample_every=config.tracking.sample_every,
            )
            tracker = Tracker(setup)
            stack.callback(tracker.close)
            trackers.append(tracker)
            for line in history:
                tracker.send(line)
        yield trackers


def check_installed(names: Sequence[str]) -> None:
    """Raises InputError if the package of one of these trackers is missing."""
    for name in names:
        if not importlib.util.find_spec(name):
            raise InputError(f"track: {name} is not installed. Run: pip install {name}")
