"""One run, as a comparison needs it. Reading never fails: a run that can't be compared says why."""

import functools
import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from agentrl.config.parsing import read_settings
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.run_search import is_run
from agentrl.report.task_scores import FileStamp, TaskScore, file_stamp, is_number, task_scores
from agentrl.runs.best import eval_rank, on_latest_tasks
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file, read_info, read_metrics, read_status
from agentrl.runs.resume import COMPARED_PACKAGES
from agentrl.system.files import strict_json

METRICS = ("accuracy", "answer_accuracy", "call_accuracy", "reward", "loss")  # by default, the first that most have
TOTALS = ("seconds", "tokens_sampled", "tokens_computed")
TRAINING_CURVES = ("reward", "success", "loss", "entropy")
# Settings that start like this change neither what is learned nor how it is measured.
IGNORED_PREFIXES = ("seed", "out", "resume", "debug", "show_sample", "track", "checkpoint.")
KEY_DIGITS = 8
CACHED_SETTINGS = 1024

# What reading a run's files can raise, if they hold other values than a run writes.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)

Moment = Literal["best", "final"]


@dataclass(frozen=True, eq=False)
class ComparedRun:
    name: str
    path: Path
    status: str  # that of `read_status`, or "failed to start", "deleted" or "damaged"
    problem: str | None = None  # why it can't be compared, if so
    key: str | None = None  # tells it from every other run, also from one that had its name or its folder
    started: str = ""
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted name
    digests: dict[str, str] = field(default_factory=dict)  # of the files that the settings name
    changes: list[Json] = field(default_factory=list)  # to what it learns, made when it was resumed
    history: list[Json] = field(default_factory=list)

    @functools.cached_property
    def step(self) -> int:
        """The last one that it has taken."""
        return max((line["step"] for line in self.history if line["phase"] == "train"), default=0)

    @property
    def has_finished(self) -> bool:
        return self.status in ("finished", "stopped early")

    @functools.cached_property
    def evaluations(self) -> dict[int, Json]:
        """By step, those on its latest held-out tasks."""
        return {line["step"]: line for line in on_latest_tasks(self.history) if line["phase"] == "eval"}

    def steps_with(self, metric: str) -> set[int]:
        return {step for step, line in self.evaluations.items() if line.get(metric) is not None}

    def final_step(self, metric: str) -> int | None:
        """None unless it has finished, and was measured at its end."""
        last = max(self.steps_with(metric), default=-1)
        return last if self.has_finished and last >= self.step else None

    def evaluation(self, metric: str, moment: Moment, until: int | None) -> Json:
        """The last or the best one up to that step, or else up to its end. Of equals, the best is that of best/."""
        lines = [self.evaluations[step] for step in sorted(self.steps_with(metric)) if until is None or step <= until]
        if moment == "best":
            lines.sort(key=lambda line: (gain(metric) * line[metric], eval_rank(line)))
        return lines[-1]

    def total(self, key: str, until: int | None) -> float:
        lines = [line for line in self.history if until is None or line["step"] <= until or _is_warm(line)]
        return sum(line.get(key) or 0 for line in lines)

    def task_scores(self, metric: str, step: int) -> dict[str, TaskScore]:
        """The metric on each task of that step's evaluation. Raises InputError, which says why there are none."""
        if step not in self.steps_with(metric):
            raise InputError(f"{self.name} has no held-out {metric} at step {step}")
        is_preference = metric == "accuracy" and "margin" in self.evaluations[step]  # DPO's, of recorded pairs
        if metric == "loss" or is_preference:
            raise InputError(f"the held-out {metric} is not stored for each task")
        path = episode_file(self.path, "eval", step)
        try:
            return task_scores(path, metric)
        except FileNotFoundError:
            raise InputError(f"{self.name} has no held-out episodes of step {step}") from None
        except DAMAGE:
            raise InputError(f"episodes/{path.name} of {self.name} is damaged") from None


def gain(metric: str) -> int:
    """1 if more is better, and otherwise -1."""
    return -1 if metric == "loss" else 1


def read_run(path: Path, name: str) -> ComparedRun:
    status = run_status(path)
    problems = {
        "starting": "it is starting",
        "failed to start": "it was stopped or has failed as it started",
        "deleted": "its folder holds no run any more",
    }
    if status in problems:
        return ComparedRun(name, path, status, problems[status])
    try:
        return _read_files(path, name, status)
    except InputError as error:
        problem = str(error)
    except DAMAGE as error:
        problem = f"the files in {path} are damaged ({type(error).__name__}: {error})"
    return ComparedRun(name, path, "damaged", printable(problem), run_key(path))


def run_status(path: Path) -> str:
    try:
        return read_status(path)
    except DAMAGE:
        if file_stamp(path / "run.json").modified:
            return "damaged"
        return "failed to start" if is_run(path) else "deleted"


def run_key(path: Path) -> str | None:
    """A digest of its place and its id, since a copy has the same id. None while run.json can't be read."""
    try:
        info = read_info(path)
    except DAMAGE:
        return None
    identity = ascii((os.path.realpath(path), info.get("id") or info.get("started")))  # the first format has no id
    return hashlib.sha256(identity.encode()).hexdigest()[:KEY_DIGITS]


def _read_files(path: Path, name: str, status: str) -> ComparedRun:
    info = read_info(path)
    history = read_metrics(path)
    for number, line in enumerate(history, 1):
        if not _is_sound(line):
            raise InputError(f"{path / 'metrics.jsonl'}:{number}: this line is damaged. Delete it to go on.")

    seed, settings = _read_settings(file_stamp(path / "config.yaml"))
    return ComparedRun(
        name,
        path,
        status,
        key=run_key(path),
        started=str(info.get("started", "")),
        seed=seed,
        settings=settings,
        digests={file: str(digest) for file, digest in info.get("digests", {}).items()},
        changes=_changes(info, history),
        history=history,
    )


@functools.lru_cache(maxsize=CACHED_SETTINGS)
def _read_settings(stamp: FileStamp) -> tuple[int, dict[str, Any]]:
    """The seed, and the settings that tell runs apart. Each key of a mapping is a setting."""
    stored = read_settings(stamp.path)
    settings: dict[str, Any] = {}
    for name, value in stored.items():
        if not name.startswith(IGNORED_PREFIXES):
            is_mapping = isinstance(value, dict)
            settings |= {f"{name}.{key}": item for key, item in value.items()} if is_mapping else {name: value}
    return int(stored["seed"]), strict_json.loads(strict_json.dumps(settings))  # which refuses what no run writes


def _changes(info: Json, history: list[Json]) -> list[Json]:
    """A run that only went on for longer, or that started over, equals one that had its last settings throughout."""
    has_warm_start = any(map(_is_warm, history))
    changes = []
    for change in info.get("changes", ()):
        name, step = change["name"], int(change["step"])
        is_harmless = name in ("steps", *COMPARED_PACKAGES) or name.startswith(IGNORED_PREFIXES)
        if not is_harmless and (step or has_warm_start):
            changes.append({"step": step, "name": name, "change": str(change["change"])})
    return changes


def _is_warm(line: Json) -> bool:
    return line["phase"] == "warm_start"


def _is_sound(line: Json) -> bool:
    """Whether all that a comparison computes with is a number."""
    if not isinstance(line["phase"], str) or type(line["step"]) is not int:
        return False
    values = (line.get(key) for key in (*METRICS, *TOTALS, *TRAINING_CURVES))
    if not all(value is None or is_number(value) for value in values):
        return False
    if line["phase"] == "eval":
        eval_rank(line)  # which raises for a line that lacks what it needs
    return True
