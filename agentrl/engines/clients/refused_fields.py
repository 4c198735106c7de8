"""What a request can do without, if an API refuses it.

Providers word their refusals in many ways, but nearly all name the field. So the name is looked for, and no phrase.
"""

import re
from collections.abc import Set
from typing import Any

from agentrl.episode import Json

_OPTIONAL_FIELDS = ("temperature", "stop", "tool_choice")

# Replies and calls are checked against the whole schema on our side. Everyday words come last, as the weakest evidence.
_SCHEMA_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"),
    *("minItems", "maxItems", "uniqueItems", "minProperties", "maxProperties", "propertyNames", "patternProperties"),
    *("additionalProperties", "$schema", "$id", "$comment", "nullable", "const", "examples"),
    *("title", "default", "pattern", "format"),
)
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LITERALS = ("enum", "const", "default", "examples")

# A limit that is only too high must not be renamed, since an API may ignore a name that it does not know.
_UNKNOWN_FIELD = re.compile(
    r"unsupported|deprecated|unrecogni[sz]ed|unknown|unexpected|not (supported|permitted|allowed)", re.IGNORECASE
)
_BOUND = re.compile(r"at most|too (large|high)|exceed|(greater|less|more) than|above|range|maximum|[<>]", re.IGNORECASE)
_STRUCTURED_OUTPUT = re.compile(r"schema|json|(?<![a-z])format|structured|grammar|guided|strict\b", re.IGNORECASE)


def find_refused(reason: str, body: Json, left_out: Set[str]) -> str | None:
    """What else to leave out of `body`, now that it has been refused for this reason. None if nothing would help."""
    suspects = [name for name in (*_OPTIONAL_FIELDS, *_SCHEMA_KEYWORDS) if _is_named(name, reason)]
    is_unknown = _is_named("max_tokens", reason) and _UNKNOWN_FIELD.search(reason) and not _BOUND.search(reason)
    if is_unknown or "max_completion_tokens" in reason:
        suspects.insert(0, "max_tokens")
    if _is_named("sampling", reason):
        suspects.append("temperature")
    if _STRUCTURED_OUTPUT.search(reason):
        suspects += ["json_schema", "response_format"]

    sent = leave_out(body, left_out)
    return next((name for name in suspects if leave_out(body, {*left_out, name}) != sent), None)


def leave_out(body: Json, names: Set[str]) -> Json:
    """The body without these fields and schema keywords, and with the nearest substitute where there is one."""
    sent = {name: value for name, value in body.items() if name not in names}
    if "max_tokens" in names:
        sent["max_completion_tokens"] = body["max_tokens"]

    if "response_format" in sent and "json_schema" in names:
        sent["response_format"] = {"type": "json_object"}
    keywords = names & set(_SCHEMA_KEYWORDS)
    for name in ("tools", "response_format"):
        if keywords and name in sent:
            sent[name] = _without_keywords(sent[name], keywords)
    return sent


def _is_named(name: str, reason: str) -> bool:
    """A name that is followed by its value, as in JSON, is only a part of the request that the reason repeats."""
    pattern = rf"(?<!\w){re.escape(name)}(_sequences|Sequences)?\b(?!\\*['\"]: ?[-\d\[{{])"
    return re.search(pattern, reason, re.IGNORECASE) is not None


def _without_keywords(schema: Any, keywords: Set[str]) -> Any:
    """A property that has a keyword's name stays."""
    if isinstance(schema, list):
        return [_without_keywords(item, keywords) for item in schema]
    if not isinstance(schema, dict):
        return schema

    kept = {key: value for key, value in schema.items() if key not in keywords}
    for key, value in kept.items():
        if key in _MAPS_OF_SCHEMAS and isinstance(value, dict):
            kept[key] = {name: _without_keywords(inner, keywords) for name, inner in value.items()}
        elif key not in _LITERALS:
            kept[key] = _without_keywords(value, keywords)
    return kept
