"""The data of a comparison's page. assets/comparison.js reads it, and assets/tasks.js the part on tasks."""

import itertools
from collections.abc import Iterable, Sequence

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.compared_run import TRAINING_CURVES, ComparedRun
from agentrl.report.comparison import Comparison, Measure, RunGroup
from agentrl.report.comparison_views import differences_table, marks, number_format, results_table
from agentrl.report.conversations import conversation, pack
from agentrl.report.task_scores import TaskScore
from agentrl.runs.episodes import read_stored
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file

MAX_PACKED_CHARS = 20_000_000  # of all conversations in a file
MAX_CONVERSATIONS = 20_000  # which bounds the time that it takes to write one

Evaluation = tuple[ComparedRun, int]  # a run, and the step


def page_data(comparison: Comparison) -> Json:
    """All but the tasks, which a live page asks for."""
    measure = comparison.measure
    rows = [_row(row, measure) for row in comparison.rows]
    return {
        "metric": measure.metric,
        "isRate": measure.is_rate,
        "headline": _headline(comparison),
        "results": results_table(comparison)._asdict(),
        "differences": differences_table(comparison)._asdict() if comparison.differences else None,
        "toldApart": [test["told_apart"] for test in comparison.differences],
        "rows": rows,
        "unread": [_run(run, [run.status]) for run in comparison.runs if run.problem],
    }


def file_data(comparison: Comparison) -> Json:
    """For a page that must do without a server, and so holds the tasks of every pair, and their episodes."""
    runs = [run for row in comparison.rows for run in row.runs]
    pairs = {
        (first, second): _steps(comparison.measure, first, second) for first, second in itertools.combinations(runs, 2)
    }
    data, scores = _tasks(comparison.measure, pairs)
    _add_conversations(data["evaluations"], scores)
    return page_data(comparison) | data


def pair_data(measure: Measure, first: ComparedRun, second: ComparedRun, steps: Sequence[int]) -> Json:
    """The tasks of two runs at these steps, or else at those at which the two are compared."""
    return _tasks(measure, {(first, second): list(steps) or _steps(measure, first, second)})[0]


def _headline(comparison: Comparison) -> str:
    measure = comparison.measure
    if not comparison.rows or not comparison.rows[0].counted:
        when = f"at step {measure.at}" if isinstance(measure.at, int) else "after step 0"
        return f"No run has a held-out {measure.metric} {when}." if comparison.runs else ""

    first = comparison.rows[0]
    until = first.until if first.is_final else comparison.ranked_at or first.until
    results = measure.results(first, measure.moment, until)
    value = format(sum(results) / len(results), number_format(measure))
    if len(results) > 1:
        value += f", as the mean of {len(results)} seeds"
    kind = "best" if measure.moment == "best" else "final" if until is None else ""
    when = "" if until is None else f"{'up to' if kind else 'at'} step {until}"
    figure = " ".join(filter(None, [kind, "held-out", measure.metric, when]))
    sentences = [f"{', '.join(run.name for run in first.counted)}: the {figure} is {value}."]

    tests = comparison.differences
    outcomes = {
        "Clearly better than": [test for test in tests if test["told_apart"] and _is_ahead(test)],
        "Clearly worse than": [test for test in tests if test["told_apart"] and not _is_ahead(test)],
        "Not told apart from": [test for test in tests if test["told_apart"] is False],
        "Not tested against": [test for test in tests if test["told_apart"] is None],
    }
    for words, own in outcomes.items():
        if own:
            others = "the other row" if len(tests) == 1 else f"{len(own)} of the {len(tests)} other rows"
            caveats = [" so far"] * any(test.get("final") is False for test in own)
            caveats += [", with only one seed each"] * any(
                test["told_apart"] and not test["seed_interval"] for test in own
            )
            sentences.append(f"{words} {others}{''.join(caveats)}.")
    return " ".join(sentences)


