"""Rows from Parquet files, which a child process unpacks.

A file of 15 KB can hold a row of 200 MB: as one compressed text, or as a long list of one dictionary entry. Its
metadata does not show that, and only a process can be stopped while Arrow unpacks it.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from typing import IO

from agentrl.data.source_row import ROW_TOO_LONG, SourceRow
from agentrl.errors import InputError, brief

_BASE_MEMORY = 160 * 10**6  # the longest allowed row fits, with Arrow's copies of it
_MEMORY_PER_FILE_BYTE = 4  # Arrow unpacks a whole page of rows at once, and a large file may have large pages
_OUT_OF_MEMORY = 9  # the child's exit status


def parquet_rows(file: IO[bytes], name: str) -> Iterator[SourceRow]:
    """Streams the rows of a Parquet file."""
    limit = _BASE_MEMORY + _MEMORY_PER_FILE_BYTE * os.fstat(file.fileno()).st_size
    command = [sys.executable, "-P", "-m", __name__, name, str(limit)]
    number = 0
    with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, start_new_session=True) as child:
        assert child.stdout
        try:
            for number, line in enumerate(child.stdout, 1):
                row = json.loads(line)
                if isinstance(row, str):
                    raise InputError(row)
                yield SourceRow(f"{name}, row {number}", row)
            status = child.wait()
        finally:
            child.kill()

    if status == _OUT_OF_MEMORY:
        raise InputError(
            f"{name}, from row {number + 1}: unpacking takes more than {limit // 10**6} MB. Most likely "
            f"{ROW_TOO_LONG}. If none has, write the file with smaller row groups."
        )
    if status:
        raise InputError(f"{name}: not a readable Parquet file. Its reader ended with the status {status}.")


def _print_rows(name: str, limit: int) -> None:
    """The child's side. It prints a JSON object for each row of its standard input, and a string for an error."""
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # the default one holds on to what is freed
    import pyarrow as pa
    import pyarrow.parquet

    from agentrl.data.arrow_rows import batch_rows

    printing = threading.Lock()  # so that no line is cut

    def check_memory() -> None:
        if pa.default_memory_pool().max_memory() > limit:
            with printing:
                os._exit(_OUT_OF_MEMORY)

    def watch_memory() -> None:
        while True:
            check_memory()
            time.sleep(0.002)

    def send(value: object) -> None:
        check_memory()  # so that the result does not depend on the watcher's timing
        with printing:
            print(json.dumps(value), flush=True)

    threading.Thread(target=watch_memory, daemon=True).start()
    try:
        parquet = pyarrow.parquet.ParquetFile(sys.stdin.buffer, pre_buffer=False, arrow_extensions_enabled=True)
        for row in batch_rows(parquet.iter_batches(batch_size=1, use_threads=False), name):
            send(row.value)
    except InputError as error:
        send(str(error))
    except MemoryError:
        os._exit(_OUT_OF_MEMORY)
    except (pa.ArrowException, OSError, ValueError) as error:
        send(f"{name}: not a readable Parquet file. {brief(error)}")
    os._exit(0)  # the watcher must not run while Arrow shuts down


if __name__ == "__main__":
    _print_rows(sys.argv[1], int(sys.argv[2]))
