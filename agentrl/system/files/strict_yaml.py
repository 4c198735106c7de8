"""YAML without its silent surprises."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from agentrl.errors import InputError

# The bare words that are not strings, by YAML tag.
_BARE_WORDS = {
    "null": "null|~|",
    "bool": "[Tt]rue|TRUE|[Ff]alse|FALSE",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": "<<",
}


class UniqueKeys(yaml.SafeLoader):
    """A loader that refuses a repeated key, of which YAML would keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: list[Any] = []  # no set, since a key can be a list
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
            seen.append(key.value)
        return super().construct_mapping(node, deep)


class JsonValues(UniqueKeys):
    """A loader that reads a bare word as JSON would. So `no`, `02134`, `12:30` and `2025-03-07` stay strings."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]


for _tag, _pattern in _BARE_WORDS.items():
    JsonValues.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None)


def loads(text: str, path: Path, loader: type[UniqueKeys] = JsonValues) -> Any:
    """The value in `text`. Raises InputError, which names `path` and the line."""
    try:
        return yaml.load(text, loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        where = str(path)
        mark = getattr(error, "problem_mark", None)
        if mark:
            where += f":{mark.line + 1}"
        problem = getattr(error, "problem", error)
        raise InputError(f"{where}: not valid YAML: {problem}") from None
