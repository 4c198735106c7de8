"""From the values of --tools to the sources that they name. None of the user's code runs here."""

import re
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files import strict_json, strict_yaml
from agentrl.system.files.reading import read_text
from agentrl.tools.functions import ENTRY_POINT_GROUP
from agentrl.tools.schemas import listed_tools, read_schema

SCHEMA_SUFFIXES = (".json", ".yaml", ".yml")

_DECORATOR = re.compile(r"^[ \t]*@(?:agentrl\.)?tool\b", re.MULTILINE)
_MCP_FIELD_TYPES = {"command": str, "url": str, "args": list, "env": dict, "headers": dict, "cwd": str, "shared": bool}


class ToolSource(TypedDict):
    """Where one or more tools are defined. It is a dict, since it goes to a worker as JSON.

    The kinds:
        mock: a schema with a table of results.
        schema: a schema, with its handler in a Python file of the same name.
        file: a Python file with decorated functions.
        entry_point: the functions of an installed package.
        mcp: an MCP server.
    """

    kind: Literal["mock", "schema", "file", "entry_point", "mcp"]
    where: str  # how messages name it
    function: NotRequired[Json]  # mock, schema: the schema in the bare form
    table: NotRequired[Any]  # mock
    path: NotRequired[str]  # schema, file: the Python file
    name: NotRequired[str]  # entry_point
    server: NotRequired[Json]  # mcp: an entry of mcpServers


def find_sources(name: str) -> list[ToolSource]:
    """The sources that one value of --tools names: an MCP server's URL, a file, a folder or an entry point."""
    if name.startswith(("http://", "https://")):
        return [_url_source(name)]

    path = Path(name).expanduser()
    if not path.exists():
        return [_entry_point_source(name, path)]

    sources = []
    for file in _tool_files(path):
        sources.extend(_read_sources(file.resolve()))
    if not sources:
        raise InputError(f"tools: {path} holds no schema (.json or .yaml) and no function with @agentrl.tool")
    return sources


def _url_source(url: str) -> ToolSource:
    if "@" in url or "?" in url:  # settings are stored with the run, so they must hold no secret
        raise InputError("tools: a URL with a key or a query goes in an mcpServers file, as ${VARIABLE}")
    return ToolSource(kind="mcp", where=f"the MCP server at {url}", server={"url": url})


def _entry_point_source(name: str, missing_path: Path) -> ToolSource:
    installed = metadata.entry_points(group=ENTRY_POINT_GROUP).names
    if name in installed:
        return ToolSource(kind="entry_point", where=f"the entry point {name}", name=name)

    message = f"tools: there is no file or folder {missing_path}."
    if installed:
        message += f" Installed plugins: {', '.join(sorted(installed))}."
    raise InputError(message)


def _tool_files(path: Path) -> list[Path]:
    """The files that define the tools of a file or folder."""
    if path.is_dir():
        visible = sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith("."))
        return [file for file in visible if _is_schema_file(file) or _has_decorator(file)]

    if path.suffix == ".py":
        # A plain handler is reached through the schema beside it.
        candidates = [path.with_suffix(suffix) for suffix in SCHEMA_SUFFIXES]
        schema_files = [file for file in candidates if file.is_file()]
        if schema_files and not _has_decorator(path):
            return schema_files
        return [path]

    return [path] if _is_schema_file(path) else []


def _is_schema_file(file: Path) -> bool:
    return file.suffix.lower() in SCHEMA_SUFFIXES


def _has_decorator(file: Path) -> bool:
    """Judged by the file's text, so that other scripts in a folder of tools are never run."""
    if file.suffix != ".py":
        return False
    text = read_text(file)
    return _DECORATOR.search(text) is not None and "agentrl" in text


def _read_sources(file: Path) -> list[ToolSource]:
    if file.suffix == ".py":
        return [ToolSource(kind="file", where=str(file), path=str(file))]

    content = _read_schema_file(file)
    try:
        if isinstance(content, dict) and "mcpServers" in content:
            return _mcp_sources(content["mcpServers"], file)
        return [_schema_source(schema, file) for schema in listed_tools(content)]
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: {error}") from None


def _read_schema_file(file: Path) -> Any:
    """The content of a JSON or YAML file, as a JSON value."""
    text = read_text(file)
    try:
        if file.suffix.lower() != ".json":
            text = strict_json.dumps(strict_yaml.loads(text, file))  # refuses what only YAML can hold
        return strict_json.loads(text)
    except InputError:  # it already names the file and the line
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"{file}: {error}") from None


def _schema_source(schema: Any, file: Path) -> ToolSource:
    function = read_schema(schema)["function"]
    if "mock" in schema or "mock" in function:
        table = schema.get("mock", function.get("mock"))
        return ToolSource(kind="mock", where=str(file), function=function, table=table)

    handler_file = file.with_suffix(".py")
    if not handler_file.is_file():
        raise ValueError(f'it has no handler. Define {function["name"]}() in {handler_file}, or add a "mock" table.')
    return ToolSource(kind="schema", where=str(file), function=function, path=str(handler_file))


def _mcp_sources(servers: Any, file: Path) -> list[ToolSource]:
    malformed = 'mcpServers maps each name to an object with either a "command" or a "url"'
    if not isinstance(servers, dict):
        raise ValueError(malformed)

    sources = []
    for name, server in servers.items():
        if not isinstance(server, dict) or ("command" in server) == ("url" in server):
            raise ValueError(malformed)
        for key, expected_type in _MCP_FIELD_TYPES.items():
            if key in server and not isinstance(server[key], expected_type):
                raise ValueError(f"mcpServers.{name}.{key} must be a {expected_type.__name__}")

        cwd = str(file.parent / server.get("cwd", ""))
        sources.append(ToolSource(kind="mcp", where=f"the MCP server {name} of {file}", server=server | {"cwd": cwd}))
    return sources
