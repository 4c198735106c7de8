"""JSON without the values that `json` lets through and later code chokes on.

Refused are NaN and infinity, huge integers, repeated keys, lone surrogates and deep nesting.
"""

import json
import math
from collections.abc import Hashable
from typing import Any

MAX_DEPTH = 64
MAX_INTEGER_DIGITS = 4000


def loads(text: str) -> Any:
    """The one value in `text`. Raises only ValueError."""
    text = text.strip()
    value, end = read_at(text, 0)
    if end < len(text):
        raise ValueError(f"Extra data at character {end + 1}")
    return value


def read_at(text: str, start: int) -> tuple[Any, int]:
    """Like `JSONDecoder.raw_decode`: the value at `start`, and the index after it. Raises only ValueError."""
    try:
        value, end = _DECODER.raw_decode(text, start)
        source = text[start:end]
        source.encode()  # fails on a lone surrogate that is not escaped

        # Walking the value is slow, and its source can usually rule out both faults.
        may_hold_surrogate = "\\ud" in source or "\\uD" in source
        if may_hold_surrogate or source.count("[") + source.count("{") > MAX_DEPTH:
            _check_strings_and_depth(value)
    except RecursionError:
        raise ValueError(f"nested more than {MAX_DEPTH} deep") from None
    except UnicodeEncodeError:
        raise ValueError("a string holds a lone surrogate") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg.removesuffix(' at')} at character {error.pos - start + 1}") from None
    return value, end


def dumps(value: Any) -> str:
    """The value as one line of JSON, with non-ASCII text left as it is."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def frozen(value: Any) -> Hashable:
    """A hashable form of the value, which is equal where JSON values are: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, frozen(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(frozen, value))
    return isinstance(value, bool), value


def scalars_in(value: Any) -> list[str | int | float | bool]:
    """The values at any depth, in their order. Nulls are left out."""
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in scalars_in(item)]
    return [] if value is None else [value]


def _check_strings_and_depth(value: Any, depth: int = 0) -> None:
    """Raises UnicodeEncodeError for a lone surrogate, and RecursionError for deep nesting."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, dict):
        for item in [*value, *value.values()]:
            _check_strings_and_depth(item, depth + 1)
    elif isinstance(value, list):
        for item in value:
            _check_strings_and_depth(item, depth + 1)


def _parse_finite_float(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _parse_bounded_integer(text: str) -> int:
    if len(text) > MAX_INTEGER_DIGITS:
        raise ValueError(f"an integer has more than {MAX_INTEGER_DIGITS:,} digits")
    return int(text)


def _object_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"the key {key!r} appears twice")
        result[key] = value
    return result


_DECODER = json.JSONDecoder(
    parse_float=_parse_finite_float,
    parse_constant=_parse_finite_float,
    parse_int=_parse_bounded_integer,
    object_pairs_hook=_object_with_unique_keys,
)
