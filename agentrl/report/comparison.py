"""Compares runs: which settings differ, what each reached, and whether a difference is more than chance."""

import functools
import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, NamedTuple

from agentrl.config.config import all_settings
from agentrl.config.parsing import parse_config
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.index import last_question
from agentrl.runs.best import eval_rank, on_latest_tasks
from agentrl.runs.episodes import read_stored
from agentrl.runs.records import episode_file, read_info, read_metrics, read_status
from agentrl.system.files import strict_json
from agentrl.training.evaluation.report import RATES, sample_value
from agentrl.training.evaluation.statistics import mean_interval, means_differ, paired_test
from agentrl.training.evaluation.verdicts import fingerprint, verdict

METRICS = ("accuracy", "answer_accuracy", "call_accuracy", "reward", "loss")  # by default, the first that all have
SIGNIFICANCE = 0.05
# Settings that start like this change neither what is learned nor how it is measured.
IGNORED_PREFIXES = ("seed", "out", "resume", "debug", "show_sample", "track", "checkpoint.")

Moment = Literal["best", "final"]


class TaskScore(NamedTuple):
    task_id: str
    question: str
    episode_id: str
    value: float


@dataclass(frozen=True, eq=False)
class ComparedRun:
    name: str
    path: Path
    status: str
    seed: int
    settings: dict[str, Any]  # by dotted name
    digests: dict[str, str]  # of the files that the settings name
    history: list[Json]

    def evaluation(self, metric: str, moment: Moment) -> Json | None:
        """That line of the history. Among equally good ones, the best is chosen as that of best/ is."""
        lines = [line for line in on_latest_tasks(self.history) if line["phase"] == "eval"]
        lines = [line for line in lines if line.get(metric) is not None]
        if moment == "best":
            lines.sort(key=lambda line: (_gain(metric) * line[metric], eval_rank(line)))
        return lines[-1] if lines else None

    def total(self, key: str) -> float:
        return sum(line.get(key) or 0 for line in self.history)

    def task_scores(self, metric: str, moment: Moment) -> dict[str, TaskScore]:
        """The metric on each held-out task, by the task's id and content. Empty where no episodes were played."""
        line = self.evaluation(metric, moment)
        path = episode_file(self.path, "eval", line["step"]) if line else None
        if not line or not path or not path.is_file() or metric == "loss":
            return {}
        return _task_scores(path, path.stat().st_mtime_ns, metric)


@functools.lru_cache(maxsize=64)  # `watch` compares again at every step
def _task_scores(path: Path, modified: int, metric: str) -> dict[str, TaskScore]:
    scores = {}
    for stored in read_stored(path):
        task = stored.episode.task
        value = sample_value(metric, task, verdict(stored.episode))
        if value is not None:
            key = f"{task.env}/{task.id}/{fingerprint(task)}"
            scores[key] = TaskScore(task.id, last_question(task.messages), stored.id, float(value))
    return scores


@dataclass(frozen=True)
class Comparison:
    metric: str
    moment: Moment  # of the evaluations that are ranked and tested
    runs: list[ComparedRun]  # as they were given
    rows: list[Json]  # one for each set of runs that differ only by seed, the best first
    differences: list[Json]  # of the first row from each other one

    def to_json(self) -> Json:
        return {"metric": self.metric, "at": self.moment, "rows": self.rows, "differences": self.differences}


def compare_runs(paths: Sequence[Path], metric: str | None = None, moment: Moment = "final") -> Comparison:
    runs = [_read_run(path, name) for path, name in zip(paths, _short_names(paths), strict=True)]
    metric = _choose_metric(runs, metric)
    differing = _differing_settings(runs)

    by_settings: dict[str, list[ComparedRun]] = {}
    for run in runs:
        by_settings.setdefault(strict_json.dumps(differing[run]), []).append(run)

    def rank(group: Sequence[ComparedRun]) -> float:
        values = _results(group, metric, moment)
        return _gain(metric) * fmean(values) if values else float("-inf")

    groups = sorted(by_settings.values(), key=rank, reverse=True)
    rows = [_row(group, differing[group[0]], metric) for group in groups]
    differences = [_difference(groups[0], other, metric, moment, tests=len(groups) - 1) for other in groups[1:]]
    return Comparison(metric, moment, runs, rows, differences)


def _read_run(path: Path, name: str) -> ComparedRun:
    digests = read_info(path).get("digests", {})
    config = parse_config([], base=path / "config.yaml")  # which gives an older run the settings that it lacks
    settings: dict[str, Any] = {}
    for setting in all_settings(config):
        if setting.name.startswith(IGNORED_PREFIXES):
            continue
        if setting.is_mapping:
            settings |= {f"{setting.name}.{key}": value for key, value in setting.value.items()}
        else:
            settings[setting.name] = config.as_recipe()[setting.name] if setting.entry_class else setting.value
    return ComparedRun(name, path, read_status(path), config.seed, settings, digests, read_metrics(path))


