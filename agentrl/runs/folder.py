"""Writes the run folder: the one record of a run."""

import contextlib
import dataclasses
import logging
import math
import os
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import yaml

from agentrl.algorithms.advantages import Advantages
from agentrl.config.config import SERVER_ENGINES, Config
from agentrl.episode import Episode, Json
from agentrl.errors import InputError
from agentrl.runs import episodes, records
from agentrl.runs.checkpoints import Position
from agentrl.system.files import strict_json
from agentrl.system.files.atomic import atomic, remove, write_lines
from agentrl.system.files.given import FILES_FOLDER
from agentrl.system.packages import package_version

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)

_RUN_ID_LENGTH = 21
_LOCK_SECONDS = 0.2  # a reader holds the lock for a moment, to see whether the run is going on
_RECORDED_PACKAGES = ("agentrl", "torch", "transformers", "peft")

_LOGS = ("agent.log", *(f"{engine}.log" for engine in SERVER_ENGINES))

# All else that a folder can hold before the run's first step.
_STARTUP_FILES = (
    ".lock",
    "run.json",
    "config.yaml",
    "tokenizer",
    FILES_FOLDER,
    "metrics.jsonl",
    "trackers",
)

# The temporary files that a killed run leaves behind.
_SCRATCH_PATTERNS = (
    ".*.partial",
    "*/.*.partial",
    "weights-" + "[0-9a-f]" * 12,
    *(f"{engine}-????????" for engine in SERVER_ENGINES),
)


class RunFolder:
    """A run's folder, locked so that only this process writes to it, until `close`."""

    path: Path
    resumed: bool  # whether the folder already held a run
    info: Json  # the content of run.json
    history: list[Json]  # the lines of metrics.jsonl

    def __init__(self, config: Config) -> None:
        self.path = Path(config.out).expanduser() if config.out else default_path()
        self._existed = self.path.exists()

        has_run = (self.path / "run.json").exists()
        can_resume = has_run or (self.path / ".lock").exists()
        if not (config.resume and can_resume):
            advice = ", or go on with its run by --resume" if has_run else ""
            require_unused(self.path, advice)

        self._lock = _acquire_lock(self.path)
        try:
            self.resumed = (self.path / "run.json").exists()
            if self.resumed and not config.resume:  # another process came and went before we had the lock
                require_unused(self.path)
            stored_info = records.read_info(self.path) if self.resumed else {}
            self.history = records.read_metrics(self.path)
        except InputError:
            self._lock.release()
            raise

        self.info = {
            "id": uuid.uuid4().hex[:_RUN_ID_LENGTH],
            "started": datetime.now().isoformat(timespec="seconds"),
            **stored_info,
        }

    def begin(self, config: Config, tokenizer: Any, **info: Any) -> None:
        """Writes config.yaml, the rows that Python has handed in, the tokenizer and run.json, which gets `info`."""
        for given in config.objects():
            if isinstance(given.value, bytes):
                with atomic(self.path / FILES_FOLDER / given.name) as partial:
                    partial.write_bytes(given.value)

        # Without these two settings, the file repeats the run in a new folder.
        recipe = dataclasses.replace(config, out=None, resume=False).as_recipe()
        with atomic(self.path / "config.yaml") as partial:
            partial.write_text(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True), encoding="utf-8")

        with atomic(self.path / "tokenizer") as partial:
            tokenizer.save_pretrained(partial)

        packages = {name: package_version(name) for name in _RECORDED_PACKAGES}
        self._update_info(version=records.VERSION, packages=packages, finished=None, **info)

    def sweep(self) -> None:
        """Removes the temporary files that a killed run left behind."""
        for pattern in _SCRATCH_PATTERNS:
            for path in list(self.path.glob(pattern)):
                remove(path)

    def history_until(self, position: Position, warm_steps: int) -> list[Json]:
        return [line for line in self.history if _position_of(line["phase"], line["step"], warm_steps) <= position]

    def roll_back(self, position: Position, warm_steps: int) -> None:
        """Drops the metrics and episodes that were recorded after `position`, since those steps will be done again."""
        self.history = self.history_until(position, warm_steps)
        write_lines(self.path / "metrics.jsonl", self.history)

        for file in records.episode_files(self.path):
            if _position_of(file.phase, file.step, warm_steps) > position:
                file.path.unlink()

    def log(self, phase: str, step: int, metrics: Json) -> Json:
        """Appends a line to metrics.jsonl and to `history`, and returns it."""
        line: Json = {"phase": phase, "step": step}
        for name, value in metrics.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[name] = None  # JSON has neither NaN nor infinity
            else:
                line[name] = value

        _append_line(self.path / "metrics.jsonl", line)
        self.history.append(line)
        return line

    def save_episodes(
        self, phase: str, step: int, groups: Sequence[Sequence[Episode]], advantages: Advantages | None = None
    ) -> None:
        """Writes the episodes of one training step or one evaluation."""
        lines = episodes.encode(groups, advantages, f"{phase}-{step}")
        write_lines(records.episode_file(self.path, phase, step), lines)

    def save_best(self, step: int, policy: "Policy", tokenizer: Any) -> None:
        """Saves the policy as that of the best evaluation, which was at `step`."""
        self._update_info(best=None)  # so that run.json never names another step than the folder holds
        self._save_model("best", policy, tokenizer)
        self._update_info(best=step)

    def restore_best(self, step: int | None, checkpoint: Path | None) -> None:
        """Makes best/ hold that step again, from its checkpoint: after a roll-back, or in a run of an older release."""
        if self.info.get("best") == step:
            return
        self._update_info(best=None)
        remove(self.path / "best")
        if checkpoint:
            with atomic(self.path / "best") as partial:
                shutil.copytree(checkpoint, partial, ignore=shutil.ignore_patterns("trainer"))
            self._update_info(best=step)

    def finish(self, step: int, policy: "Policy", tokenizer: Any, stopped_early: bool = False) -> None:
        """Saves the trained model, and marks the run as finished at `step`."""
        self._save_model("model", policy, tokenizer)
        self._update_info(finished=step, stopped_early=stopped_early)

    def _save_model(self, name: str, policy: "Policy", tokenizer: Any) -> None:
        with atomic(self.path / name) as partial:
            policy.save(partial)
            tokenizer.save_pretrained(partial)

    def close(self) -> None:
        """Releases the folder. A new run that failed before it recorded anything leaves only its logs."""
        has_results = self.resumed or self.history or (self.path / "model").exists()
        if sys.platform == "win32":
            self._lock.release()  # an open file can't be deleted there
        if not has_results:
            for name in _STARTUP_FILES:
                remove(self.path / name)
            for file in filter(Path.is_file, (self.path / name for name in _LOGS)):
                if file.stat().st_size:
                    log.info("The output is kept in %s.", file)
                else:
                    file.unlink()
            if not self._existed:
                with contextlib.suppress(OSError):
                    self.path.rmdir()
        self._lock.release()

    def _update_info(self, **info: Any) -> None:
        self.info.update(info)
        write_lines(self.path / "run.json", [self.info])


