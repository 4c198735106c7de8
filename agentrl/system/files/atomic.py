"""Writes that a crash can't leave half done."""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from agentrl.episode import Json
from agentrl.system.files import strict_json


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a temporary path at which to write a file or folder. It is renamed to `path` once whole and on disk."""
    partial = path.with_name(f".{path.name}.partial")
    replaced = path.with_name(f".{path.name}.old.partial")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        remove(partial)  # left by a process that was killed
        yield partial

        for weights in partial.rglob("*.safetensors"):  # their library lets only the owner read them
            weights.chmod(partial.stat().st_mode & 0o666)
        for written in [*partial.rglob("*"), partial]:
            _fsync(written)

        if path.is_dir():  # a folder can't be renamed over another
            remove(replaced)
            path.rename(replaced)
        partial.replace(path)
        _fsync(path.parent)
        remove(replaced)
    finally:
        remove(partial)


def write_lines(path: Path, lines: Iterable[Json]) -> None:
    """Writes a JSONL file atomically."""
    with atomic(path) as partial, partial.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        for line in lines:
            file.write(strict_json.dumps(line) + "\n")


def remove(path: Path) -> None:
    """Deletes a file or a folder, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _fsync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return  # Windows flushes only files, and only those that are open for writing
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
