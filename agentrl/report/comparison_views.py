"""A comparison of runs as tables and notes, which the terminal and the page both show."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from agentrl.episode import Json
from agentrl.model.tree.trie import common_prefix
from agentrl.report.compared_run import ComparedRun
from agentrl.report.comparison import SIGNIFICANCE, Comparison, Measure, RunGroup
from agentrl.report.index import shortened
from agentrl.runs.best import AGAIN
from agentrl.runs.monitor.durations import format_duration
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.evaluation.tables import format_interval, format_number, format_table

MAX_VALUE_CHARS = 40  # of a setting, unless it takes more to tell two apart
CONTEXT_CHARS = 10  # before the place where two long values part
MAX_CHANGE_CHARS = 200


class TextTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def format_comparison(comparison: Comparison) -> str:
    tables = [results_table(comparison), *([differences_table(comparison)] if comparison.differences else [])]
    return "\n\n".join("\n".join([title, format_table(header, rows), *notes]) for title, header, rows, notes in tables)


def results_table(comparison: Comparison, settings_last: bool = False) -> TextTable:
    """Where lines don't wrap, many settings would push the results out of sight unless they come last."""
    measure, figures = comparison.measure, comparison.figures
    spec = _number_format(measure)
    names = figures[0]["settings"] if figures else {}

    def so_far(row: RunGroup, result: Json) -> str:
        return "" if result["mean"] is None else f"{result['mean']:{spec}} at step {row.until}"

    def ranked(row: Json) -> Json:
        return row["so_far"] if measure.moment == "final" and row["final"]["mean"] is None else row[measure.moment]

    runs = ("runs", [", ".join(_label(run, row) for run in row.runs) for row in comparison.rows])
    settings = [(_one_line(name), _setting_cells(name, comparison.rows)) for name in names]
    columns = [
        ("best", [format_number(row["best"]["mean"], spec) for row in figures]),
        ("at step", [", ".join(format_number(step, "d") for step in row["best"]["steps"]) for row in figures]),
        (final_heading(measure), [format_number(row["final"]["mean"], spec) for row in figures]),
    ]
    if any(row["so_far"]["mean"] is not None for row in figures):
        pairs = zip(comparison.rows, figures, strict=True)
        columns.append(("so far", [so_far(row, own["so_far"]) for row, own in pairs]))
    columns += [
        ("95% over seeds", [format_interval(ranked(row)["interval"], spec) for row in figures]),
        ("time", [format_duration(row["seconds"]) for row in figures]),
        ("sampled", [f"{row['tokens_sampled']:,.0f}" for row in figures]),
        ("trained", [f"{row['tokens_computed']:,.0f}" for row in figures]),
    ]
    columns = [runs, *columns, *settings] if settings_last else [runs, *settings, *columns]

    by = f"that at step {measure.at}" if isinstance(measure.at, int) else f"the {measure.at} one"
    title = f"Held-out {measure.metric}, ranked by {by}. Time and tokens are those of one run."
    rows = [list(cells) for cells in zip(*(cells for _, cells in columns), strict=True)]
    return TextTable(title, [name for name, _ in columns], rows, [_one_line(note) for note in _notes(comparison)])


def differences_table(comparison: Comparison) -> TextTable:
    spec = f"+{_number_format(comparison.measure)}"
    header = ["second", "at step", "tasks", "difference", "95% over tasks", "95% over seeds"]
    header += ["better", "worse", "p", "verdict"]
    rows = []
    for other, test in zip(comparison.rows[1:], comparison.differences, strict=True):
        steps = [", ".join(map(str, own)) for own in test.get("steps", ())]
        rows.append(
            [
                _names(other),
                " against ".join(dict.fromkeys(steps)) or "-",
                str(test["tasks"]),
                format_number(test.get("difference"), spec),
                format_interval(test.get("interval"), spec),
                format_interval(test.get("seed_interval"), spec),
                format_number(test.get("better"), "d"),
                format_number(test.get("worse"), "d"),
                format_number(test.get("p_value"), ".2g"),
                _one_line(test["verdict"]),
            ]
        )

    notes = []
    tests = sum(bool(test["tasks"]) for test in comparison.differences)
    if tests:
        notes.append(
            "The interval over tasks and p ignore how seeds vary. To tell two rows apart, p must be under "
            f"{SIGNIFICANCE / tests:.2g}, and any interval over seeds must exclude 0."
        )
    first = _names(comparison.rows[0])
    return TextTable(f"The first ({first}) against each other, on the same tasks", header, rows, notes)


def headline(comparison: Comparison) -> str:
    """What the tables come to."""
    measure = comparison.measure
    if not comparison.rows or not comparison.rows[0].counted:
        when = f"at step {measure.at}" if isinstance(measure.at, int) else "after step 0"
        return f"No run has a held-out {measure.metric} {when}."

    first = comparison.rows[0]
    until = first.until if first.is_final else comparison.ranked_at or first.until
    results = measure.results(first, measure.moment, until)
    if until is None:
        figure = f"The {measure.moment} held-out {measure.metric}"
    elif measure.moment == "best":
        figure = f"The best held-out {measure.metric} up to step {until}"
    else:
        figure = f"The held-out {measure.metric} at step {until}"
    value = f"{fmean(results):{_number_format(measure)}}"
    value += f", as the mean of {len(results)} seeds" if len(results) > 1 else ""
    lead = f"First: {_names(first)}. " if len(comparison.rows) > 1 else ""
    return " ".join([f"{lead}{figure} is {value}.", *_test_summary(comparison)])


