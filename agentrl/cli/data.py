"""agentrl data: converts a task file or an agent's logs to the native format."""

import argparse
from collections.abc import Iterable, Sequence
from pathlib import Path

from agentrl.config.settings import CHECKERS, ColumnSettings, LogSettings
from agentrl.data.conversations import turn_rows
from agentrl.data.conversion import ReadOptions
from agentrl.data.native import task_to_row
from agentrl.data.tasks import stream_tasks
from agentrl.episode import Json, Task
from agentrl.errors import InputError
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.training.setup.tasks import find_tasks

_COLUMNS = {
    "prompt": "the question or the messages",
    "answer": "the right answer",
    "aliases": "the answer's forms, of which any one is right",
    "reply": "the reply for SFT",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl data",
        description="Print a file's rows in the native format, one a line. Its own format is told by its content.",
        allow_abbrev=False,
    )
    parser.add_argument("file", help="JSON, JSONL, Parquet, CSV, a folder of logs, or hf:OWNER/NAME[:CONFIG][@SPLIT]")
    parser.add_argument("--answers", metavar="FILE", help="BFCL's possible_answer file for the data")
    parser.add_argument("--every-turn", action="store_true", help="a row for each reply of a conversation")
    for name, content in _COLUMNS.items():
        parser.add_argument(f"--columns.{name}", metavar="COLUMN", dest=name, help=f"the column of {content}")
    parser.add_argument("--logs.score", metavar="NAME", dest="score", help="that tells a log's good runs, or none")
    parser.add_argument("--logs.min_score", type=float, metavar="X", dest="min_score", help="the lowest to keep")
    parser.add_argument("--logs.max_score", type=float, metavar="Y", dest="max_score", help="the highest to keep")
    parser.add_argument("--reward.checker", choices=CHECKERS, default="auto", dest="checker", help="of the answers")
    parser.add_argument("--results", type=Path, metavar="DIR", help="of an agentrl eval --out: keep rows by pass rate")
    parser.add_argument("--min-rate", type=float, metavar="X", help="with --results: the lowest to keep (default 0)")
    parser.add_argument("--max-rate", type=float, metavar="Y", help="with --results: the highest to keep (default 1)")
    return parser


def run(flags: Sequence[str]) -> None:
    """Prints each row as soon as it is read, and then on stderr what was understood."""
    args = _parser().parse_args(flags)
    source = find_tasks("tools", args.file, "data")
    columns = ColumnSettings(**{name: getattr(args, name) for name in _COLUMNS})
    options = ReadOptions(columns, args.checker, logs=LogSettings(args.score, args.min_score, args.max_score))
    tasks = stream_tasks(source, args.answers, options=options, describe=True)
    for task in _by_pass_rate(tasks, args):
        row = task_to_row(task)
        if args.every_turn:
            for turn_row in turn_rows(task, row):
                _print_row(turn_row)
        else:
            _print_row(row)


def _by_pass_rate(tasks: Iterable[Task], args: argparse.Namespace) -> Iterable[Task]:
    if args.results is None:
        if args.min_rate is not None or args.max_rate is not None:
            raise InputError("--min-rate and --max-rate need --results")
        return tasks
    from agentrl.training.evaluation.pass_rates import read_pass_rates, tasks_in_range

    least = 0.0 if args.min_rate is None else args.min_rate
    most = 1.0 if args.max_rate is None else args.max_rate
    if not 0 <= least <= most <= 1:
        raise InputError("a pass rate is from 0 to 1, and --min-rate can't be above --max-rate")
    return tasks_in_range(tasks, read_pass_rates(args.results), least, most)


def _print_row(row: Json) -> None:
    print(printable(strict_json.dumps(row)))