def _short_names(paths: Sequence[Path]) -> list[str]:
    """Each path without the folders that all share."""
    full_paths = [path.resolve() for path in paths]
    if len(set(full_paths)) < len(paths):
        raise InputError("a run is named twice")
    if not paths:
        return []
    shared = os.path.commonpath([path.parent for path in full_paths])
    return [path.relative_to(shared).as_posix() for path in full_paths]


def _gain(metric: str) -> int:
    return -1 if metric == "loss" else 1


def _choose_metric(runs: Sequence[ComparedRun], wanted: str | None) -> str:
    """The one that most runs have."""
    counts = {metric: sum(bool(run.evaluation(metric, "final")) for run in runs) for metric in METRICS}
    if wanted and not counts[wanted]:
        known = ", ".join(metric for metric in METRICS if counts[metric]) or "no evaluations"
        raise InputError(f"metric: no run has a held-out {wanted}. They have {known}.")
    return wanted or max(METRICS, key=lambda metric: counts[metric])


def _differing_settings(runs: Sequence[ComparedRun]) -> dict[ComparedRun, Json]:
    """For each run, its values of the settings that are not the same in all. An edited file counts as one."""
    values = {run: dict(run.settings) for run in runs}
    for file in dict.fromkeys(itertools.chain.from_iterable(run.digests for run in runs)):
        if len({run.digests[file] for run in runs if file in run.digests}) > 1:
            for run in runs:
                values[run][f"content of {Path(file).name}"] = run.digests.get(file)

    names = dict.fromkeys(itertools.chain.from_iterable(values.values()))
    differing = [name for name in names if any(values[run].get(name) != values[runs[0]].get(name) for run in runs)]
    return {run: {name: values[run].get(name) for name in differing} for run in runs}


def _results(group: Sequence[ComparedRun], metric: str, moment: Moment) -> list[float]:
    """One for each seed that has an evaluation. Repeats of a seed are no more evidence, so they count as their mean."""
    by_seed: dict[int, list[float]] = {}
    for run in group:
        line = run.evaluation(metric, moment)
        if line:
            by_seed.setdefault(run.seed, []).append(line[metric])
    return [fmean(values) for values in by_seed.values()]


def _row(group: Sequence[ComparedRun], settings: Json, metric: str) -> Json:
    row: Json = {
        "runs": [run.name for run in group],
        "seeds": [run.seed for run in group],
        "unfinished": [run.name for run in group if run.status not in ("finished", "stopped early")],
        "settings": settings,
    }
    moments: tuple[Moment, ...] = ("best", "final")
    for moment in moments:
        values = _results(group, metric, moment)
        lines = [run.evaluation(metric, moment) for run in group]
        row[moment] = {
            "mean": fmean(values) if values else None,
            "interval": mean_interval(values, are_rates=metric in RATES),
            "steps": [line and line["step"] for line in lines],
        }
    for key in ("seconds", "tokens_sampled", "tokens_computed"):
        row[key] = fmean(run.total(key) for run in group)
    return row


def _mean_task_scores(group: Sequence[ComparedRun], metric: str, moment: Moment) -> dict[str, float]:
    by_task: dict[str, list[float]] = {}
    for run in group:
        for key, score in run.task_scores(metric, moment).items():
            by_task.setdefault(key, []).append(score.value)
    return {key: fmean(values) for key, values in by_task.items()}


def _difference(
    first: Sequence[ComparedRun], second: Sequence[ComparedRun], metric: str, moment: Moment, tests: int
) -> Json:
    """Two things can be chance: which tasks were held out, and the seed. A difference must stand against both."""
    result: Json = {"first": [run.name for run in first], "second": [run.name for run in second]}
    ours = _mean_task_scores(first, metric, moment)
    theirs = _mean_task_scores(second, metric, moment)
    shared = [key for key in ours if key in theirs]
    if not shared:
        return result | {"tasks": 0, "told_apart": None, "verdict": "not tested: no held-out task was played by both"}

    test = paired_test([ours[key] for key in shared], [theirs[key] for key in shared], are_rates=metric in RATES)
    differs_on_tasks = test["p_value"] < SIGNIFICANCE / tests  # Bonferroni's correction
    agrees_in_sign = (test["better"] - test["worse"]) * test["difference"] > 0
    differs_across_seeds = means_differ(_results(first, metric, moment), _results(second, metric, moment))
    winner = "the first is better" if test["difference"] > 0 else "the second is better"

    told_apart = differs_on_tasks and agrees_in_sign and differs_across_seeds is not False
    if told_apart:
        conclusion = winner if differs_across_seeds else f"{winner}, but each has only one seed"
    elif differs_on_tasks and agrees_in_sign:
        conclusion = "can't be told apart: the seeds vary too much"
    else:
        conclusion = "can't be told apart"
    return result | {"tasks": len(shared), **test, "told_apart": told_apart, "verdict": conclusion}
