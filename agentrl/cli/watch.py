"""agentrl watch"""

import argparse
import logging
from collections.abc import Sequence
from pathlib import Path

from agentrl.errors import InputError
from agentrl.report.server import make_app
from agentrl.runs.records import read_status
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
    parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="a run folder, finished or not")
    parser.add_argument("--port", type=int, default=DEFAULT_PORT, help=f"default {DEFAULT_PORT}; 0 takes any free one")
    return parser


def run(flags: Sequence[str]) -> None:
    """Prints the address, and serves until it is stopped."""
    parser = _parser()
    options = parser.parse_args(flags)
    if not 0 <= options.port <= MAX_PORT:
        parser.error(f"--port must be from 0 to {MAX_PORT}")
    for path in options.runs:
        read_status(path)  # refuses what is not a run folder

    runs = list(dict.fromkeys(path.resolve() for path in options.runs))
    try:
        listener = http_server.listen(port=options.port)
    except OSError as error:
        raise InputError(f"port: cannot listen on {options.port}: {error.strerror}. Try --port 0.") from None
    with listener:
        print(f"{http_server.url_of(listener)}/", flush=True)
        log.info("Open that address in a browser. Ctrl-C stops the server, and no run.")
        http_server.serve_forever(make_app(runs), listener)
