"""The data of the report on one run. assets/run.js reads it."""

from pathlib import Path

from agentrl.episode import Json
from agentrl.report.index import MESSAGE_CHARS, SNIPPET_CHARS, EpisodeIndex
from agentrl.report.replay.selection import Selection
from agentrl.report.trees import trees_within_budget
from agentrl.runs.monitor import health
from agentrl.runs.records import read_decoder, read_info, read_metrics, read_status


def file_data(run: Path, selection: Selection) -> Json:
    """For a page that must do without a server, and so holds the tokens too."""
    index = EpisodeIndex(selection.files(run), selection)
    trees = trees_within_budget(run, selection, read_decoder(run), index.texts)
    return run_data(run, index, filtered=selection != Selection()) | {"trees": trees}


def run_data(run: Path, index: EpisodeIndex, filtered: bool) -> Json:
    status = read_status(run)
    metrics = read_metrics(run)
    half_precision = status != "starting" and read_info(run).get("half_precision", False)
    return {
        "name": run.resolve().name,
        "status": status,
        "metrics": [rounded(line) for line in metrics],
        "warnings": list(health.all_warnings(metrics, half_precision)),
        "filtered": filtered,
        "total": index.total,
        "rows": index.rows,
        "strings": index.texts.strings,
        "snippetChars": SNIPPET_CHARS,
        "messageChars": MESSAGE_CHARS,
    }


def rounded(metrics: Json) -> Json:
    """One line of metrics, to four significant digits."""
    return {name: float(f"{value:.4g}") if isinstance(value, float) else value for name, value in metrics.items()}
