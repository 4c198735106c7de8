"""The Berkeley Function Calling Leaderboard's rules for one call. Its gold lists each parameter's allowed values."""

import re
from collections.abc import Callable
from typing import Any

from agentrl.episode import Json

LEFT_OUT = ""  # among the allowed values, it says that the parameter is optional
Fold = Callable[[str], str]
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


def fold_loosely(text: str) -> str:
    """How BFCL compares strings. It makes "-3" equal to "3", so it is never used for a reward."""
    return re.sub(r"[ ,./\-_*^]", "", text).lower().replace("'", '"')


def _gold_type(allowed: list[Any]) -> type | None:
    return next((type(value) for value in allowed if value != LEFT_OUT), None)


def _items_fit(items: list[Any], option: Any, kind: type) -> bool:
    return not isinstance(option, list) or set(map(type, items)) <= {kind, _gold_type(option)}


def _object_fits(value: Any, allowed: Any, same: Callable[[Any], Any]) -> bool:
    if not isinstance(value, dict) or not isinstance(allowed, dict):
        return False
    options = {key: list(map(same, each if isinstance(each, list) else [each])) for key, each in allowed.items()}
    return all(same(item) in options.get(key, ()) for key, item in value.items()) and all(
        key in value or LEFT_OUT in each for key, each in options.items()
    )


def value_fits(value: Any, allowed: list[Any], schema: Json, fold: Fold) -> bool:
    def same(item: Any) -> Any:
        return fold(item) if isinstance(item, str) else item

    kind = _TYPES.get(str(schema.get("type")), str)
    inner = _TYPES.get(str(schema.get("items", {}).get("type"))) if kind is list else None
    if kind is float and type(value) is int and abs(value) < 1e308:
        value = float(value)
    if type(value) not in (kind, _gold_type(allowed)):
        return False
    if inner and type(value) is list and not any(_items_fit(value, option, inner) for option in allowed):
        return False
    if _gold_type(allowed) not in (None, kind):  # gold that breaks its own schema is compared as it stands
        return value in allowed
    if kind is dict:
        return any(_object_fits(value, option, same) for option in allowed)
    if kind is not list:
        return same(value) in map(same, allowed)
    lists = [option for option in allowed if isinstance(option, list | str) and len(option) == len(value)]
    if inner is dict:
        return any(all(_object_fits(*pair, same) for pair in zip(value, option, strict=True)) for option in lists)
    return any(list(map(same, value)) == list(map(same, option)) for option in lists)


def fault(arguments: Json, allowed: Json, parameters: Json, fold: Fold = fold_loosely) -> str | None:
    """What is wrong with the arguments of a call to the right tool, if anything."""
    properties = parameters.get("properties", {})
    needed = [*parameters.get("required", ()), *(key for key in allowed if LEFT_OUT not in allowed[key])]
    for key in (key for key in needed if key not in arguments):
        return f"{key} is missing"
    for key, value in arguments.items():
        if key not in properties or key not in allowed:
            return f"{key} is not expected"
        if not value_fits(value, allowed[key], properties[key], fold):
            return f"{key} is wrong"
    return None


def _plain(value: Any) -> Any:
    """Objects inside a gold value list allowed values too."""
    if isinstance(value, dict):
        firsts = {key: each[:1] if isinstance(each, list) else [each] for key, each in value.items()}
        return {key: first[0] for key, first in firsts.items() if first not in ([], [LEFT_OUT])}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def example(allowed: Json, parameters: Json) -> Json:
    """Arguments that pass, if any do: for each parameter, the first allowed value that does."""
    properties, arguments = parameters.get("properties", {}), {}
    for key, options in allowed.items():
        values = [_plain(option) for option in options]
        passing = [v for v in values if key in properties and value_fits(v, options, properties[key], str)]
        if LEFT_OUT in options and key not in parameters.get("required", ()):
            passing = values = [value for value in passing if value != LEFT_OUT and options[0] != LEFT_OUT]
        for value in (passing or values)[:1]:
            arguments[key] = value
    return arguments


def read_gold(value: Any) -> tuple[str, Json]:
    """One entry of `ground_truth`: the tool's name and its allowed values."""
    if isinstance(value, dict) and len(value) == 1:
        [(name, allowed)] = value.items()
        if isinstance(allowed, dict) and all(isinstance(options, list) for options in allowed.values()):
            return name, allowed
    raise ValueError('an entry looks like {"NAME": {"PARAMETER": [ALLOWED, ...]}}')
