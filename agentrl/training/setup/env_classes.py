"""Finds the class that `--env` names."""

import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from agentrl.config.config import Config
from agentrl.config.settings import Source
from agentrl.environment import Environment, Reward
from agentrl.errors import InputError, suggest
from agentrl.system.files.given import given_object, is_given
from agentrl.system.files.modules import import_source, load_module
from agentrl.system.files.reading import builtin_folder

ENTRY_POINT_GROUP = "agentrl.envs"


class FoundEnv(NamedTuple):
    env_class: type[Environment]
    module: ModuleType | None  # in which its `@tool` functions are looked for
    is_given: bool = False  # as an object, from Python


def load_environment(name: str) -> type[Environment]:
    """The class that `name` stands for. See `find_environment`."""
    return find_environment(name).env_class


def find_environment(name: str) -> FoundEnv:
    """`name` is, in this order: built in, a file or a package's folder, SOURCE:Class, an entry point, or a module."""
    if is_given(name):
        env_class = given_object(name, "env")
        return FoundEnv(env_class, sys.modules.get(env_class.__module__), is_given=True)

    built_in = {path.stem: path for path in sorted(builtin_folder("envs").glob("*.py"))}
    path = built_in.get(name, Path(name).expanduser())
    if (path / "__init__.py").is_file():
        path = path / "__init__.py"
    if path.is_file():
        module = load_module(path)
        return FoundEnv(_only_class(module, name), module)

    source, _, class_name = name.rpartition(":")
    if source:
        return _named_class(source, class_name)

    entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
    if name in entry_points.names:
        entry_point = entry_points[name]
        if entry_point.attr:
            return _named_class(entry_point.module, entry_point.attr)
        name = entry_point.module
    elif not _may_be_a_module(name):
        message = f"env: there is no file {name}. Built in: {', '.join(built_in)}."
        if entry_points:
            message += f" Installed: {', '.join(sorted(entry_points.names))}."
        raise InputError(message)
    module = import_source(name, "env")
    return FoundEnv(_only_class(module, name), module)


def _may_be_a_module(name: str) -> bool:
    parts = name.split(".")
    if name.endswith(".py") or not all(part.isidentifier() for part in parts):
        return False
    return Path(parts[0]).is_dir() or Path(f"{parts[0]}.py").is_file() or bool(importlib.util.find_spec(parts[0]))


def _is_environment(value: Any) -> bool:
    return inspect.isclass(value) and issubclass(value, Environment) and not inspect.isabstract(value)


def _named_class(source: str, class_name: str) -> FoundEnv:
    module = import_source(source, "env")
    if not hasattr(module, class_name):
        known = [name for name, value in vars(module).items() if _is_environment(value)]
        raise InputError(f"env: {source} has no class {class_name}.{suggest(class_name, known)}")
    env_class = getattr(module, class_name)
    if not _is_environment(env_class):
        raise InputError(f"env: {class_name} must be a subclass of agentrl.Environment, with reset and step")
    return FoundEnv(env_class, module)


def _only_class(module: ModuleType, name: str) -> type[Environment]:
    """The one that the module defines or, if it defines none, the one that it imports."""
    visible = list(dict.fromkeys(value for value in vars(module).values() if _is_environment(value)))
    classes = [value for value in visible if sys.modules.get(value.__module__) is module] or visible
    if len(classes) == 1:
        return classes[0]

    message = f"env: {name} must define exactly one subclass of agentrl.Environment, with reset and step"
    if classes:
        message += f". Choose one: {' or '.join(f'{name}:{value.__name__}' for value in classes)}"
    raise InputError(message)


def own_terms(config: Config, source: Source) -> Sequence[str | Reward]:
    """The environment's reward terms, unless the settings put others in their place."""
    for terms in (source.terms, config.reward.terms):
        if terms is not None:
            return terms
    return load_environment(source.env).rewards
