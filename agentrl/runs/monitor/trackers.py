"""Mirrors the metrics to trackers: SwanLab, Weights & Biases and TensorBoard.

Each runs in a process of its own (see tracker_process.py), so that none can fail, hang or slow training.
"""

import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.config.config import SERVER_ENGINES, Config, all_settings
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.processes import kill_group

log = logging.getLogger(__name__)

CLOSE_SECONDS = 60.0  # for a tracker to finish its work, before it is killed
_KILL_SECONDS = 5.0  # for a killed one to be gone

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASSWORD")
_MIN_SECRET_LENGTH = 6  # a shorter value would be found in any text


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
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "agentrl.runs.monitor.tracker_process"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
            text=True,
        )
        self._outbox: queue.SimpleQueue[Json | None] = queue.SimpleQueue()  # None marks the end
        self._outbox.put(dataclasses.asdict(setup))

        threading.Thread(target=self._feed, daemon=True).start()
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def send(self, line: Json) -> None:
        """Queues a line of metrics."""
        self._outbox.put(line)

    def close(self) -> None:
        """Lets the tracker finish, and kills it if that takes too long or is interrupted."""
        self._outbox.put(None)
        try:
            self._watcher.join(CLOSE_SECONDS)
        finally:
            if self._process.poll() is None:
                kill_group(self._process.pid)
        self._watcher.join(_KILL_SECONDS)

    def _feed(self) -> None:
        """Copies the queue to the process. If that has stopped, `_watch` reports it."""
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._outbox.get, None):
                print(json.dumps(line), file=pipe, flush=True)

    def _watch(self) -> None:
        """Waits for the process to end, and warns if it failed. All that it ever prints is the reason."""
        assert self._process.stdout
        with self._process.stdout as pipe:
            reason = pipe.readline().strip()
        if self._process.wait() != 0:
            log.warning("The %s tracker stopped (%s). The run is not affected.", self._name, reason or "it was killed")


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


def redacted(text: str) -> str:
    """The text, with $NAME in place of the value of each environment variable that looks like a secret."""
    for name, value in os.environ.items():
        if len(value) >= _MIN_SECRET_LENGTH and _SECRET_NAME.search(name.upper()):
            text = text.replace(value, f"${name}")
    return text
