"""Reads the rows of a JSON, JSONL, Parquet or CSV file, told apart by content, or of a hub data set."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from agentrl.config.settings import ColumnSettings
from agentrl.data.csv_rows import csv_rows
from agentrl.data.json_rows import json_rows, jsonl_rows
from agentrl.data.parquet_rows import parquet_rows
from agentrl.data.source_row import SourceRow
from agentrl.errors import InputError
from agentrl.system.files.given import given_object, is_given, setting_of_file
from agentrl.system.files.text import stream_text
from agentrl.tools.workspace.task import holds_tasks, task_rows

HUB = "hf:"  # the prefix of a data set on the Hugging Face hub

# Rotation adds a number or a date to the name of a log's older files.
_DATA_NAME = re.compile(r".+\.(?:json|jsonl|ndjson|csv|parquet|gz)(?:[.-]\d[\d_-]*)?", re.IGNORECASE)
_PARQUET_MAGIC = b"PAR1"
_WORKBOOK_MAGICS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods are zip files; the other is .xls
_GZIP_MAGIC = b"\x1f\x8b"
_ARRAY_OR_INDENTED_OBJECT = re.compile(r'\[\s*(?:[{\["\]]|\Z)|\{[ \t]*\n')  # and no title such as [Draft]
_COMMENT_BEFORE_JSON = re.compile(r"(?:(?:```|//|#).*\n\s*+)++[\[{]")
_TEXT_BEFORE_JSON = re.compile(r'[^"\n{]++\{"[^"\n]++":')  # as the logging module writes a line


def read_rows(source: str | Path, columns: ColumnSettings | None = None) -> Iterator[SourceRow]:
    """Streams the rows of a file, a folder of files or of Harbor's tasks, `hf:OWNER/NAME[:CONFIG][@SPLIT]`, or Python.

    Raises InputError. `columns` help to find the header and the answers in a CSV file.
    """
    name = str(source)
    if is_given(name):
        setting = setting_of_file(name)
        for number, row in enumerate(jsonl_rows(io.BytesIO(given_object(cast(str, source), setting)), setting), 1):
            yield SourceRow(f"{setting}, row {number}", row.value)
        return
    if name.startswith(HUB):
        from agentrl.data.arrow_rows import hub_rows  # pyarrow is slow to import

        yield from hub_rows(name.removeprefix(HUB))
        return
    if holds_tasks(source):
        yield from (SourceRow(f"{name}, task {row['id']}", row) for row in task_rows(Path(source)))
        return

    if Path(source).is_dir():
        for path in data_files(Path(source)):
            yield from read_rows(path, columns)
        return

    try:
        with _open_seekable(Path(source)) as file:
            yield from _file_rows(file, name, columns or ColumnSettings())
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:  # only UTF-16 raises it: bad UTF-8 is reported with its line
        raise InputError(f"{name}: this is not UTF-16 text, though it starts so. Save the file as UTF-8.") from None


def data_files(folder: Path) -> list[Path]:
    """The files at any depth whose names say that they hold rows, but for hidden ones."""
    visible = (path for path in folder.rglob("*") if not any(part[0] == "." for part in path.relative_to(folder).parts))
    return sorted(path for path in visible if _DATA_NAME.fullmatch(path.name) and path.is_file())


@contextlib.contextmanager
def _open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """A pipe can't be read twice, so it is copied to a file."""
    with path.open("rb") as file:
        if file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _file_rows(file: IO[bytes], name: str, columns: ColumnSettings) -> Iterator[SourceRow]:
    """Chooses the reader by how the file starts."""
    magic = file.read(len(_PARQUET_MAGIC))
    file.seek(0)
    if magic in _WORKBOOK_MAGICS:
        raise InputError(f"{name}: this is a workbook or a zip file. Save the sheet as CSV in UTF-8, or unpack it.")
    if magic.startswith(_GZIP_MAGIC):
        raise InputError(f"{name}: this is a gzip file. Unpack it first.")
    if magic == _PARQUET_MAGIC:
        return parquet_rows(file, name)

    start = _peek_text(file)
    if _ARRAY_OR_INDENTED_OBJECT.match(start):
        return json_rows(file, name)
    if start.startswith("{") or not start:
        return jsonl_rows(file, name)
    if _COMMENT_BEFORE_JSON.match(start) or start.startswith("```"):
        raise InputError(f"{name}: it starts with a comment or a code fence, which is no data. Delete that line.")
    if _TEXT_BEFORE_JSON.match(start):
        raise InputError(f"{name}: text stands before the JSON of its first line. Keep only the JSON of each line.")
    return csv_rows(file, name, columns)


def _peek_text(file: IO[bytes]) -> str:
    """The start of the file's text, after any whitespace. Empty for a blank file."""
    start = ""
    for chunk in stream_text(file):
        start = chunk.lstrip()
        if start:
            break
    file.seek(0)
    return start
