"""The grammar of arguments in a syntax that writes them field by field, and not as a JSON object.

llguidance compiles only JSON itself. What it can't be given is written out here, from fewer of a schema's keywords.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from agentrl.chat.argument_types import allowed_types, resolve_reference
from agentrl.chat.lark import ANY_TEXT, LarkWriter, holding, quoted, regex
from agentrl.chat.literals import GEMMA_QUOTE
from agentrl.chat.masks import GrammarError
from agentrl.episode import Json

PLAIN_NAME = re.compile(r"[\w./@$-]+")  # every syntax reads such a name back

_ANY_KEY = regex(r"\w{1,64}")
_TYPES = ("string", "number", "boolean", "null", "array", "object")
_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_MAX_DEPTH = 16  # of references and unions within each other
_MAX_CASES = 2**14
_MAX_FIELDS = 256  # each refers to the next, and llguidance follows them on its stack

# The keywords that say what is valid. All others only describe.
_WRITTEN_OUT = {
    *("$ref", "anyOf", "type", "enum", "const", "pattern", "minLength", "maxLength"),
    *("items", "minItems", "maxItems", "properties", "required", "additionalProperties"),
}
_FOR_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ONLY_IN_JSON = {
    *("oneOf", "allOf", "not", "if", "format", "prefixItems", "contains", "uniqueItems", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_KEYWORDS = _WRITTEN_OUT | _FOR_NUMBERS | _ONLY_IN_JSON


class Punctuation(NamedTuple):
    """What stands around fields: OPENER key COLON value COMMA key COLON value, and then the end."""

    opener: str
    colon: str
    comma: str
    value_end: str = ""  # where values are bare text, what follows each


_GEMMA_OBJECT = Punctuation("{", ":", ",")


class FieldWriter:
    """Writes the rules for one tool's `parameters`. `style` is its syntax's `arguments`. Raises GrammarError."""

    def __init__(self, lark: LarkWriter, parameters: Json, style: str, punctuation: Punctuation) -> None:
        self._lark = lark
        self._root = parameters
        self._punctuation = punctuation
        self._value = {"tags": self._bare_value, "python": self._json_value, "gemma": self._gemma_value}[style]
        self._gemma_rules: dict[str, str] = {}  # by schema
        self._field_count = 0

    def arguments(self, end: str, empty_end: str) -> str:
        """The fields and then `end`, or just `empty_end`."""
        objects = [case for case in self._cases(self._root) if case.get("type") == "object"]
        if not objects:
            raise GrammarError("its parameters are not an object's")
        return self._lark.rule(
            *(self._fields(case, self._punctuation, self._value, end, empty_end) for case in objects)
        )

    def _fields(self, schema: Json, marks: Punctuation, value: Callable[[Any], str], end: str, empty_end: str) -> str:
        lark = self._lark
        others = schema.get("additionalProperties", True)
        required = schema.get("required", [])
        declared = schema.get("properties", {})
        properties = declared | {key: others for key in required if key not in declared}
        if not properties and "properties" not in schema and others is not False:
            field = f"{lark.terminal(_ANY_KEY)} {lark.literal(marks.colon)} {value(others)}"
            return lark.rule(
                f"{lark.literal(marks.opener)} {field} ({lark.literal(marks.comma)} {field})* {end}", empty_end
            )

        self._field_count += len(properties)
        if self._field_count > _MAX_FIELDS:
            raise GrammarError(f"in this model's calls, a tool can have at most {_MAX_FIELDS} parameters")

        # From the last key to the first: what may follow from there, before any field is written and after.
        as_first, as_later = empty_end, end
        for key, subschema in reversed(properties.items()):
            if not PLAIN_NAME.fullmatch(key):
                raise GrammarError(f"this model's calls can't have a parameter named {key[:100]!r}")
            rest = f"{value(subschema)} {as_later}"
            first = f"{lark.literal(marks.opener + key + marks.colon)} {rest}"
            later = f"{lark.literal(marks.comma + key + marks.colon)} {rest}"
            if key in required:
                as_first, as_later = lark.rule(first), lark.rule(later)
            else:
                as_first, as_later = lark.rule(first, as_first), lark.rule(later, as_later)
        return as_first

    def _json_value(self, schema: Any) -> str:
        """The reader of Python's literals takes JSON's too."""
        schema = _as_object(schema)
        if '"$ref"' in json.dumps(schema):
            schema = schema | {key: self._root[key] for key in _DEFINITIONS if key in self._root}
            if _OTHER_REFERENCE.search(json.dumps(schema)):
                raise GrammarError("in this model's calls, a $ref must point into $defs")
        return self._lark.json(schema)

    def _bare_value(self, schema: Any) -> str:
        """A string has no quotes, and all else is JSON."""
        end = self._punctuation.value_end
        types = allowed_types(schema, self._root)
        if types and "string" not in types:
            return f"{self._json_value(schema)} {self._lark.literal(end)}"

        cases = self._cases(schema)
        if {"type": "string"} in cases and all(case.keys() == {"type"} for case in cases):
            texts = [ANY_TEXT]  # whichever type it is read as, it fits
        else:
            texts = [_bare_text(case) for case in cases]
        return self._lark.terminal(f"({' | '.join(texts)}) & ~{holding([end.strip()])}", then=end)

    def _gemma_value(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._gemma_rules:
            name = self._gemma_rules[key] = self._lark.declare()
            self._lark.define(name, *self._gemma_alternatives(self._cases(schema)))
        return self._gemma_rules[key]

    def _gemma_alternatives(self, cases: list[Json]) -> Iterator[str]:
        """All strings share one terminal, and so do all other constants, since a long enum would be slow."""
        lark = self._lark
        if strings := " | ".join(_bare_text(case) for case in cases if case["type"] == "string"):
            text = lark.terminal(f"({strings}) & ~{holding([GEMMA_QUOTE])}", then=GEMMA_QUOTE)
            yield f"{lark.literal(GEMMA_QUOTE)} {text}"
        others = [case for case in cases if case["type"] != "string"]
        if constants := " | ".join(_bare_text(case) for case in others if "const" in case):
            yield lark.terminal(constants)
        yield from (self._gemma_case(case) for case in others if "const" not in case)

    def _gemma_case(self, case: Json) -> str:
        lark = self._lark
        if case["type"] not in ("array", "object"):
            return lark.json(case)
        if case["type"] == "object":
            return self._fields(case, _GEMMA_OBJECT, self._gemma_value, quoted("}"), quoted("{}"))

        least, most = case.get("minItems", 0), case.get("maxItems")
        if most == 0:
            return '"[" "]"'
        item = self._gemma_value(case.get("items", {}))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _cases(self, schema: Any, depth: int = 0) -> list[Json]:
        """The schema as alternatives that each have one type, and none of the keywords that only describe."""
        schema = {key: value for key, value in _as_object(schema).items() if key in _KEYWORDS}
        if unsupported := schema.keys() & _ONLY_IN_JSON:
            raise GrammarError(f"this model's calls are not JSON, and can't be held to {min(unsupported)} there")
        if depth > _MAX_DEPTH:
            raise GrammarError("its references and unions are nested too deeply")

        if "$ref" in schema or "anyOf" in schema:
            members = [resolve_reference(schema.pop("$ref"), self._root)] if "$ref" in schema else schema.pop("anyOf")
            cases = [case for member in members for case in self._cases(member, depth + 1)]
            if len(cases) > _MAX_CASES:
                raise GrammarError(f"a union has more than {_MAX_CASES:,} alternatives")
            if schema:
                raise GrammarError(f"in this model's calls, {min(schema)} can't stand beside $ref or anyOf")
            return cases

        types = schema.get("type", _TYPES)
        types = [types] if isinstance(types, str) else types
        if "enum" not in schema and "const" not in schema:
            return [schema | {"type": name} for name in types]
        values = schema["enum"] if "enum" in schema else [schema["const"]]
        typed = [{"const": value, "type": min(allowed_types({"const": value}, {}))} for value in values]
        cases = [case for case in typed if case["type"] in allowed_types({"type": types}, {})]
        if not cases:
            raise GrammarError("an enum of it allows no value")
        return cases


def _as_object(schema: Any) -> Json:
    if schema is True:
        return {}
    if not isinstance(schema, dict):
        raise GrammarError("a part of it allows no value")
    return schema


def _bare_text(case: Json) -> str:
    """A terminal for one alternative, as text without quotes."""
    if "const" in case:
        return quoted(case["const"] if case["type"] == "string" else json.dumps(case["const"]))
    if case["type"] == "null":
        return quoted("null")
    if case["type"] != "string":
        raise GrammarError(f"this model's calls have no quotes, and so can't tell a string from a {case['type']}")

    conditions = [regex(f"(?s:.{{{case.get('minLength', 0)},{case.get('maxLength', '')}}})")]
    if "pattern" in case:
        pattern = case["pattern"]
        before = "" if pattern.startswith("^") else "(?s:.*)"
        after = "" if pattern.endswith("$") and not pattern.endswith(r"\$") else "(?s:.*)"
        inner = pattern[0 if before else 1 : None if after else -1]
        conditions.append(regex(f"{before}(?:{inner}){after}"))
    return f"({' & '.join(conditions)})"
