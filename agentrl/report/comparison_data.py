"""The data of a comparison's page. assets/comparison.js reads it, and assets/tasks.js the part on tasks."""

import itertools
from collections.abc import Callable, Iterator, Sequence

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report.compared_run import DAMAGE, TRAINING_CURVES, ComparedRun
from agentrl.report.comparison import Comparison, Measure, RunGroup
from agentrl.report.comparison_views import differences_table, final_heading, headline, marks, results_table
from agentrl.report.conversations import conversation, pack
from agentrl.report.task_scores import TaskScore
from agentrl.runs.episodes import read_stored
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import episode_file

MAX_PACKED_CHARS = 20_000_000  # of all conversations in a file
MAX_EPISODES = 10_000  # in a file, which bounds the time that it takes to write
EPISODES_PER_PACK = 50

Evaluation = tuple[ComparedRun, int]  # a run, and the step
Pairs = dict[tuple[ComparedRun, ComparedRun], list[int] | str]  # the steps at which two are compared, or why none


def page_data(comparison: Comparison) -> Json:
    """All but the tasks, which a live page asks for."""
    measure = comparison.measure
    rows = [_row(row, measure) for row in comparison.rows]
    return {
        "metric": measure.metric,
        "isRate": measure.is_rate,
        "headline": headline(comparison),
        "results": results_table(comparison, settings_last=True)._asdict(),
        "differences": differences_table(comparison)._asdict() if comparison.differences else None,
        "rankedColumns": ["best"] if measure.at == "best" else [final_heading(measure), "so far"],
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


def _tasks(measure: Measure, pairs: Pairs) -> tuple[Json, dict[Evaluation, dict[str, TaskScore]]]:
    """The data on tasks, and the scores that it was made of. Where a part is missing, a text says why."""
    scores: dict[Evaluation, dict[str, TaskScore]] = {}
    evaluations: Json = {}
    for run, step in _evaluations_of(pairs, is_full=lambda: sum(map(len, scores.values())) >= MAX_EPISODES):
        try:
            scores[run, step] = run.task_scores(measure.metric, step)
        except InputError as error:
            evaluations[_name(run, step)] = str(error)
            continue
        # In a file, each also gets the number of its pack.
        cells = {key: [score.value, score.episode_id] for key, score in scores[run, step].items()}
        evaluations[_name(run, step)] = {"scores": cells, "packs": []}

    tasks = {key: [score.task_id, score.env, score.question] for own in scores.values() for key, score in own.items()}
    steps_by_pair = {f"{first.key} {second.key}": steps for (first, second), steps in pairs.items()}
    return {"pairs": steps_by_pair, "evaluations": evaluations, "tasks": tasks}, scores


def _evaluations_of(pairs: Pairs, is_full: Callable[[], bool]) -> Iterator[Evaluation]:
    """Each once. Those of the first run's pairs are always given, and so are all final ones."""
    seen = set()
    for pair, steps in pairs.items():
        if isinstance(steps, str):
            continue
        for evaluation in zip(pair, steps, strict=True):
            if evaluation not in seen and (pair[0] is next(iter(pairs))[0] or not is_full()):
                seen.add(evaluation)
                yield evaluation


def _name(run: ComparedRun, step: int) -> str:
    return f"{run.key} {step}"


def _add_conversations(evaluations: Json, scores: dict[Evaluation, dict[str, TaskScore]]) -> None:
    """As many as fit: first those of the tasks on which runs differ, and among them those of the best runs."""
    values: dict[str, set[float]] = {}
    for own in scores.values():
        for key, score in own.items():
            values.setdefault(key, set()).add(score.value)

    chars_left, count_left = MAX_PACKED_CHARS, MAX_EPISODES
    for differs, ((run, step), own) in itertools.product((True, False), scores.items()):
        keys = [key for key in own if (len(values[key]) > 1) == differs][:count_left]
        evaluation = evaluations[_name(run, step)]
        if not keys or chars_left <= 0 or isinstance(evaluation, str):
            continue
        try:
            for packed_keys, packed in _packs(run, step, {own[key].episode_id: key for key in keys}):
                for key in packed_keys:
                    evaluation["scores"][key].append(len(evaluation["packs"]))
                evaluation["packs"].append(packed)
                chars_left -= len(packed)
                count_left -= len(packed_keys)
                if chars_left <= 0:
                    break
        except DAMAGE:
            evaluations[_name(run, step)] = f"the episodes of {run.name} at step {step} can't be read"


def _packs(run: ComparedRun, step: int, keys: dict[str, str]) -> Iterator[tuple[list[str], str]]:
    """Each with the keys of its tasks. `keys` has those that are wanted, by the ids of their episodes."""
    wanted = (stored for stored in read_stored(episode_file(run.path, "eval", step)) if stored.id in keys)
    while part := list(itertools.islice(wanted, EPISODES_PER_PACK)):
        yield [keys[stored.id] for stored in part], pack(map(conversation, part))
