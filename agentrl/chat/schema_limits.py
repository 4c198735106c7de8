"""Refuses the schemas on which llguidance would run out of time, memory or stack, and take the process with it."""

from collections.abc import Iterable
from typing import Any

from agentrl.chat.argument_types import resolve_reference
from agentrl.chat.masks import GrammarError
from agentrl.episode import Json

MAX_COUNTS = 10_000  # it writes a rule for each item of a bounded array
MAX_DEPTH = 128  # of JSON's objects and arrays, with each $ref followed
MAX_PROPERTIES = 1000  # of one object, since the time grows much faster than their number

_COUNTS = ("minItems", "maxItems", "minProperties", "maxProperties")
_PROPERTIES = ("properties", "required")


def check_limits(schemas: Iterable[Json]) -> None:
    """Raises GrammarError."""
    counts = 0.0
    for schema in schemas:
        walk = _Walk(schema)
        walk.height(schema, depth=0)
        counts += walk.counts
    if counts > MAX_COUNTS:
        raise GrammarError(f"the limits on numbers of items and properties can add up to at most {MAX_COUNTS:,}")


class _Walk:
    """Visits each part of a schema once."""

    def __init__(self, root: Json) -> None:
        self.counts = 0.0
        self._root = root
        self._heights: dict[int, int] = {}  # by a part's id

    def height(self, part: Any, depth: int) -> int:
        """How many levels lie below a part that stands at that depth."""
        if not isinstance(part, dict | list):
            return 0
        if id(part) not in self._heights and depth < MAX_DEPTH:
            self._heights[id(part)] = 0  # for a reference back to it
            self._heights[id(part)] = 1 + max(
                (self.height(child, depth + 1) for child in self._children(part)), default=0
            )
        if depth + self._heights.get(id(part), 1) > MAX_DEPTH:
            raise GrammarError(f"with its references followed, it is nested more than {MAX_DEPTH} deep")
        return self._heights[id(part)]

    def _children(self, part: Json | list[Any]) -> list[Any]:
        if isinstance(part, list):
            return part
        self.counts += sum(min(part[key], 2 * MAX_COUNTS) for key in _COUNTS if isinstance(part.get(key), int | float))
        if any(isinstance(part.get(key), dict | list) and len(part[key]) > MAX_PROPERTIES for key in _PROPERTIES):
            raise GrammarError(f"an object can have at most {MAX_PROPERTIES:,} properties")
        reference = part.get("$ref")
        return [*part.values(), resolve_reference(reference, self._root) if isinstance(reference, str) else None]
