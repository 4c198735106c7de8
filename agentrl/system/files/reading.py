"""Finding and reading what is loaded by path: the user's files and the built-in content."""

import hashlib
from pathlib import Path

from agentrl.errors import InputError
from agentrl.system.files.text import not_utf8, text_decoder


def builtin_folder(folder: str) -> Path:
    """The built-in `tools`, `envs`, `datasets` or `trainer` folder, in a wheel or a checkout."""
    package = Path(__file__).resolve().parents[2]
    installed = package / "_content" / folder
    if installed.is_dir():
        return installed
    return package.parent / folder


def locate(name: str, folder: Path, suffix: str, setting: str) -> Path:
    """The built-in file of that name in `folder`, or else the user's file at that path. Errors name `setting`."""
    built_in = {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}
    path = built_in.get(name, Path(name).expanduser())

    if path.is_dir() or not path.exists():
        message = f"{setting}: there is no file {name}."
        if built_in:
            message += f" Built in: {', '.join(built_in)}."
        raise InputError(message)

    if path.is_file():
        return path.resolve()
    return path  # a pipe, which has no other name to resolve to


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte order mark. Line ends become \\n."""
    try:
        return text_decoder(errors="strict").decode(path.read_bytes(), final=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise not_utf8(str(path), line) from None


def file_digest(path: Path) -> str:
    """The file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
