"""A comparison of runs as tables for the terminal, and as the data of its page."""

from typing import Any, NamedTuple

from agentrl.episode import Json
from agentrl.report.comparison import Comparison
from agentrl.report.index import SNIPPET_CHARS
from agentrl.report.run_data import rounded
from agentrl.runs.monitor.durations import format_duration
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.evaluation.report import RATES
from agentrl.training.evaluation.tables import format_interval, format_number, format_table

MAX_VALUE_CHARS = 40  # of a setting. Its end is kept, which for a path says most.
CURVE_KEYS = ("phase", "step", "reward", "success", "loss", "entropy")


class TextTable(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def format_comparison(comparison: Comparison) -> str:
    return "\n\n".join(f"{title}\n{format_table(header, rows)}" for title, header, rows in _tables(comparison))


def page_data(comparison: Comparison) -> Json:
    """What assets/comparison.js reads."""
    metric = comparison.metric
    row_numbers = {name: number for number, row in enumerate(comparison.rows) for name in row["runs"]}
    tasks: dict[str, list[str]] = {}  # by key: the id and the question
    runs = []
    for run in comparison.runs:
        scores = run.task_scores(metric, comparison.moment)
        for key, score in scores.items():
            tasks[key] = [printable(score.task_id), printable(score.question[: 3 * SNIPPET_CHARS])]
        runs.append(
            {
                "name": printable(run.name),
                "row": row_numbers[run.name],
                "status": run.status,
                "metrics": [rounded({key: line.get(key) for key in (*CURVE_KEYS, metric)}) for line in run.history],
                "scores": {key: [score.value, score.episode_id] for key, score in scores.items()},
            }
        )
    tables = [table._asdict() for table in _tables(comparison)]
    return {"metric": metric, "isRate": metric in RATES, "tables": tables, "runs": runs, "tasks": tasks}


def _tables(comparison: Comparison) -> list[TextTable]:
    tables = [_results_table(comparison)]
    if comparison.differences:
        tables.append(_differences_table(comparison))
    return tables


def _results_table(comparison: Comparison) -> TextTable:
    names = list(comparison.rows[0]["settings"]) if comparison.rows else []
    header = [
        "runs",
        *map(printable, names),
        "best",
        "at step",
        "final",
        "95% over seeds",
        "time",
        "sampled",
        "trained",
    ]
    rows = []
    for row in comparison.rows:
        runs = [f"{name} (unfinished)" if name in row["unfinished"] else name for name in row["runs"]]
        rows.append(
            [
                printable(", ".join(runs)),
                *(_setting(row["settings"][name]) for name in names),
                format_number(row["best"]["mean"]),
                ", ".join(format_number(step, "d") for step in row["best"]["steps"]),
                format_number(row["final"]["mean"]),
                format_interval(row[comparison.moment]["interval"]),
                format_duration(row["seconds"]),
                f"{row['tokens_sampled']:,.0f}",
                f"{row['tokens_computed']:,.0f}",
            ]
        )
    title = (
        f"Held-out {comparison.metric}, ranked by the {comparison.moment} one. Time and tokens are those of one run."
    )
    return TextTable(title, header, rows)


def _differences_table(comparison: Comparison) -> TextTable:
    header = ["second", "tasks", "difference", "95% interval", "better", "worse", "p", "verdict"]
    rows = []
    for test in comparison.differences:
        rows.append(
            [
                printable(", ".join(test["second"])),
                str(test["tasks"]),
                format_number(test.get("difference"), "+.3f"),
                format_interval(test.get("interval"), "+.3f"),
                format_number(test.get("better"), "d"),
                format_number(test.get("worse"), "d"),
                format_number(test.get("p_value"), ".2g"),
                test["verdict"],
            ]
        )
    first = printable(", ".join(comparison.rows[0]["runs"]))
    return TextTable(f"The first ({first}) against each other, on the same tasks", header, rows)


def _setting(value: Any) -> str:
    text = printable(value if isinstance(value, str) else strict_json.dumps(value)).replace("\n", " ")
    return text if len(text) <= MAX_VALUE_CHARS else f"…{text[1 - MAX_VALUE_CHARS :]}"
