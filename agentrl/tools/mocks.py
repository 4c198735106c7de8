"""A tool that answers from a table in its schema file."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentrl.episode import Json
from agentrl.system.files.strict_json import frozen
from agentrl.tools.validation import find_error


def mock_handler(table: Any, function: Json) -> Callable[[Json], Awaitable[Any]]:
    """The `run` of a mock tool. Raises ValueError if the table is malformed.

    The first entry whose `arguments` are all in the call gives its `result` or `error`.
    """
    _check_table(table, function.get("parameters", {}))

    async def run(arguments: Json) -> Any:
        passed = _argument_set(arguments)
        for entry in table:
            if _argument_set(entry.get("arguments", {})) <= passed:
                if "result" in entry:
                    return entry["result"]
                return {"error": entry["error"]}
        raise LookupError("there is no result for these arguments")

    return run


def _argument_set(arguments: Json) -> set[tuple[str, Any]]:
    return {(name, frozen(value)) for name, value in arguments.items()}


def _check_table(table: Any, parameters: Json) -> None:
    if not isinstance(table, list) or not table:
        raise ValueError('"mock" must be a list of entries such as {"arguments": {...}, "result": ...}')

    # An entry may leave out required arguments, but those that it has must be known and of the right type.
    entry_schema = {
        key: value for key, value in parameters.items() if key in ("properties", "$defs", "definitions", "$schema")
    }
    if "properties" in entry_schema:
        entry_schema["additionalProperties"] = False

    for index, entry in enumerate(table):
        if not _is_well_formed(entry):
            raise ValueError(f'mock[{index}] must have a "result" or an "error", and may have an "arguments" object')
        reason = find_error(entry.get("arguments", {}), entry_schema)
        if reason:
            raise ValueError(f"mock[{index}] could never match: {reason}")


def _is_well_formed(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("arguments", {}), dict):
        return False
    other_keys = set(entry) - {"arguments"}
    return other_keys in ({"result"}, {"error"})
