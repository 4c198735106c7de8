"""Compares runs: which settings differ, what each reached, and whether a difference is more than chance."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.compared_run import METRICS, TOTALS, ComparedRun, Moment, gain
from agentrl.training.evaluation.report import RATES
from agentrl.training.evaluation.statistics import mean_interval, means_interval, paired_test

SIGNIFICANCE = 0.05

At = Moment | int  # a number compares the runs as if each had ended at that step


@dataclass(frozen=True, eq=False)
class RunGroup:
    """The runs that differ only by seed. They are one row of the table."""

    runs: list[ComparedRun]
    settings: Json  # those that are not the same in all rows
    counted: list[ComparedRun]  # the runs that its figures are of
    until: int | None  # the step that its figures are of. None for each run's end.
    is_final: bool  # or else its figures are only those so far


@dataclass(frozen=True)
class Measure:
    """What runs are compared by."""

    metric: str
    at: At

    @property
    def moment(self) -> Moment:
        return "best" if self.at == "best" else "final"

    @property
    def is_rate(self) -> bool:
        return self.metric in RATES

    def row(self, runs: list[ComparedRun], settings: Json) -> RunGroup:
        """A seed that is behind the others is left out, or it would hold them all at its step."""
        if isinstance(self.at, int):
            counted = [run for run in runs if self.at in run.steps_with(self.metric)]
            return RunGroup(runs, settings, counted, self.at, is_final=bool(counted))
        finished = [run for run in runs if run.final_step(self.metric) is not None]
        if finished:
            return RunGroup(runs, settings, finished, None, is_final=True)

        begun = [run for run in runs if self.shared_step([run])]
        leaders = [run for run in begun if run.status == "running"] or begun
        step = self.shared_step(leaders) or max((self.shared_step([run]) or 0 for run in leaders), default=None)
        return RunGroup(
            runs, settings, [run for run in begun if step in run.steps_with(self.metric)], step, is_final=False
        )

    def shared_step(self, runs: Sequence[ComparedRun]) -> int | None:
        """The last step at which all were evaluated. Step 0 is none, since it says nothing of their training."""
        if not runs:
            return None
        return max(set.intersection(*(run.steps_with(self.metric) for run in runs)) - {0}, default=None)

    def meeting(self, rows: Sequence[RunGroup]) -> int | None:
        """The `until` at which rows can be compared. Raises InputError if there is none."""
        if all(row.is_final for row in rows):
            return rows[0].until
        for row in rows:
            if not row.counted:
                steps = f"at step {self.at}" if isinstance(self.at, int) else "after step 0"
                raise InputError(f"{row.runs[0].name} has no held-out {self.metric} {steps}")
        step = self.shared_step([run for row in rows for run in row.counted])
        if not step:
            raise InputError("they share no evaluated step after step 0")
        return step

    def step_of(self, run: ComparedRun, until: int | None) -> int:
        return run.evaluation(self.metric, self.moment, until)["step"]

    def results(self, row: RunGroup, moment: Moment, until: int | None) -> list[float]:
        """One for each seed."""
        return [
            fmean(run.evaluation(self.metric, moment, until)[self.metric] for run in repeats)
            for repeats in _by_seed(row.counted)
        ]


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    runs: list[ComparedRun]  # all, also those that can't be compared
    rows: list[RunGroup]  # the best first. Those that are not final follow the others.
    ranked_at: int | None  # the step by which the rows that are not final are ranked, if they share one
    differences: list[Json]  # of the first row from each other one

    @functools.cached_property
    def figures(self) -> list[Json]:
        """Those of each row."""
        return [_figures(row, self.measure) for row in self.rows]

    def to_json(self) -> Json:
        unread = [{"run": run.name, "status": run.status, "reason": run.problem} for run in self.runs if run.problem]
        return {
            "metric": self.measure.metric,
            "at": self.measure.at,
            "rows": self.figures,
            "differences": self.differences,
            "not_compared": unread,
        }


def choose_measure(runs: Sequence[ComparedRun], metric: str | None, at: At) -> Measure:
    """By default, the metric that most runs have."""
    return Measure(metric or max(METRICS, key=lambda name: sum(bool(run.steps_with(name)) for run in runs)), at)


def compare_runs(
    runs: Sequence[ComparedRun], metric: str | None = None, at: At = "final", with_tests: bool = True
) -> Comparison:
    """The tests take most of the time, since they read episodes."""
    measure = choose_measure(runs, metric, at)

    groups: list[tuple[Json, list[ComparedRun]]] = []
    for run, settings in _differing_settings([run for run in runs if not run.problem]).items():
        like = next((group for key, group in groups if (key, group[0].changes) == (settings, run.changes)), None)
        if like:
            like.append(run)
        else:
            groups.append((settings, [run]))
    rows = [measure.row(group, settings) for settings, group in groups]

    ranked_at = measure.shared_step([run for row in rows if not row.is_final for run in row.counted])

    def rank(row: RunGroup) -> tuple[bool, bool, int, float]:
        if not row.counted:
            return False, False, 0, 0
        until = row.until if row.is_final else ranked_at or row.until
        result = gain(measure.metric) * fmean(measure.results(row, measure.moment, until))
        return True, row.is_final, until or 0, result

    rows.sort(key=rank, reverse=True)
    differences = [_difference(rows[0], other, measure) for other in rows[1:] if with_tests]
    tested = [difference for difference in differences if difference["tasks"]]
    for difference in tested:
        difference |= _conclusion(difference, tests=len(tested))
    return Comparison(measure, list(runs), rows, ranked_at, differences)


def _figures(row: RunGroup, measure: Measure) -> Json:
    def result(moment: Moment, applies: bool) -> Json:
        counted = row.counted if applies else []
        values = measure.results(row, moment, row.until) if counted else []
        steps = {run: run.evaluation(measure.metric, moment, row.until)["step"] for run in counted}
        return {
            "mean": fmean(values) if values else None,
            "interval": mean_interval(values, are_rates=measure.is_rate),
            "steps": [steps.get(run) for run in row.runs],
        }

    figures: Json = {
        "runs": [run.name for run in row.runs],
        "seeds": [run.seed for run in row.runs],
        "statuses": [run.status for run in row.runs],
        "unfinished": [run.name for run in row.runs if not run.has_finished],
        "left_out": [run.name for run in row.runs if run not in row.counted],
        "settings": row.settings,
        "changes": row.runs[0].changes,
        "best": result("best", applies=True),
        "final": result("final", applies=row.is_final),
        "so_far": result("final", applies=not row.is_final),
    }
    until = row.until if row.is_final else None
    return figures | {key: fmean(run.total(key, until) for run in row.counted or row.runs) for key in TOTALS}


def _differing_settings(runs: Sequence[ComparedRun]) -> dict[ComparedRun, Json]:
    """For each run, its values of the settings that are not the same in all. An edited file counts as one."""
    values = {run: dict(run.settings) for run in runs}
    files = dict.fromkeys(itertools.chain.from_iterable(run.digests for run in runs))
    edited = [file for file in files if len({run.digests[file] for run in runs if file in run.digests}) > 1]
    file_names = Counter(Path(file).name for file in edited)
    for file in edited:
        label = Path(file).name if file_names[Path(file).name] == 1 else file
        for run in runs:
            values[run][f"content of {label}"] = run.digests.get(file)

    names = dict.fromkeys(itertools.chain.from_iterable(values.values()))
    differing = [name for name in names if any(values[run].get(name) != values[runs[0]].get(name) for run in runs)]
    return {run: {name: values[run].get(name) for name in differing} for run in runs}


def _by_seed(runs: Iterable[ComparedRun]) -> list[list[ComparedRun]]:
    """Repeats of a seed are no more evidence, so they count as their mean."""
    by_seed: dict[int, list[ComparedRun]] = {}
    for run in runs:
        by_seed.setdefault(run.seed, []).append(run)
    return list(by_seed.values())


def _means_by_task(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    by_task: dict[str, list[float]] = {}
    for key, value in itertools.chain.from_iterable(part.items() for part in scores):
        by_task.setdefault(key, []).append(value)
    return {key: fmean(values) for key, values in by_task.items()}


def _seed_scores(row: RunGroup, measure: Measure, until: int | None) -> list[dict[str, float]]:
    """For each seed, its score on each task."""

    def values(run: ComparedRun) -> dict[str, float]:
        scores = run.task_scores(measure.metric, measure.step_of(run, until))
        return {key: score.value for key, score in scores.items()}

    return [_means_by_task(map(values, repeats)) for repeats in _by_seed(row.counted)]


def _difference(first: RunGroup, second: RunGroup, measure: Measure) -> Json:
    """The figures of the test, or else the reason that there is none."""
    result: Json = {"first": [run.name for run in first.runs], "second": [run.name for run in second.runs]}
    untested: Json = result | {"tasks": 0, "told_apart": None}
    try:
        until = measure.meeting([first, second])
    except InputError as error:
        may_come = any(run.status == "running" for run in first.runs + second.runs)
        return untested | {"verdict": f"not {'yet ' * may_come}tested: {error}"}
    try:
        seeds = [_seed_scores(row, measure, until) for row in (first, second)]
    except InputError as error:
        return untested | {"verdict": f"not tested: {error}"}

    ours, theirs = map(_means_by_task, seeds)
    shared = [key for key in ours if key in theirs]
    if not shared:
        return untested | {"verdict": "not tested: no held-out task was played by both"}

    def seed_means(row_seeds: list[dict[str, float]]) -> list[float]:
        played = ([scores[key] for key in shared if key in scores] for scores in row_seeds)
        return [fmean(values) for values in played if values]

    return result | {
        "final": first.is_final and second.is_final,
        "until": until,
        "steps": [sorted({measure.step_of(run, until) for run in row.counted}) for row in (first, second)],
        "tasks": len(shared),
        **paired_test([ours[key] for key in shared], [theirs[key] for key in shared], measure.is_rate),
        "seed_interval": means_interval(seed_means(seeds[0]), seed_means(seeds[1]), measure.is_rate),
    }


def differs_on_tasks(test: Mapping[str, Any], tests: int = 1) -> bool:
    """Whether a `paired_test`, as one of so many `tests`, shows a difference."""
    agrees_in_sign = (test["better"] - test["worse"]) * test["difference"] > 0
    return test["p_value"] < SIGNIFICANCE / tests and agrees_in_sign  # Bonferroni's correction


def _conclusion(test: Json, tests: int) -> Json:
    """Two things can be chance: which tasks were held out, and the seed. A difference must stand against both."""
    differs = differs_on_tasks(test, tests)
    over_seeds = test["seed_interval"]
    told_apart = differs and all(bound * test["difference"] > 0 for bound in over_seeds or ())

    winner = "the first is better" if test["difference"] > 0 else "the second is better"
    if told_apart:
        verdict = winner if over_seeds else f"{winner}, but each has only one seed"
    elif differs:
        verdict = "can't be told apart: the seeds vary too much"
    else:
        verdict = "can't be told apart"
    when = "" if test["final"] else f"so far, at step {test['until']}: "
    return {"told_apart": told_apart, "verdict": when + verdict}
