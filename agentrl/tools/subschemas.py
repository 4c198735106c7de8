"""Walks and rewrites the schemas inside a JSON Schema. Values, such as a `default`, are never taken for schemas."""

from collections.abc import Callable, Iterator
from typing import Any

from agentrl.episode import Json

# The keywords that hold a schema or a list of them, and those that hold schemas by name.
SAME_VALUE_KEYWORDS = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")  # they apply to their parent's value
_DIRECT = {*SAME_VALUE_KEYWORDS, "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"}
_DIRECT |= {"additionalProperties", "unevaluatedProperties", "propertyNames"}
_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}


def all_schemas(schema: Any) -> Iterator[Json]:
    """The schema and all those inside it."""
    if isinstance(schema, list):
        for item in schema:
            yield from all_schemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword, value in schema.items():
            if keyword in _DIRECT:
                yield from all_schemas(value)
            elif keyword in _BY_NAME and isinstance(value, dict):
                yield from all_schemas(list(value.values()))


def rewritten(schema: Any, rewrite: Callable[[Json], None]) -> Any:
    """A copy of the schema. `rewrite` gets each schema in the copy, and may change its keywords."""
    if isinstance(schema, list):
        return [rewritten(item, rewrite) for item in schema]
    if not isinstance(schema, dict):
        return schema

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _DIRECT:
            copy[keyword] = rewritten(value, rewrite)
        elif keyword in _BY_NAME and isinstance(value, dict):
            copy[keyword] = {name: rewritten(item, rewrite) for name, item in value.items()}
    rewrite(copy)
    return copy
