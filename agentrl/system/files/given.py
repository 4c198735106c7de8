"""Objects that Python hands in where a setting otherwise names a file or a function.

The setting then holds a name, such as `<python>:is_right`, which config.yaml stores. The object travels with it.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any

from agentrl.errors import InputError

PREFIX = "<python>:"
FILES_FOLDER = "data"  # of a run, with the rows and texts that it was given
_DIGEST_CHARS = 12


class Given(str):
    """The name of an object, with the object. That is `bytes` for rows and texts, which a run stores as files."""

    value: Any

    def __new__(cls, name: str, value: Any) -> "Given":
        given = super().__new__(cls, PREFIX + name)
        given.value = value
        return given

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        """A copy is only the name, so that settings can be stored and sent whatever the object is."""
        return str, (str(self),)

    @property
    def name(self) -> str:
        return self.removeprefix(PREFIX)


def given_file(setting: str, content: bytes, suffix: str) -> Given:
    """Its name follows from its content, so that a resumed run can tell whether it is the same."""
    return Given(f"{setting}-{hashlib.sha256(content).hexdigest()[:_DIGEST_CHARS]}{suffix}", content)


def setting_of_file(spec: str) -> str:
    """The setting for which `given_file` made this name."""
    return re.sub(r"-\w+\.\w+$", "", spec.removeprefix(PREFIX))


def is_given(spec: object) -> bool:
    """Whether a setting's value names an object, whether or not that is at hand."""
    return isinstance(spec, str) and spec.startswith(PREFIX)


def given_object(spec: str, setting: str) -> Any:
    """The object. Raises InputError if there is only its name, as in the settings of a stored run."""
    if not isinstance(spec, Given):
        raise InputError(
            f"{setting}: the run got {spec.removeprefix(PREFIX)} as a Python object, which it can't store. Pass it "
            f"again to agentrl.train() or agentrl.evaluate(), or put it in a file and name that with --{setting}."
        )
    return spec.value


def replace_names(values: Any, replace: Callable[[str], str]) -> Any:
    """A copy of nested lists and dicts, in which each name of an object is replaced."""
    if isinstance(values, dict):
        return {key: replace_names(value, replace) for key, value in values.items()}
    if isinstance(values, list):
        return [replace_names(value, replace) for value in values]
    return replace(values) if is_given(values) else values


def find_given(values: Any) -> list[Given]:
    """The objects in nested lists and dicts."""
    if isinstance(values, dict):
        values = list(values.values())
    if isinstance(values, list):
        return [given for value in values for given in find_given(value)]
    return [values] if isinstance(values, Given) else []