def final_heading(measure: Measure) -> str:
    return f"step {measure.at}" if isinstance(measure.at, int) else "final"


def marks(run: ComparedRun, row: RunGroup) -> list[str]:
    """What sets it apart from a run that went from its start to its end."""
    found = [] if run.has_finished else [run.status]
    return found + ["changed"] * bool(run.changes) + ["left out"] * bool(row.counted and run not in row.counted)


def _test_summary(comparison: Comparison) -> Iterator[str]:
    def outcome(test: Json) -> tuple[str, str]:
        if test["told_apart"] is None:
            return "Not tested against", ""
        when = "" if test["final"] else " so far"
        if not test["told_apart"]:
            return "Not told apart from", when
        caveat = "" if test["seed_interval"] else ", with only one seed each"
        return "Better than" if test["difference"] > 0 else "Worse than", when + caveat

    rows_by_outcome = defaultdict(list)
    for row, test in zip(comparison.rows[1:], comparison.differences, strict=False):  # the tests may be yet to come
        rows_by_outcome[outcome(test)].append(row)
    for (words, caveats), rows in sorted(rows_by_outcome.items()):
        others = _names(rows[0]) if len(rows) == 1 else f"{len(rows)} other rows"
        yield f"{words} {'the other row' if len(comparison.rows) == 2 else others}{caveats}."


def _number_format(measure: Measure) -> str:
    return ".3f" if measure.is_rate else ".4g"


def _names(row: RunGroup) -> str:
    return _one_line(", ".join(run.name for run in row.counted or row.runs))


def _label(run: ComparedRun, row: RunGroup) -> str:
    own = marks(run, row)
    return _one_line(f"{run.name} ({', '.join(own)})" if own else run.name)


def _notes(comparison: Comparison) -> Iterator[str]:
    under_way = [row for row in comparison.rows if row.counted and not row.is_final]
    if under_way and comparison.rows[0].is_final:
        yield "Rows without a final result come after the others."
    if len(under_way) > 1:
        order = f"at step {comparison.ranked_at}" if comparison.ranked_at else "by how far they have got"
        yield f"Rows without a final result are ranked {order}."
    for row in comparison.rows:
        for run in row.runs:
            yield from _notes_on_run(run, row, comparison.measure)
    for run in comparison.runs:
        if run.problem:
            yield f"{run.name} is not compared: {run.problem.removesuffix('.')}."


def _notes_on_run(run: ComparedRun, row: RunGroup, measure: Measure) -> Iterator[str]:
    if run in row.counted:
        line = run.evaluation(measure.metric, measure.moment, row.until)
        if line.get("dropped"):
            yield f"{run.name} dropped {line['dropped']} of its held-out tasks at step {line['step']}."
    else:
        if row.until is not None:
            lack = f"held-out {measure.metric} at step {row.until}"
        else:
            lack = f"final {measure.metric}" if row.is_final else f"held-out {measure.metric} after step 0"
        state = {"running": "is running", "unfinished": "was stopped or has failed"}.get(run.status, "has finished")
        yield f"{run.name} is left out: it {state} at step {run.step}, with no {lack}."

    for change in run.changes:
        name = Path(change["name"]).name  # a setting's, or a file's
        how = shortened(change["change"], MAX_CHANGE_CHARS)
        yield f"{run.name} was resumed after step {change['step']} with another {name}: {how}."
    if any(line["phase"] == AGAIN for line in run.history):
        yield f"{run.name} was resumed with other held-out tasks. Only its evaluations on those count."


def _setting_cells(name: str, rows: Sequence[RunGroup]) -> list[str]:
    cells = []
    for row, text in zip(rows, _short_values([row.settings[name] for row in rows]), strict=True):
        steps = [change["step"] for change in row.runs[0].changes if change["name"] == name]
        cells.append(f"{text} after step {steps[-1]}" if steps else text)
    return cells


def _short_values(values: Sequence[Any]) -> list[str]:
    """The values of one setting, as short as they can be while no two read the same."""
    texts = [_one_line(value if isinstance(value, str) else strict_json.dumps(value)) for value in values]
    long = sorted({text for text in texts if len(text) > MAX_VALUE_CHARS})
    parting = max(0, common_prefix(long[0], long[-1]) - CONTEXT_CHARS) if long else 0

    def end(text: str) -> str:  # which for a path says most
        return f"…{text[1 - MAX_VALUE_CHARS :]}"

    def where_they_part(text: str) -> str:
        stop = parting + MAX_VALUE_CHARS - 2
        return "…" * bool(parting) + text[parting:stop] + "…" * (stop < len(text))

    for shorten in (end, where_they_part):
        short = {text: shorten(text) for text in long}
        if len(set(short.values())) == len(long):
            return [short.get(text, text) for text in texts]
    return texts


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")
