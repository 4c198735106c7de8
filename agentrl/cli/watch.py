"""agentrl watch"""

import argparse
import logging
from collections.abc import Sequence

from agentrl.cli.compare import add_comparison_flags
from agentrl.errors import InputError
from agentrl.report.run_search import runs_in
from agentrl.report.server import make_app
from agentrl.runs.records import RESULTS_FILE, read_info
from agentrl.system import http_server

log = logging.getLogger(__name__)

DEFAULT_PORT = 8765
MAX_PORT = 65535


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl watch",
        description="Serve the report of runs, live, to a browser on this machine.",
        allow_abbrev=False,
    )
    add_comparison_flags(parser)
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"default {DEFAULT_PORT}; 0 takes any free one")
    return parser


def run(flags: Sequence[str]) -> None:
    """Prints the address, and serves until it is stopped."""
    parser = _parser()
    options = parser.parse_args(flags)
    if not 0 <= options.port <= MAX_PORT:
        parser.error(f"--port must be from 0 to {MAX_PORT}")
    # A pattern such as runs/* may also match logs and evaluations.
    places = [place for place in options.runs if not place.is_file() and not (place / RESULTS_FILE).is_file()]
    if not places:
        read_info(options.runs[0])  # which says what it is
    for place in places:
        if not runs_in(place):
            log.info("%s holds no run yet. Those that come will be shown.", place)

    try:
        listener = http_server.listen(port=options.port)
    except OSError as error:
        raise InputError(f"port: cannot listen on {options.port}: {error.strerror}. Try --port 0.") from None
    with listener:
        print(f"{http_server.url_of(listener)}/", flush=True)
        log.info("Open that address in a browser. Ctrl-C stops the server, and no run.")
        http_server.serve_forever(make_app(places, options.metric, options.at), listener)