def _position_of(phase: str, step: int, warm_steps: int) -> Position:
    return Position(0, step) if phase == "warm_start" else Position(step, warm_steps)


@contextlib.contextmanager
def claiming(path: Path) -> Iterator[None]:
    """For the block that fills a new folder. Raises InputError if it is in use, also by a block under way."""
    require_unused(path)
    existed = path.exists()
    lock = _acquire_lock(path)
    try:
        require_unused(path)  # another process may have come and gone
        yield
    finally:
        lock.release()
        with contextlib.suppress(OSError):
            (path / ".lock").unlink()
            if not existed:
                path.rmdir()  # if it is empty


def require_unused(path: Path, advice: str = "", setting: str = "out") -> None:
    """Raises InputError, with `advice`, if `path` holds more than the logs of a run that failed to start."""
    if not path.exists():
        return
    if path.is_dir() and all(file.name in (".lock", *_LOGS) for file in path.iterdir()):
        return
    raise InputError(
        f"{setting}: {path} already exists and is not an empty folder. Choose another --{setting}{advice}."
    )


def default_path() -> Path:
    """runs/DATE-TIME, with a number added if that is taken."""
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path(stem)
    number = 0
    while path.exists():
        number += 1
        path = Path(f"{stem}-{number}")
    return path


def _acquire_lock(folder: Path) -> filelock.BaseFileLock:
    """Makes the folder and locks it until the lock is released, or the process ends in whatever way."""
    lock = filelock.FileLock(folder / ".lock", thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(_LOCK_SECONDS)
    except filelock.Timeout:
        raise InputError(f"out: another process is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"out: cannot start a run in {folder}: {error.strerror}") from None
    return lock


def _append_line(path: Path, line: Json) -> None:
    """Appends the whole line or, if the disk refuses, nothing."""
    unwritten = f"{strict_json.dumps(line)}\n".encode()
    with path.open("ab", buffering=0) as file:
        size_before = file.tell()
        try:
            while unwritten:
                written = file.write(unwritten)
                unwritten = unwritten[written:]
            os.fsync(file.fileno())  # a checkpoint must never be ahead of the record
        except OSError:
            file.truncate(size_before)
            raise
