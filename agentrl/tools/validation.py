"""Checks JSON Schemas, and values against them, with jsonschema.

It differs from that library where schemas as people write them need it: patterns are ECMA-262's and have a time limit,
`multipleOf` counts in decimals, OpenAPI's `nullable` holds, and a schema that names no draft may be of an older one.
The library is imported late, since `make gpu` runs on hosts without it.
"""

import functools
import json
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

from agentrl.episode import Json
from agentrl.tools import patterns
from agentrl.tools.plain_schemas import JSON_TYPES, is_plain
from agentrl.tools.subschemas import SAME_VALUE_KEYWORDS, all_schemas, rewritten

_LATEST_DRAFT = "https://json-schema.org/draft/2020-12/schema"


class _Compiled(NamedTuple):
    validator: Any
    has_key_patterns: bool


def checked_schema(schema: Json) -> Json:
    """The schema, with JSON's names for Gemini's types.

    If it is not valid, it raises a ValueError whose message completes the sentence "The parameters ...".
    """
    if is_plain(schema):
        _check_references(schema)
        return schema
    schema = rewritten(schema, _lower_type)
    _compile(json.dumps(schema))
    return schema


def _lower_type(schema: Json) -> None:
    declared = schema.get("type")
    if isinstance(declared, str) and declared.lower() in JSON_TYPES:
        schema["type"] = declared.lower()


def find_error(value: Json, schema: Json) -> str | None:
    """Where and why the value breaks the schema, or None if it fits."""
    import jsonschema

    compiled = _compile(json.dumps(schema))
    validator = compiled.validator
    originals: dict[str, str] = {}
    try:
        if compiled.has_key_patterns:
            resolve = functools.partial(_resolve_key_patterns, keys=set(_keys_in(value)), originals=originals)
            validator = _validator(type(validator), rewritten(validator.schema, resolve))
        error = jsonschema.exceptions.best_match(validator.iter_errors(value))
    except patterns.PatternTooSlow as slow:
        return f"arguments: {slow}"
    except (RecursionError, OverflowError):  # a very deep value, or an integer beyond floats
        return "arguments: they can't be checked against the schema"
    if error is None:
        return None

    message = error.message
    for stand_in, original in originals.items():
        message = message.replace(repr(stand_in), repr(original))
    location = ".".join(str(part) for part in error.absolute_path) or "arguments"
    return f"{location}: {message}"


def has_patterns(schema: Json) -> bool:
    """Whether a check against the schema may have to wait for a regular expression."""
    return any("pattern" in part or "patternProperties" in part for part in all_schemas(schema))


@functools.lru_cache(maxsize=4096)
def _compile(schema_text: str) -> _Compiled:
    """The schema comes as text, since a dict can't be the key of a cache."""
    import jsonschema

    schema = json.loads(schema_text)
    draft: Any
    if is_plain(schema):
        draft = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    else:
        draft = find_draft(schema)
    _check_references(schema, draft.ID_OF(draft.META_SCHEMA))

    schema = rewritten(schema, _prepare)
    has_key_patterns = any("patternProperties" in part for part in all_schemas(schema))
    return _Compiled(_validator(_extended(draft), schema), has_key_patterns)


def _validator(validator_class: Any, schema: Json) -> Any:
    import referencing

    return validator_class(schema, registry=referencing.Registry())  # which is empty, so that nothing is ever fetched


def find_draft(schema: Json) -> Any:
    """The library's validator class for the draft that the schema names, or else for the latest that it is valid in."""
    import jsonschema

    drafts: list[Any] = [jsonschema.Draft202012Validator, jsonschema.Draft7Validator, jsonschema.Draft4Validator]
    if isinstance(schema.get("$schema"), str):
        drafts = [jsonschema.validators.validator_for(schema, drafts[0])]
    formats = jsonschema.FormatChecker(formats=())
    formats.checks("regex", raises=ValueError)(patterns.check_pattern)

    errors = []
    for draft in drafts:
        try:
            draft.check_schema(schema, format_checker=formats)
            break
        except jsonschema.SchemaError as error:
            errors.append(error.message)
    else:
        raise ValueError(f"are no JSON Schema: {errors[0]}")

    # Each older draft ignores what it does not know, so it would also pass the mistakes in newer keywords.
    if errors and not any(map(_has_older_form, all_schemas(schema))):
        raise ValueError(f"are no JSON Schema: {errors[0]}")
    return draft


