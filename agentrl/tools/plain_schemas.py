"""Tells quickly that a JSON Schema of the usual kind is valid. A data set may bring 100,000 different ones."""

from typing import Any

from agentrl.tools import patterns

JSON_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")

# The keywords of a plain schema that hold no schema, with the types that their values may have.
_PLAIN_KEYWORDS: dict[str, tuple[type, ...]] = {
    "description": (str,),
    "title": (str,),
    "format": (str,),
    "enum": (list,),
    "examples": (list,),
    "minimum": (int, float),
    "maximum": (int, float),
    "exclusiveMinimum": (int, float),
    "exclusiveMaximum": (int, float),
    "uniqueItems": (bool,),
    "deprecated": (bool,),
    "readOnly": (bool,),
    "writeOnly": (bool,),
    "$comment": (str,),
    "$ref": (str,),
}
_COUNT_KEYWORDS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_USUAL_DRAFTS = ("http://json-schema.org/draft-07/schema#", "https://json-schema.org/draft/2020-12/schema")
# The other keywords that those drafts put a rule on. Any further one, such as `default`, may hold anything.
_RARE_KEYWORDS = {
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
    "patternProperties",
    "if",
    "then",
    "else",
}
_RARE_KEYWORDS |= {"contains", "minContains", "maxContains", "dependencies", "dependentRequired", "dependentSchemas"}
_RARE_KEYWORDS |= {"contentEncoding", "contentMediaType", "contentSchema"}


def is_plain(schema: Any) -> bool:
    """Whether the schema is valid and has only common keywords. Where its references lead is not checked."""
    if not isinstance(schema, dict):
        return isinstance(schema, bool)
    return all(_is_plain_keyword(keyword, value) for keyword, value in schema.items())


def _is_plain_keyword(keyword: str, value: Any) -> bool:
    if keyword in _PLAIN_KEYWORDS:
        return type(value) in _PLAIN_KEYWORDS[keyword]
    if keyword in _COUNT_KEYWORDS:
        return type(value) is int and value >= 0

    match keyword:
        case "type":
            names = value if isinstance(value, list) and value else [value]
            return _are_distinct_strings(names) and all(name in JSON_TYPES for name in names)
        case "required":
            return _are_distinct_strings(value)
        case "properties" | "$defs" | "definitions":
            return isinstance(value, dict) and all(map(is_plain, value.values()))
        case "items" | "additionalProperties" | "propertyNames" | "not":
            return is_plain(value)
        case "anyOf" | "oneOf" | "allOf" | "prefixItems":
            return isinstance(value, list) and bool(value) and all(map(is_plain, value))
        case "multipleOf":
            return type(value) in (int, float) and value > 0
        case "pattern":
            return isinstance(value, str) and _is_pattern(value)
        case "$schema":
            return value in _USUAL_DRAFTS
    return keyword not in _RARE_KEYWORDS and not keyword.startswith("$")


def _are_distinct_strings(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value) and len(set(value)) == len(value)


def _is_pattern(text: str) -> bool:
    try:
        return patterns.check_pattern(text)
    except ValueError:
        return False
