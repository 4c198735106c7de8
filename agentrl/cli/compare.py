"""agentrl compare"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from agentrl.report.comparison import METRICS, compare_runs
from agentrl.report.comparison_views import format_comparison, page_data
from agentrl.report.pages import comparison_page, require_html_target, write_page
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json

log = logging.getLogger(__name__)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl compare",
        description="Compare runs by their held-out results. Those that differ only by seed are one row.",
        allow_abbrev=False,
    )
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("--metric", choices=METRICS, help="by default, the first of these that the runs have")
    parser.add_argument(
        "--at", choices=("final", "best"), default="final", help="which evaluation is ranked and tested"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with curves and tasks")
    return parser


def run(flags: Sequence[str]) -> None:
    options = _parser().parse_args(flags)
    if options.html:
        require_html_target(options.html)

    comparison = compare_runs(options.runs, options.metric, options.at)
    print(printable(strict_json.dumps(comparison.to_json())) if options.json else format_comparison(comparison))
    if options.html:
        write_page(comparison_page(page_data(comparison)), options.html)
        log.info("Wrote %s.", options.html)
