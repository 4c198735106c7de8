"""Files enter a workspace as a tar archive that is unpacked inside it, so no link there can lead a write outside."""

import asyncio
import contextlib
import io
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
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


async def packed(entries: Iterable[Entry], script: str | None = None) -> IO[bytes]:
    """The archive, in a file without a name. The entry `script` becomes executable, with Unix's line ends."""
    return await asyncio.to_thread(_pack, entries, script)


def _pack(entries: Iterable[Entry], script: str | None) -> IO[bytes]:
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(tempfile.TemporaryFile())
        with tarfile.open(fileobj=file, mode="w") as archive:
            for source, target in entries:
                info = archive.gettarinfo(source, target.lstrip("/") or ".")
                if target == script:
                    text = read_text(source).encode()
                    info.type, info.size, info.mode = tarfile.REGTYPE, len(text), 0o755
                    archive.addfile(info, io.BytesIO(text))
                elif info and info.isreg():
                    with source.open("rb") as content:
                        archive.addfile(info, content)
                elif info:  # a socket has none
                    archive.addfile(info)
        file.seek(0)
        on_failure.pop_all()
        return file
