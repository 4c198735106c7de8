"""Gives types to arguments that a syntax writes as bare text. Only the schema can tell 7 from "7"."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentrl.episode import Json
from agentrl.system.files import strict_json

_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # as some templates print them
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_MAX_SCHEMA_DEPTH = 8  # a $ref can point at itself


def typed_arguments(name: str, texts: Mapping[str, str], tools: Sequence[Json]) -> Json:
    """The arguments of a call to the tool `name`, from each parameter's text.

    Text that does not fit its type stays text, for the schema check to refuse. A blank argument that can't be a string
    is left out.
    """
    parameters = _parameters_of(name, tools)
    arguments: Json = {}
    for key, text in texts.items():
        schema = parameters.get("properties", {}).get(key)
        types = allowed_types(schema, root=parameters)
        if types and schema.get("nullable") is True:  # OpenAPI's
            types.add("null")
        if types and "string" not in types and not text.strip():
            continue
        arguments[key] = _typed_value(text, types)
    return arguments


def _parameters_of(name: str, tools: Sequence[Json]) -> Json:
    for tool in tools:
        if tool["function"]["name"] == name:
            return tool["function"].get("parameters", {})
    return {}


def _typed_value(text: str, types: set[str]) -> Any:
    try:
        value = strict_json.loads(_PYTHON_LITERALS.get(text.strip(), text))
    except ValueError:
        return text

    if isinstance(value, str):  # the quotes are part of the text
        return text
    if "string" in types and _json_type(value) not in types:
        return text
    return value


def _json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "object")


def allowed_types(schema: Any, root: Json, depth: int = 0) -> set[str]:
    """The JSON types that a schema names, with "integer" as "number". Empty if it names none."""
    if not isinstance(schema, dict) or depth > _MAX_SCHEMA_DEPTH:
        return set()

    declared = schema.get("type")
    if declared:
        names = [declared] if isinstance(declared, str) else declared
        return {"number" if name == "integer" else name for name in names}
    if "enum" in schema:
        return {_json_type(value) for value in schema["enum"]}
    if "const" in schema:
        return {_json_type(schema["const"])}

    subschemas = []
    for keyword in ("anyOf", "oneOf", "allOf"):
        subschemas.extend(schema.get(keyword, ()))
    if "$ref" in schema:
        subschemas.append(resolve_reference(schema["$ref"], root))

    types: set[str] = set()
    for subschema in subschemas:
        types |= allowed_types(subschema, root, depth + 1)
    return types


def resolve_reference(reference: str, root: Json) -> Any:
    """The schema at a pointer such as "#/$defs/Unit". None if there is none."""
    target: Any = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, dict):
            return None
        target = target.get(key)
    return target
