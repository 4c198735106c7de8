"""What the reader of each file type yields, and the limit that they all keep."""

from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from agentrl.errors import InputError
from agentrl.system.files.text import check_utf8, stream_lines

MAX_ROW_CHARS = 10_000_000
ROW_TOO_LONG = f"a row has more than {MAX_ROW_CHARS:,} characters"


class SourceRow(NamedTuple):
    """A row as it stands in its file, in whatever format."""

    where: str  # for messages, such as "tasks.jsonl:12"
    value: Any


def checked_lines(file: IO[bytes], name: str) -> Iterator[str]:
    """The file's lines. Raises InputError at one that is too long or is not UTF-8."""
    max_chars = MAX_ROW_CHARS + 1  # with the line end
    for number, line in enumerate(stream_lines(file, max_chars), 1):
        if len(line) > max_chars:
            raise InputError(f"{name}:{number}: {ROW_TOO_LONG}")
        check_utf8(line, name, number)
        yield line
