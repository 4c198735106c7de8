"""The data of the report on one run. assets/run.js reads it."""

from pathlib import Path

from agentrl.episode import Json
from agentrl.report.index import MESSAGE_CHARS, EpisodeIndex
from agentrl.report.packs import ConversationPacks
from agentrl.report.progress import grouped_warnings, learning, next_steps
from agentrl.report.replay.selection import Selection
from agentrl.report.trees import trees_within_budget
from agentrl.runs.episodes import read_stored
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import read_decoder, read_info, read_metrics, read_status


def file_data(run: Path, selection: Selection) -> Json:
    """For a page that must do without a server, and so holds the conversations and their tokens too."""
    files = selection.files(run)
    index = EpisodeIndex([], selection)
    packs = ConversationPacks(files, selection)
    for number, path in enumerate(files, 1):
        share = number / len(files)  # so that all parts of the run are shown
        episodes = list(read_stored(path))
        index.add_episodes(episodes, share)
        packs.add(path, episodes, share)

    trees = trees_within_budget(run, selection, read_decoder(run), index.texts)
    data = run_data(run, index, filtered=selection != Selection())
    if data["learning"] and data["filtered"]:
        data["learning"]["tasks"] = []  # their episodes were not asked for
    return data | {"packs": packs.texts, "packOfGroup": packs.numbers, "trees": trees}


def run_data(run: Path, index: EpisodeIndex, filtered: bool) -> Json:
    status = read_status(run)
    info = {} if status == "starting" else read_info(run)
    metrics = read_metrics(run)
    learned = learning(run, metrics)
    warnings = grouped_warnings(metrics, info.get("half_precision", False))
    return {
        "name": printable(run.resolve().name),
        "status": status,
        "metrics": metrics,
        "learning": learned,
        "warnings": warnings,
        "changes": [[each["step"], printable(f"{each['name']}: {each['change']}")] for each in info.get("changes", ())],
        "advice": next_steps(run, status, metrics, learned, bool(warnings)),
        "filtered": filtered,
        "total": index.total,
        "rows": index.rows,
        "strings": index.texts.strings,
        "messageChars": MESSAGE_CHARS,
    }
