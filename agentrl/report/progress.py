"""What a run has learned, what went wrong in it, and what to try next. assets/progress.js shows it."""

import re
from collections.abc import Sequence
from pathlib import Path

from agentrl.episode import Json
from agentrl.report.compared_run import DAMAGE, METRICS, gain, read_run
from agentrl.report.comparison import differs_on_tasks
from agentrl.report.task_scores import TaskScore, task_scores
from agentrl.runs.best import comparable_evals, eval_rank, on_latest_tasks
from agentrl.runs.monitor import health
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file
from agentrl.training.evaluation.report import RATES
from agentrl.training.evaluation.statistics import paired_test

SOLVED_ACCURACY = 0.95
RESUME = "agentrl train --resume --out RUN"  # without the path, since reports are passed on

_WARNING = re.compile(r"Step (?P<step>\d+): (?P<text>.*)", re.DOTALL)
_FIGURE = re.compile(r"[-+]?\d[\d.]*(?:e[-+]?\d+)?|\bnan\b")


def learning(run: Path, history: Sequence[Json]) -> Json | None:
    """The first evaluation against the latest one on the same tasks. None if there is none.

    Where both played episodes, it has a `test` of their difference, and each of the `tasks` that they share.
    """
    evals = [line for line in on_latest_tasks(history) if line["phase"] == "eval"]
    if not evals:
        return None
    ends = [evals[0], evals[-1]] if len(evals) > 1 else evals
    metric = next((metric for metric in METRICS if all(line.get(metric) is not None for line in ends)), None)
    if metric is None:
        return None

    result = {
        "metric": metric,
        "isRate": metric in RATES,
        "steps": [line["step"] for line in ends],
        "values": [line[metric] for line in ends],
        "verdict": "untested",
        "tasks": [],
    }
    if len(ends) == 1 or metric == "loss":
        return result

    before, after = (_stored_scores(run, line["step"], metric) for line in ends)
    pairs = [(before[key], after[key]) for key in before if key in after]
    if not pairs:
        return result
    test = paired_test([last.value for _, last in pairs], [first.value for first, _ in pairs], metric in RATES)

    verdict = "unclear"
    if differs_on_tasks(test):
        verdict = "better" if test["difference"] > 0 else "worse"
    return result | {
        "verdict": verdict,
        "test": test | {"tasks": len(pairs)},
        "tasks": [_task(*pair) for pair in pairs],
    }


def _stored_scores(run: Path, step: int, metric: str) -> dict[str, TaskScore]:
    """None are stored of an evaluation on recorded replies. A damaged file is reported where its episodes are read."""
    try:
        return task_scores(episode_file(run, "eval", step), metric)
    except DAMAGE:
        return {}


def _task(before: TaskScore, after: TaskScore) -> Json:
    return {
        "id": printable(after.task_id),
        "env": printable(after.env),
        "question": printable(after.question),
        "episodes": [before.episode_id, after.episode_id],
        "values": [before.value, after.value],
    }


def grouped_warnings(history: Sequence[Json], half_precision: bool) -> list[Json]:
    """Warnings that differ only in their figures are one, with all its steps and its latest text."""
    by_kind: dict[str, Json] = {}
    for warning in health.all_warnings(history, half_precision):
        match = _WARNING.fullmatch(warning)
        assert match
        kind = _FIGURE.sub("", match["text"])
        steps = by_kind.pop(kind, {}).get("steps", [])
        steps.append(int(match["step"]))
        by_kind[kind] = {"steps": steps, "text": match["text"]}
    return list(by_kind.values())


def next_steps(run: Path, status: str, history: Sequence[Json], learned: Json | None, has_warnings: bool) -> list[str]:
    """Advice, the most pressing first. Commands and flags stand in backquotes."""
    if status == "starting":
        return []

    advice = []
    if has_warnings:
        advice.append("Begin with the warnings. Most name their likely cause, and the flag that mends it.")
    if status == "unfinished":
        advice.append(f"See why it stopped, and go on with `{RESUME}`.")
    if learned is None:
        if status != "running":
            advice.append("To see whether it learns, evaluate it on held-out tasks: `--eval.data` or `--eval.split`.")
        return advice

    metric, latest, step = learned["metric"], learned["values"][-1], learned["steps"][-1]
    best = max(comparable_evals(history), key=eval_rank)
    is_past_best = best.get(metric) is not None and gain(metric) * (best[metric] - latest) > 0
    if is_past_best and (run / "best").is_dir():
        advice.append(f"Step {best['step']} scored best, with {best[metric]:.3g}. Its model is in `best/`.")

    if learned["verdict"] == "worse":
        advice.append("Read the tasks that got worse. If its replies have broken down, lower `--optim.target_kl`.")
    elif learned["isRate"] and latest >= SOLVED_ACCURACY:
        advice.append("These held-out tasks are all but solved. To see a further gain, take harder ones.")
    elif status == "running":
        if len(learned["steps"]) == 1:  # or else the next evaluations may yet tell
            advice += _when_evaluated(run, after=step)
    elif learned["verdict"] == "unclear":
        advice.append("A small gain needs more steps, or more held-out tasks, before it stands out from chance.")
    elif learned["verdict"] == "better" and status == "finished" and not is_past_best:
        advice.append(f"No evaluation beat the last, so more steps may help: `{RESUME} --steps {2 * step}`.")
    if learned["verdict"] == "better" and status != "running":
        advice.append("This is one seed. Before you rely on the gain's size, repeat it with another `--seed`.")
    return advice


def _when_evaluated(run: Path, after: int) -> list[str]:
    settings = read_run(run, run.name).settings
    every, steps = settings.get("eval.every"), settings.get("steps")
    if not (isinstance(every, int) and isinstance(steps, int) and every > 0 and steps > after):
        return []
    step = min(steps, after - after % every + every)
    return [f"Wait for the next evaluation, at step {step} of {steps}. `--eval.every` sets how often they come."]
