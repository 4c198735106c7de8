"""JSON Schema from the look-alikes in public data, which name Python's types or list their parameters flat."""

import re
from typing import Any

from agentrl.episode import Json

_TYPES = {
    **{name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")},
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def _typed(schema: Any, unknown: str | None) -> Any:
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    if isinstance(written := schema.get("type"), str):
        kind = _TYPES.get(re.split(r"\W", written)[0].lower(), unknown)
        result = {**result, "type": kind} if kind else {key: value for key, value in result.items() if key != "type"}
        inner = re.match(r"(?:list|set)\[(.+)\]", written, re.IGNORECASE)
        if inner and "items" not in schema:
            result["items"] = {"type": inner[1]}
    if isinstance(result.get("properties"), dict):
        result["properties"] = {name: _typed(value, unknown) for name, value in result["properties"].items()}
    if "items" in result:
        result["items"] = _typed(result["items"], unknown)
    return result


def _required(parameter: Json) -> bool:
    optional = "optional" in str(parameter.get("type")).lower() or "default" in parameter
    return parameter.get("required", not optional) is True


def repaired(tool: Any, unknown: str | None = None) -> Any:
    """`unknown` is the type for one that JSON lacks. What is no tool at all is left for `read_schema` to refuse."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not isinstance(parameters := function.get("parameters"), dict):
        return tool
    values = parameters.values()
    if all(isinstance(value, dict) for value in values) and all(isinstance(v.get("type"), str) for v in values):
        flagged = any("required" in value for value in values)  # then a parameter without the flag is optional
        parameters = {
            "type": "object",
            "properties": {name: {k: v for k, v in p.items() if k != "required"} for name, p in parameters.items()},
            "required": [name for name, p in parameters.items() if _required(p) and (not flagged or "required" in p)],
        }
    return {**function, "parameters": _typed(parameters, unknown)}
