"""Files enter a workspace as a tar archive that is unpacked inside it, so no link there can lead a write outside."""

import contextlib
import io
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from agentrl.system.files.reading import read_text

UNPACK = "tar -x --no-same-owner --keep-directory-symlink -C /"  # reads the archive from stdin

Entry = tuple[Path, str]  # a file, link or folder, and its absolute path in the workspace


def tree(source: Path, target: str) -> Iterator[Entry]:
    """A folder with all that is in it. Links stay links."""
    yield source, target
    if source.is_dir() and not source.is_symlink():
        for child in sorted(source.iterdir()):
            yield from tree(child, f"{target.rstrip('/')}/{child.name}")


@contextlib.contextmanager
def packed(entries: Iterable[Entry], is_script: Callable[[str], bool] = lambda target: False) -> Iterator[IO[bytes]]:
    """The archive, in a file without a name. A script becomes executable, and loses what Windows has added to it."""
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for source, target in entries:
                info = archive.gettarinfo(source, target.lstrip("/") or ".")
                if is_script(target) and source.is_file():
                    text = read_text(source).encode()
                    info.type, info.size, info.mode = tarfile.REGTYPE, len(text), 0o755
                    archive.addfile(info, io.BytesIO(text))
                elif info and info.isreg():
                    with source.open("rb") as content:
                        archive.addfile(info, content)
                elif info:
                    archive.addfile(info)
        file.seek(0)
        yield file
