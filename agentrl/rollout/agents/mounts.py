"""Finds what a command needs of this machine's files, so that it can run in a workspace that has none of them."""

import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl.errors import InputError
from agentrl.tools.sandbox.file_system import SYSTEM_FOLDERS

VENV_MARK = "pyvenv.cfg"
VENV_PARTS = (VENV_MARK, "bin", "lib", "lib64")  # not all of it, since it may have been made in a project's folder


def locate(arguments: Sequence[str], others: Sequence[str]) -> tuple[list[str], dict[str, Path]]:
    """The command with full paths, and the mounts that it needs: its program, the files that it names, and `others`.

    Each keeps its path, since scripts and virtual environments hold such paths.
    """
    words = list(arguments)
    at = next((index for index, word in enumerate(words) if word != "env" and "=" not in word), None)
    program = at is not None and shutil.which(_full(words[at]) if "/" in words[at] else words[at])
    if at is None or not program:
        raise InputError(f"agent.command: there is no program {'' if at is None else words[at]}".strip())
    if "=" in words[0]:
        words[0:0] = ["env"]
        at += 1
    words[at] = str(_full(str(program)))

    wanted: dict[Path, Path] = {}
    for name in others:
        path = _full(name)
        if not path.exists():
            raise InputError(f"agent.mounts: there is no file or folder {name}")
        wanted |= _with_runtime(path)
    for index in range(at, len(words)):
        is_path = "/" in words[index] or "." in words[index]  # a subcommand is none, whatever files there are
        if is_path and os.path.isfile(path := _full(words[index])):  # noqa: PTH113 (Path's raises for a long word)
            words[index] = str(path)
            wanted |= _with_runtime(path)

    needed = [path for path in wanted if not _is_system(path) and not any(above in wanted for above in path.parents)]
    return words, {str(path): wanted[path] for path in needed}


def _full(name: str) -> Path:
    """With its links as they are, since a virtual environment's python is one."""
    return Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111


def _is_system(path: Path) -> bool:
    """Whether every workspace shows it."""
    return any(map(path.is_relative_to, SYSTEM_FOLDERS)) and not path.is_relative_to("/usr/src")


def _with_runtime(path: Path) -> dict[Path, Path]:
    """The file, under each name that its links give it, with its virtual environment and its Python if it has such."""
    real = path.resolve()
    library = real.parent.parent / "lib"
    is_python = real.name.startswith("python") and any(library.glob("python3*/os.py"))

    found = {}
    for name in _links(path):
        prefix = name.parent.parent
        found[name] = real
        if name.parent.name == "bin" and (prefix / VENV_MARK).is_file():
            found |= {prefix / part: (prefix / part).resolve() for part in VENV_PARTS if (prefix / part).exists()}
            if not name.name.startswith("python") and (prefix / "bin/python").exists():
                found |= _with_runtime(prefix / "bin/python")
        elif is_python:
            found[prefix / "lib"] = library
    return found


def _links(path: Path) -> Iterator[Path]:
    yield path
    while path.is_symlink():
        path = _full(str(path.parent.resolve() / path.readlink()))
        yield path