def _is_ahead(test: Json) -> bool:
    return bool(test["difference"] > 0)


def _row(row: RunGroup, measure: Measure) -> Json:
    runs = []
    for run in row.runs:
        curves = {f"train {key}": _curve(run, "train", key) for key in TRAINING_CURVES}
        curves[f"eval {measure.metric}"] = _curve(run, "eval", measure.metric)
        runs.append(_run(run, marks(run, row)) | {"curves": curves, "isCounted": run in row.counted})
    results = measure.results(row, measure.moment, row.until)
    return {"runs": runs, "isFinal": row.is_final, "results": results}


def _run(run: ComparedRun, own_marks: list[str]) -> Json:
    shown = {"name": run.name, "key": run.key, "status": run.status, "started": printable(run.started)}
    return shown | {"step": run.step, "marks": own_marks}


def _curve(run: ComparedRun, phase: str, key: str) -> list[list[float]]:
    """The steps, and their values."""
    lines = [line for line in run.history if line["phase"] == phase and line.get(key) is not None]
    return [[line["step"] for line in lines], [line[key] for line in lines]]


def _steps(measure: Measure, first: ComparedRun, second: ComparedRun) -> list[int] | str:
    """Those of the two evaluations that are compared, or why there are none."""
    try:
        until = measure.meeting([measure.row([first], {}), measure.row([second], {})])
    except InputError as error:
        return str(error)
    return [measure.step_of(run, until) for run in (first, second)]


def _tasks(
    measure: Measure, pairs: dict[tuple[ComparedRun, ComparedRun], list[int] | str]
) -> tuple[Json, dict[Evaluation, dict[str, TaskScore]]]:
    """The data on tasks, and the scores that it was made of. Where a part is missing, a text says why."""
    wanted = (zip(pair, steps, strict=True) for pair, steps in pairs.items() if not isinstance(steps, str))
    scores = {}
    evaluations: Json = {}
    tasks = {}
    for run, step in dict.fromkeys(itertools.chain.from_iterable(wanted)):
        try:
            scores[run, step] = run.task_scores(measure.metric, step)
        except InputError as error:
            evaluations[_name(run, step)] = str(error)
            continue
        own = scores[run, step].items()
        evaluations[_name(run, step)] = {"scores": {key: [score.value, score.episode_id] for key, score in own}}
        for key, score in own:
            if key not in tasks:
                tasks[key] = [printable(text) for text in (score.task_id, score.env, score.question)]
    steps_by_pair = {f"{first.key} {second.key}": steps for (first, second), steps in pairs.items()}
    return {"pairs": steps_by_pair, "evaluations": evaluations, "tasks": tasks}, scores


def _name(run: ComparedRun, step: int) -> str:
    return f"{run.key} {step}"


def _add_conversations(evaluations: Json, scores: dict[Evaluation, dict[str, TaskScore]]) -> None:
    """As many as fit: first those of the tasks on which runs differ, and among them those of the best runs."""
    values: dict[str, set[float]] = {}
    for own in scores.values():
        for key, score in own.items():
            values.setdefault(key, set()).add(score.value)

    chars_left, count_left = MAX_PACKED_CHARS, MAX_CONVERSATIONS
    for differs, ((run, step), own) in itertools.product((True, False), scores.items()):
        ids = [score.episode_id for key, score in own.items() if (len(values[key]) > 1) == differs][:count_left]
        if not ids or chars_left <= 0:
            continue
        packed = _packed(run, step, ids)
        evaluations[_name(run, step)].setdefault("packs", []).append(packed)
        chars_left -= len(packed)
        count_left -= len(ids)


def _packed(run: ComparedRun, step: int, episode_ids: Iterable[str]) -> str:
    wanted = set(episode_ids)
    stored = read_stored(episode_file(run.path, "eval", step))
    return pack(conversation(episode) for episode in stored if episode.id in wanted)
