"""Finding and reading what is loaded by path: the user's files and the built-in content."""

import codecs
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl.errors import LOADED_PREFIX, InputError, brief, suggest


def content(folder: str) -> Path:
    """The built-in `tools`, `envs`, `datasets` or `trainer` folder, in a wheel or a checkout."""
    package = Path(__file__).resolve().parent
    installed = package / "_content" / folder
    return installed if installed.is_dir() else package.parent / folder


def locate(name: str, folder: Path, suffix: str, setting: str) -> Path:
    """The built-in file of that name, or else the user's file at that path."""
    built_in = {path.stem: path for path in sorted(folder.glob(f"*{suffix}"))}
    path = built_in.get(name, Path(name).expanduser())
    if path.is_dir() or not path.exists():
        names = f" Built in: {', '.join(built_in)}." if built_in else ""
        raise InputError(f"{setting}: there is no file {name}.{names}")
    return path.resolve() if path.is_file() else path  # a pipe has no other name


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte order mark. Line ends become \\n."""
    try:
        raw = path.read_bytes()
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return raw.decode("utf-16" if utf16 else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_module(path: Path) -> ModuleType:
    """Run a Python file once, under a name that can clash with no other module."""
    name = f"{LOADED_PREFIX}{hashlib.sha256(bytes(path.resolve())).hexdigest()[:12]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise InputError(f"{path} is not a Python file")
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"{path} failed to load: {brief(error)}") from error
    return sys.modules[name]


def names_function(spec: str) -> bool:
    return ":" in spec or spec.endswith(".py")


def load_function(spec: str, setting: str) -> Callable[..., Any]:
    """`spec` is FILE.py:NAME or MODULE:NAME."""
    where, _, name = spec.rpartition(":")
    if not where:
        raise InputError(f"{setting}: name the function too, as in {spec}:my_function")
    if where.endswith(".py") and not Path(where).expanduser().is_file():
        raise InputError(f"{setting}: there is no file {where}")
    try:
        module = load_module(Path(where).expanduser()) if where.endswith(".py") else importlib.import_module(where)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{setting}: cannot import {where}. {brief(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{setting}: {where} has no function {name}.{suggest(name, vars(module))}")
    return function
