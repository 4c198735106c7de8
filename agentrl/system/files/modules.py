"""Loads the Python files and functions that settings name."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from agentrl.errors import LOADED_PREFIX, USER_PACKAGES, InputError, Interrupted, brief, suggest
from agentrl.system.files.given import given_object, is_given

_user_folders: list[str] = []  # those that we have added to sys.path, in their order there


def load_module(path: Path) -> ModuleType:
    """Runs a Python file once, under a name that can clash with no other module. It may import the files beside it."""
    path = path.resolve()
    name = f"{_package_of(path.parent)}.{_unique_name(path)}"
    if name in sys.modules:
        return sys.modules[name]

    # No search locations, or a file named __init__.py would become a package of its own.
    spec = importlib.util.spec_from_file_location(name, path, submodule_search_locations=None)
    if spec is None or spec.loader is None:
        raise InputError(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    _search_folder(path.parent)
    try:
        spec.loader.exec_module(module)
    except Interrupted:
        raise
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise InputError(f"{path} failed to load: {brief(error)}") from error
    return module


@contextlib.contextmanager
def forgetting_loaded_files() -> Iterator[None]:
    """After the block, their folders are off the import path again, and a file that was edited is loaded anew."""
    folders_before, modules_before = set(_user_folders), set(sys.modules)
    try:
        yield
    finally:
        added = set(_user_folders) - folders_before
        for name in set(sys.modules) - modules_before:
            file = vars(sys.modules[name]).get("__file__") if isinstance(sys.modules[name], ModuleType) else None
            if LOADED_PREFIX in name or (file and str(Path(file).parent) in added):
                del sys.modules[name]
        sys.path[:] = [entry for entry in sys.path if entry not in added]
        _user_folders[:] = [entry for entry in _user_folders if entry not in added]


def _unique_name(path: Path) -> str:
    return LOADED_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]


def _package_of(folder: Path) -> str:
    """The package in which a file's relative imports are looked up: the folder's own, or one that is made for it."""
    root = folder
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root = root.parent
    parts = folder.relative_to(root).parts
    if parts:
        _search_folder(root)
        found = importlib.util.find_spec(parts[0])
        if found and found.origin and Path(found.origin).resolve() == root / parts[0] / "__init__.py":
            return ".".join(parts)

    name = _unique_name(folder)
    if name not in sys.modules:
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(spec)
    return name


def _search_folder(folder: Path) -> None:
    """Lets `import helpers` find the folder's helpers.py: after all that is installed, before other such folders."""
    entry = str(folder)
    if entry in sys.path and entry not in _user_folders:
        return
    others = [other for other in _user_folders if other != entry]
    _user_folders[:] = [entry, *others]
    sys.path[:] = [other for other in sys.path if other not in _user_folders] + _user_folders

    # Another folder's file of the same name must not stand in for it. Modules that have imported that one keep it.
    for file in folder.glob("*.py"):
        loaded_from = getattr(sys.modules.get(file.stem), "__file__", None)
        if loaded_from and str(Path(loaded_from).parent) in others:
            del sys.modules[file.stem]


def names_function(spec: str) -> bool:
    """Whether a setting's value is meant as a user's function, and not as a built-in name."""
    return ":" in spec or spec.endswith(".py")


def load_function(spec: str, setting: str) -> Callable[..., Any]:
    """The function that `spec` names as FILE.py:NAME or MODULE:NAME. Errors name the `setting`."""
    if is_given(spec):
        return given_object(spec, setting)
    source, _, name = spec.rpartition(":")
    if not source:
        raise InputError(f"{setting}: name the function too, as in {spec}:my_function")
    module = import_source(source, setting)
    function = getattr(module, name, None)
    if not callable(function):
        raise InputError(f"{setting}: {source} has no function {name}.{suggest(name, vars(module))}")
    return function


def import_source(source: str, setting: str) -> ModuleType:
    """The module that `source` names: FILE.py, or a module that is installed or in the current folder."""
    if source.endswith(".py"):
        path = Path(source).expanduser()
        if not path.is_file():
            raise InputError(f"{setting}: there is no file {source}")
        return load_module(path)

    _search_folder(Path.cwd())
    package = source.partition(".")[0]
    if package != "agentrl":
        USER_PACKAGES.add(package)
    try:
        return importlib.import_module(source)
    except (InputError, Interrupted):
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{setting}: cannot import {source}. {brief(error)}") from error
