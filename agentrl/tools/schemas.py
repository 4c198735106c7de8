"""Tool schemas, and the check of a call against them.

A schema has two forms. The bare one is {"name": ..., "description": ..., "parameters": ...}, and OpenAI's wrapped one
is {"type": "function", "function": BARE}. A variable named `function` holds the bare form.
"""

from collections.abc import Sequence
from typing import Any

from agentrl.episode import Call, Json
from agentrl.tools import validation

_NON_OBJECT_TYPES = ("string", "number", "integer", "array")
# Where Anthropic, MCP and Gemini keep the parameters.
_PARAMETER_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_TOOL_LIST_KEYS = ("tools", "functionDeclarations", "function_declarations")  # MCP's and Gemini's


def read_schema(value: Any, check: bool = True) -> Json:
    """A schema of either form, or as Anthropic, MCP or Gemini write it, in the wrapped form. Raises ValueError.

    Without `check`, its parameters need not be valid.
    """
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise ValueError('a tool is an object with a "name", a "description" and "parameters"')

    name = function["name"]
    function = {key: item for key, item in function.items() if item is not None}  # as SDKs dump what is unset
    if "parameters" not in function:
        function = _with_parameters_renamed(function)
    if not isinstance(function.get("description", ""), str):
        raise ValueError(f"the description of {name} must be a string")

    parameters = function.get("parameters", {})
    if not isinstance(parameters, dict) or str(parameters.get("type")).lower() in _NON_OBJECT_TYPES:
        raise ValueError(f"the parameters of {name} must be the JSON Schema of an object")
    if check and parameters:
        try:
            function["parameters"] = validation.checked_schema(parameters)
        except ValueError as error:
            raise ValueError(f"the parameters of {name} {error}") from None
    return {"type": "function", "function": function}


def listed_tools(value: Any) -> list[Any]:
    """The tools in a list, or in the objects in which MCP and Gemini list them. Any other value is one tool."""
    if isinstance(value, list):
        return [tool for item in value for tool in (listed_tools(item) if isinstance(item, dict) else [item])]
    if isinstance(value, dict) and "name" not in value:
        for key in _TOOL_LIST_KEYS:
            if isinstance(value.get(key), list):
                return listed_tools(value[key])
    return [value]


def _with_parameters_renamed(function: Json) -> Json:
    """What only their own clients read, such as MCP's annotations, is left out."""
    for key in _PARAMETER_KEYS:
        if key in function:
            kept = {name: function[name] for name in ("name", "description", "mock") if name in function}
            return kept | {"parameters": function[key]}

    # Under any other key, they would pass for a tool without parameters.
    for key, content in function.items():
        if isinstance(content, dict) and key != "mock":
            raise ValueError(f'the schema of {function["name"]} goes under "parameters", not "{key}"')
    return function


def call_error(call: Call, offered: Sequence[Json]) -> str | None:
    """Why a call must not run, or None if it is valid. `offered` holds schemas in the wrapped form."""
    if call.error:
        return call.error
    functions = {schema["function"]["name"]: schema["function"] for schema in offered}
    if call.name not in functions:
        return f"unknown tool {call.name!r}"
    return validation.find_error(call.arguments, functions[call.name].get("parameters", {}))
