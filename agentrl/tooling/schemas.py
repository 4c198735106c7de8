"""Tool schemas, and the check of a call against them."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jsonschema
import referencing
import referencing.exceptions
import referencing.jsonschema

from agentrl.episode import Call, Json


def read_schema(value: Any) -> Json:
    """A checked schema in OpenAI's wrapped form, from the wrapped or the bare one. Raises ValueError."""
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError('a tool is an object with a "name", a "description" and "parameters"')
    if not isinstance(function.get("description", ""), str):
        raise ValueError(f"the description of {function['name']} must be a string")
    if "parameters" not in function and (
        others := [key for key in function if isinstance(function[key], dict) and key != "mock"]
    ):
        raise ValueError(f'the schema of {function["name"]} goes under "parameters", not "{others[0]}"')
    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type") in ("string", "number", "integer", "array"):
        raise ValueError(f"the parameters of {function['name']} must be the JSON Schema of an object")
    try:
        _validator(json.dumps(parameters))
    except jsonschema.SchemaError as error:
        raise ValueError(f"the parameters of {function['name']} are no JSON Schema: {error.message}") from None
    except referencing.exceptions.Unresolvable as error:
        raise ValueError(f"{function['name']} refers to {error.ref}, which is not in its schema") from None
    return {"type": "function", "function": function}


def _references(resource: referencing.Resource[Any]) -> Iterator[str]:
    if isinstance(resource.contents, dict):
        yield from (resource.contents[key] for key in ("$ref", "$dynamicRef") if key in resource.contents)
    for inner in resource.subresources():
        yield from _references(inner)


@functools.lru_cache(maxsize=4096)
def _validator(parameters: str) -> jsonschema.protocols.Validator:
    schema = json.loads(parameters)
    kind = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    kind.check_schema(schema)
    registry: referencing.Registry[Any] = referencing.Registry()  # empty, so that nothing is ever fetched
    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    for reference in _references(root):
        registry.resolver_with_root(root).lookup(reference)
    return kind(schema, registry=registry)


def refusal(call: Call, offered: Sequence[Json]) -> str | None:
    """Why the call must not run, or None for a valid call."""
    if call.error:
        return call.error
    functions = {schema["function"]["name"]: schema["function"] for schema in offered}
    if call.name not in functions:
        return f"unknown tool {call.name!r}"
    validator = _validator(json.dumps(functions[call.name].get("parameters", {})))
    try:
        error = jsonschema.exceptions.best_match(validator.iter_errors(call.arguments))
    except (RecursionError, OverflowError):  # a schema that refers only to itself, or an integer beyond floats
        return "arguments: they can't be checked against the schema"
    return f"{'.'.join(map(str, error.absolute_path)) or 'arguments'}: {error.message}" if error else None
