"""Prints log messages on stderr."""

import logging
import sys

from agentrl.runs.monitor.safe_text import printable


class StderrLog(logging.Handler):
    """Prints each message as safe text, and marks warnings as such."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # sys.stderr is looked up for each message, since a progress bar replaces it while it is shown.
        print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
