"""Whether a tool's result reports an error."""

import json
import re

from agentrl.errors import MAX_ERROR_CHARS

_OUR_PREFIX = '{"error":'
_WORDED_ERROR = re.compile(
    r"(?:<tool_use_error>|(?i:error)\b(?::| executing)|[\w.]*(?:Error|Exception):|An error occurred).*"
)
_TRACEBACK = "Traceback (most recent call last):"


def error_in(content: str) -> str | None:
    """The error in the result of a tool that agentrl ran, if any."""
    if not content.startswith(_OUR_PREFIX):
        return None
    try:
        error = json.loads(content)["error"]
    except ValueError:  # it was cut short
        error = content.removeprefix(_OUR_PREFIX)
    return str(error)[:MAX_ERROR_CHARS] if error else None


def reported_error(content: str) -> str | None:
    """The same for any tool. An agent runs its own, and each SDK words their errors in its own way."""
    content = content.strip()
    if content.startswith(_TRACEBACK):
        return content.rpartition("\n")[2]
    worded = _WORDED_ERROR.match(content)
    return worded[0] if worded else error_in(content)
