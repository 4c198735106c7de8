"""A plugin is a schema in NAME.json and, in NAME.py beside it, a function with the tool's name."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from agentrl import strict_json
from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.files import content, read_text
from agentrl.settings import ToolSettings
from agentrl.tooling.pool import WorkerPool
from agentrl.tooling.schemas import read_schema


def _schema_files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"tools: there is no file or folder {path}")
    files = sorted(path.glob("*.json")) if path.is_dir() else [path]
    if not files or files[0].suffix != ".json":
        raise InputError(f"tools: {path} must be a tool's .json schema, or a folder that holds some")
    return [file.resolve() for file in files]


def _read_function(file: Path) -> Json:
    text = read_text(file)
    try:
        return read_schema(strict_json.loads(text))["function"]
    except ValueError as error:
        raise InputError(f"{file}: {error}") from None


@contextlib.contextmanager
def open_tools(paths: Sequence[str], settings: ToolSettings) -> Iterator[list[Tool]]:
    """The built-in tools and those at `paths`. Their processes end with the block."""
    roots = [content("tools")] * settings.builtin + [Path(path).expanduser() for path in paths]
    functions: list[Json] = []
    handlers: dict[str, tuple[str, list[str]]] = {}
    for file in dict.fromkeys(file for root in roots for file in _schema_files(root)):
        function = _read_function(file)
        name, handler = function["name"], file.with_suffix(".py")
        if name in handlers:
            raise InputError(f"{file}: the name {name} is taken by {handlers[name][0]}")
        if not handler.is_file():
            raise InputError(f"{file} has no handler. Define {name}() in {handler}.")
        functions.append(function)
        handlers[name] = str(handler), list(function.get("parameters", {}).get("properties", {}))
    with contextlib.closing(WorkerPool(handlers, settings)) as pool:
        yield [
            Tool(f["name"], f.get("description", ""), f.get("parameters", {}), functools.partial(pool.call, f["name"]))
            for f in functions
        ]