def _has_older_form(schema: Json) -> bool:
    """A tuple as draft 7 writes it, or a bound as draft 4 and OpenAPI 3.0 do."""
    bounds = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
    return isinstance(schema.get("items"), list) or any(isinstance(bound, bool) for bound in bounds)


def _check_references(schema: Json, draft_id: str = _LATEST_DRAFT) -> None:
    """A broken reference fails here, and not at some later call."""
    referring = [part for part in all_schemas(schema) if "$ref" in part or "$dynamicRef" in part]
    if not referring:
        return

    import referencing.exceptions
    import referencing.jsonschema

    specification = referencing.jsonschema.specification_with(draft_id)
    resolver = referencing.Registry().resolver_with_root(specification.create_resource(schema))
    cleared: set[int] = set()

    def look_up(reference: str) -> Any:
        try:
            target = resolver.lookup(reference).contents
        except (referencing.exceptions.Unresolvable, ValueError, TypeError, AttributeError):
            target = None
        if not isinstance(target, dict | bool):
            raise ValueError(f"refer to {reference}, which is not in its schema")
        return target

    def follow(part: Any, path: set[int]) -> None:
        """Goes through the schemas that apply to one and the same value, where a circle would never end."""
        if not isinstance(part, dict) or id(part) in cleared:
            return
        if id(part) in path:
            raise ValueError("have a $ref that only leads back to itself")
        successors = [look_up(part[key]) for key in ("$ref", "$dynamicRef") if key in part]
        for keyword in SAME_VALUE_KEYWORDS:
            value = part.get(keyword)
            successors += value if isinstance(value, list) else [value]
        for successor in successors:
            follow(successor, path | {id(part)})
        cleared.add(id(part))

    try:
        for part in referring:
            follow(part, set())
    except RecursionError:
        raise ValueError("have too long a chain of $ref") from None


def _prepare(schema: Json) -> None:
    schema.pop("$schema", None)  # at a $ref to here, it would bring back the library's own validator
    if schema.get("nullable") is not True:
        return
    others = {key: schema.pop(key) for key in ("$ref", "const", *SAME_VALUE_KEYWORDS) if key in schema}
    if others:
        schema["anyOf"] = [{"type": "null"}, others]
    if isinstance(schema.get("type"), str | list):
        names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        schema["type"] = list(dict.fromkeys([*names, "null"]))
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]


@functools.cache
def _extended(draft: Any) -> Any:
    import jsonschema

    def pattern(validator: Any, expression: str, value: Any, schema: Json) -> Iterator[Any]:
        if isinstance(value, str) and not patterns.matches(expression, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {expression!r}")

    def multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Iterator[Any]:
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")

    return jsonschema.validators.extend(draft, {"pattern": pattern, "multipleOf": multiple_of})


def _resolve_key_patterns(schema: Json, keys: set[str], originals: dict[str, str]) -> None:
    """Replaces each pattern for keys with a list of the `keys` that it matches.

    Three of the library's keywords run these patterns through Python's own engine, for which such a list is harmless.
    """
    if "patternProperties" not in schema:
        return
    resolved = {}
    for pattern, subschema in schema["patternProperties"].items():
        matching = [re.escape(key) + r"\Z" for key in sorted(keys) if patterns.matches(pattern, key)]
        stand_in = rf"(?#{len(originals)})\A(?:{'|'.join(matching) or '(?!)'})"
        originals[stand_in] = pattern
        resolved[stand_in] = subschema
    schema["patternProperties"] = resolved


def _keys_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys_in(item)
