"""Python functions as tools. Those of files are imported only by the worker.

pydantic and docstring_parser are imported late, so that a worker without decorated functions starts fast.
"""

import asyncio
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from agentrl.environment import TOOL_MARK
from agentrl.episode import Json
from agentrl.errors import InputError, brief
from agentrl.system.files.modules import load_module

if TYPE_CHECKING:
    from pydantic import BaseModel

ENTRY_POINT_GROUP = "agentrl.tools"

_NAMED_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class ToolHandler:
    """A tool's schema, and the function behind it."""

    function: Json  # the schema, in the bare form
    run: Callable[[Json], Any]  # from arguments to the result
    stateful: bool = False  # its arguments must include `state`


def handler_for_schema(function: Json, path: str) -> ToolHandler:
    """The handler of a written schema: the function of the same name in the Python file at `path`."""
    name = function["name"]
    module = load_module(Path(path))
    identifier = re.sub(r"\W", "_", name)  # add-up is defined as add_up
    implementation = getattr(module, name, None) or getattr(module, identifier, None)
    if not callable(implementation):
        raise InputError(f"{path} must define a function named {name}")

    schema_parameters = list(function.get("parameters", {}).get("properties", {}))
    signature = inspect.signature(implementation)
    stateful = _requires_state(signature) and "state" not in schema_parameters

    # In training, a mismatch would pass for the model's mistake.
    if schema_parameters:
        example_arguments = dict.fromkeys(schema_parameters)
        if stateful:
            example_arguments["state"] = None
        try:
            signature.bind(**example_arguments)
        except TypeError as error:
            raise InputError(f"{path}: {name} does not take its schema's parameters: {error}") from None

    return ToolHandler(function, lambda arguments: _awaited(implementation(**arguments)), stateful)


def handlers_in_file(path: str) -> list[ToolHandler]:
    """The handlers of the functions that a Python file marks with @agentrl.tool."""
    return _typed_handlers(load_module(Path(path)), where=path)


def handlers_in_entry_point(name: str) -> list[ToolHandler]:
    """The handlers of an installed package's entry point."""
    try:
        target = metadata.entry_points(group=ENTRY_POINT_GROUP)[name].load()
    except Exception as error:
        raise InputError(f"the entry point {name} failed to load: {brief(error)}") from None
    return _typed_handlers(target, where=f"the entry point {name}")


def to_json_value(value: Any) -> Any:
    """A result as JSON holds it: a date as its ISO text, a dataclass as an object, a NumPy number as a number."""
    import pydantic_core

    def from_array(unknown: Any) -> Any:
        if not hasattr(unknown, "tolist"):  # as the scalars and arrays of NumPy, pandas and torch have
            raise TypeError(f"a value of type {type(unknown).__name__} is not JSON serializable")
        return unknown.tolist()

    return pydantic_core.to_jsonable_python(value, fallback=from_array)


def _requires_state(signature: inspect.Signature) -> bool:
    parameter = signature.parameters.get("state")
    return parameter is not None and parameter.default is parameter.empty


def _awaited(result: Any) -> Any:
    """The result of a function, sync or async."""
    if inspect.iscoroutine(result):
        return asyncio.run(result)
    return result


def _functions_of(target: Any) -> list[Any]:
    """`target` is a module with decorated functions, a list of functions, or one function."""
    if isinstance(target, ModuleType):
        target = [value for value in vars(target).values() if callable(value) and hasattr(value, TOOL_MARK)]
    if isinstance(target, list | tuple):
        return list(dict.fromkeys(target))  # a function that has two names is one tool
    return [target]


def _typed_handlers(target: Any, where: str) -> list[ToolHandler]:
    handlers = []
    for implementation in _functions_of(target):
        handler = typed_handler(implementation, where)
        handlers.append(replace(handler, run=partial(_run_to_json, handler.run)))
    if not handlers:
        raise InputError(f"{where} has no tools. Put @agentrl.tool on a function, or pass its schema file.")
    return handlers


def _run_to_json(run: Callable[[Json], Any], arguments: Json) -> Any:
    return to_json_value(_awaited(run(arguments)))


def typed_handler(implementation: Callable[..., Any], where: str) -> ToolHandler:
    """Its `run` returns what the function does, which may be a coroutine. Raises InputError, which says `where`."""
    try:
        return _typed_handler(implementation)
    except Exception as error:
        name = getattr(implementation, "__name__", implementation)
        raise InputError(f"{where}: {name}: {brief(error)}") from None


def _typed_handler(implementation: Callable[..., Any]) -> ToolHandler:
    """The schema comes from the annotations and the docstring. Arguments arrive as the annotated types."""
    import docstring_parser

    docstring = docstring_parser.parse(inspect.getdoc(implementation) or "")
    descriptions = {entry.arg_name: entry.description for entry in docstring.params if entry.description}
    hints = typing.get_type_hints(implementation, include_extras=True)
    parameters = dict(inspect.signature(implementation).parameters)

    # A `state` of another type, such as the name of a US state, is an ordinary argument.
    stateful = "state" in parameters and _is_dict_type(hints.get("state", dict))
    if stateful:
        del parameters["state"]

    model = _arguments_model(parameters, hints, descriptions)
    parameters_schema = _json_schema(model)

    def run(arguments: Json) -> Any:
        state = {"state": arguments.pop("state")} if stateful else {}
        return implementation(**_convert_arguments(model, arguments) | state)

    decorator_options = getattr(implementation, TOOL_MARK, {})
    function = {
        "name": decorator_options.get("name") or implementation.__name__,
        "description": decorator_options.get("description") or " ".join((docstring.description or "").split()),
        "parameters": parameters_schema,
    }
    return ToolHandler(function, run, stateful)


def _is_dict_type(hint: Any) -> bool:
    return hint is dict or typing.get_origin(hint) is dict


def _arguments_model(
    parameters: dict[str, inspect.Parameter], hints: dict[str, Any], descriptions: dict[str, str]
) -> "type[BaseModel]":
    """A pydantic model with a field for each of a function's parameters."""
    import pydantic

    fields: Json = {}
    for index, (name, parameter) in enumerate(parameters.items()):
        if name not in hints or parameter.kind not in _NAMED_PARAMETER_KINDS:
            raise TypeError(f"its parameter {name} must be a named one, with a type annotation")

        # The name is an alias, since pydantic keeps names such as `schema` and `json` for itself.
        field_options: Json = {"alias": name}
        if name in descriptions:
            field_options["description"] = descriptions[name]
        annotation: Any = typing.Annotated[hints[name], pydantic.Field(**field_options)]
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[f"p{index}"] = (annotation, default)
    return pydantic.create_model("Arguments", __config__={"extra": "forbid"}, **fields)


def _json_schema(model: "type[BaseModel]") -> Json:
    from pydantic.json_schema import GenerateJsonSchema

    class SchemaWithoutTitles(GenerateJsonSchema):
        def field_title_should_be_set(self, schema: Any) -> bool:
            return False  # titles repeat the names, at a cost in every prompt

    schema = model.model_json_schema(schema_generator=SchemaWithoutTitles)
    return {key: schema[key] for key in ("type", "properties", "required", "$defs") if key in schema}


def _convert_arguments(model: "type[BaseModel]", arguments: Json) -> Json:
    """From JSON values to the annotated types, by parameter name. Raises ValueError."""
    import pydantic

    try:
        values = model.model_validate(arguments)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        location = ".".join(str(part) for part in first["loc"])
        raise ValueError(f"{location}: {first['msg']}") from None
    return {str(model.model_fields[field].alias): value for field, value in values}
