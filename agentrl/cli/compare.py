"""agentrl compare"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from agentrl.errors import InputError
from agentrl.report.compared_run import METRICS, ComparedRun, read_run
from agentrl.report.comparison import At, Measure, compare_runs
from agentrl.report.comparison_data import file_data
from agentrl.report.comparison_views import format_comparison
from agentrl.report.pages import comparison_page, require_html_target, write_page
from agentrl.report.run_search import run_names, runs_in
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.records import read_info
from agentrl.system.files import strict_json

log = logging.getLogger(__name__)


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    """`watch` has them too."""
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, or a folder of runs")
    parser.add_argument("--metric", choices=METRICS, help="by default, the first of these that the runs have")
    parser.add_argument(
        "--at", type=_at, default="final", metavar="{final,best,STEP}", help="which evaluation is ranked and tested"
    )


def _at(text: str) -> At:
    if text.isdecimal():
        return int(text)
    if text not in ("final", "best"):
        raise argparse.ArgumentTypeError(f"expected final, best or a step, not {text!r}")
    return "best" if text == "best" else "final"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl compare",
        description="Compare runs by their held-out results. Those that differ only by seed are one row.",
        allow_abbrev=False,
    )
    add_comparison_flags(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves and episodes")
    return parser


def run(flags: Sequence[str]) -> None:
    options = _parser().parse_args(flags)
    if options.html:
        require_html_target(options.html)

    runs = _read_runs(options.runs)
    comparison = compare_runs(runs, options.metric, options.at)
    _require_results(runs, comparison.measure, is_chosen=bool(options.metric))
    print(printable(strict_json.dumps(comparison.to_json())) if options.json else format_comparison(comparison))
    if options.html:
        write_page(comparison_page(file_data(comparison)), options.html)
        log.info("Wrote %s.", options.html)


def _read_runs(places: Sequence[Path]) -> list[ComparedRun]:
    paths: dict[str, Path] = {}  # by real path
    for place in places:
        found = runs_in(place)
        if not found:
            read_info(place)  # which says what it is
        if found.keys() & paths.keys():
            raise InputError("a run is named twice")
        paths |= found

    runs = list(map(read_run, paths.values(), run_names(list(paths.values()), places)))
    for run in runs:
        if run.status == "damaged":
            raise InputError(run.problem)
    return runs


def _require_results(runs: Sequence[ComparedRun], measure: Measure, is_chosen: bool) -> None:
    """Refuses a metric or a step that no run has."""
    steps = sorted({step for run in runs for step in run.steps_with(measure.metric)})
    if is_chosen and not steps:
        known = ", ".join(metric for metric in METRICS if any(run.steps_with(metric) for run in runs))
        raise InputError(f"metric: no run has a held-out {measure.metric}. They have {known or 'no evaluations'}.")
    if isinstance(measure.at, int) and measure.at not in steps:
        known = f"steps {', '.join(map(str, steps))}" if steps else "no evaluations"
        raise InputError(f"at: no run was evaluated at step {measure.at}. They have {known}.")
