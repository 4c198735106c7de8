"""An environment's own settings, `--env_args.NAME`, checked against the parameters of its constructor."""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from agentrl.config.config import Config
from agentrl.config.settings import Source
from agentrl.environment import Environment, SimulatedUser
from agentrl.errors import InputError, suggest
from agentrl.training.setup.env_classes import load_environment


def with_checked_env_args(config: Config) -> Config:
    """The settings with each of the `env_args` as config.yaml keeps it: of its own type, and a path absolute."""

    def stored_form(source: Source) -> dict[str, Any]:
        arguments = constructor_arguments(load_environment(source.env), source.env_args)
        return {name: _as_json(value) for name, value in arguments.items()}

    if config.mix:
        mix = [dataclasses.replace(source, env_args=stored_form(source)) for source in config.mix]
        return dataclasses.replace(config, mix=mix)
    return dataclasses.replace(config, env_args=stored_form(config.sources()[""]))


def constructor_arguments(env_class: type[Environment], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for the constructor, each converted to the type of its parameter. Raises InputError."""
    class_name = env_class.__name__
    parameters = _parameters(env_class)
    parameters.pop(user_parameter(env_class) or "", None)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in _own_parameters(env_class))

    arguments = {}
    for name, value in given.items():
        if name in parameters:
            arguments[name] = _converted(name, value, parameters[name])
        elif takes_any:
            arguments[name] = value
        elif parameters:
            hint = suggest(str(name), parameters) or f" It has: {', '.join(parameters)}."
            raise InputError(f"env_args.{name}: {class_name} has no such setting.{hint}")
        else:
            raise InputError(f"env_args.{name}: {class_name} has no settings. Its constructor takes only the tools.")

    for parameter in _own_parameters(env_class):
        if parameter.name in parameters and parameter.default is parameter.empty and parameter.name not in arguments:
            raise InputError(f"env: {class_name} needs a value for --env_args.{parameter.name}")
    return arguments


def user_parameter(env_class: type[Environment]) -> str | None:
    """The name of the parameter by which the constructor asks for a simulated user. It is no setting."""
    names = (name for name, parameter in _parameters(env_class).items() if parameter.annotation is SimulatedUser)
    return next(names, None)


def _own_parameters(env_class: type) -> list[inspect.Parameter]:
    """Those of the constructor after the first, which takes the tools."""
    parameters = list(inspect.signature(env_class).parameters.values())
    if not parameters or parameters[0].kind in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD):
        raise InputError(
            f"env: {env_class.__name__}(tools) failed: the constructor's first parameter must take the tools, as in "
            "`def __init__(self, tools=(), *, folder: Path)`"
        )
    return parameters[1:]


def _parameters(env_class: type) -> dict[str, inspect.Parameter]:
    """The settings by name, with those of the base classes to which `**keywords` lead."""
    found: dict[str, inspect.Parameter] = {}
    for owner in env_class.__mro__:
        constructor = vars(owner).get("__init__")
        if constructor is None:
            continue
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for parameter in parameters[1:]:
            if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, _with_evaluated_annotation(parameter, constructor))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return found


def _with_evaluated_annotation(parameter: inspect.Parameter, constructor: Any) -> inspect.Parameter:
    """Under `from __future__ import annotations` it is a string. It stays one if its names are not there to find."""
    if isinstance(parameter.annotation, str):
        try:
            return parameter.replace(annotation=eval(parameter.annotation, constructor.__globals__))
        except (NameError, AttributeError):
            pass
    return parameter


def _converted(name: str, value: Any, parameter: inspect.Parameter) -> Any:
    import pydantic  # late, since most runs have no such settings

    annotation = parameter.annotation
    if annotation is parameter.empty:
        has_typed_default = parameter.default is not parameter.empty and parameter.default is not None
        annotation = type(parameter.default) if has_typed_default else Any
    try:
        adapter = pydantic.TypeAdapter(annotation)
        adapter.rebuild()
    except (pydantic.PydanticUserError, NameError) as error:
        raise InputError(f"env_args.{name}: a setting can't have the type {_type_name(annotation)}") from error

    # A flag gives text. Where the type takes no text, it may be YAML, such as a list or null.
    problems = []
    for candidate in _readings(value):
        try:
            return _with_full_paths(adapter.validate_python(candidate))
        except pydantic.ValidationError as error:
            problems.append(error.errors()[0])

    problem = problems[-1]
    if problem["type"] == "literal_error" and not problem["loc"]:
        raise InputError(f"env_args.{name} must be {problem['ctx']['expected']}, not {value!r}.")
    raise InputError(f"env_args.{name} must be {_type_name(annotation)}, not {value!r}. {problem['msg']}.")


def _readings(value: Any) -> list[Any]:
    if not isinstance(value, str):
        return [value]
    if value == "null":
        return [None, value]
    try:
        return [value, yaml.safe_load(value)]
    except (yaml.YAMLError, RecursionError):
        return [value]


def _with_full_paths(value: Any) -> Any:
    """So that config.yaml repeats the run from any folder."""
    if isinstance(value, PurePath):
        return Path(value).expanduser().resolve()
    if type(value) in (list, tuple):
        return type(value)(_with_full_paths(item) for item in value)
    if type(value) is dict:
        return {key: _with_full_paths(item) for key, item in value.items()}
    return value


def _as_json(value: Any) -> Any:
    import pydantic_core

    return pydantic_core.to_jsonable_python(value)


def _type_name(annotation: Any) -> str:
    return re.sub(r"\b(\w+\.)+(?=[A-Z])", "", inspect.formatannotation(annotation))
