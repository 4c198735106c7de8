"""Reads a task folder in Harbor's layout: instruction.md, task.toml, environment/, tests/ and solution/."""

import math
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files.reading import read_text

FOLDER_KEY = "task_folder"  # in a task's row
CONFIG_FILE = "task.toml"
MAX_HINT_CHARS = 2000
# A small model joins a hint's lines, and `set -e rm x` removes nothing.
_SHELL_OPTIONS = re.compile(r"\A(set -[a-z]+( -[a-z]+)*( pipefail)?[ \t]*\n+)+")
MAX_NESTING = 3  # of task folders below the one that is given

_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)
_HOST_VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*))?\}")
_SIZE_UNITS = {"K": 1 / 1024, "M": 1, "G": 1024}
_NETWORK_MODES = ("no-network", "public", "allowlist")


class Network(NamedTuple):
    """What can be reached. Unlike in Harbor, that is nothing unless the task says otherwise."""

    mode: str = "no-network"
    hosts: tuple[str, ...] = ()  # for the mode allowlist


@dataclass(frozen=True)
class Phase:
    """What task.toml says about the model's work, the tests or the solution."""

    timeout: float | None
    network: Network
    variables: dict[str, str]
    user: str | None

    def as_root(self) -> "Phase":
        return replace(self, user="root")


@dataclass(frozen=True)
class WorkspaceTask:
    """A task folder that has been checked."""

    folder: Path
    instruction: str
    config: Json  # all of task.toml
    build: Phase
    agent: Phase
    verifier: Phase
    solution: Phase
    memory_mb: int | None
    disk_mb: int | None

    @property
    def environment(self) -> Json:
        return self.config.get("environment", {})

    @property
    def has_solution(self) -> bool:
        return (self.folder / "solution" / "solve.sh").is_file()

    def solution_command(self) -> str | None:
        """solve.sh as a command for the model's shell. None if it needs more than the model has."""
        if not self.has_solution or self.solution.variables != self.agent.variables:
            return None
        first_line, _, rest = (script := read_text(self.folder / "solution" / "solve.sh")).partition("\n")
        if first_line.startswith("#!"):
            script = rest if re.search(r"\b(ba)?sh\b", first_line) else ""
        if re.search(r"(?<![\w.])/solution\b|\$\{?0\b|BASH_SOURCE", script):
            return None
        return _CANARY.sub("", script.lstrip()).strip() or None

    def row(self) -> Json:
        """The native row. Its hint is that of the task's metadata, or else a short solution."""
        row: Json = {"messages": [{"role": "user", "content": self.instruction}], FOLDER_KEY: str(self.folder)}
        hint = self.config.get("metadata", {}).get("hint")
        command = self.solution_command()
        if isinstance(hint, str):
            row["hint"] = hint
        elif command and len(command) <= MAX_HINT_CHARS:
            row["hint"] = f"Call bash with this command:\n{_SHELL_OPTIONS.sub('', command)}"
        return row


def task_folders(folder: Path, nesting: int = MAX_NESTING) -> Iterator[Path]:
    """The folder if it is a task, and otherwise the tasks in it. One that lacks a file is found, and refused later."""
    if os.path.lexists(folder / CONFIG_FILE) or os.path.lexists(folder / "instruction.md"):
        yield folder
    elif nesting and os.access(folder, os.R_OK | os.X_OK) and folder.is_dir():
        for child in sorted(folder.iterdir()):
            if not child.name.startswith((".", "__MACOSX")):
                yield from task_folders(child, nesting - 1)


def holds_tasks(path: str | Path) -> bool:
    return any(task_folders(Path(path).expanduser()))


def task_rows(folder: Path) -> Iterator[Json]:
    """A row for each task in the folder. Its id is its path from there."""
    for found in task_folders(folder):
        name = folder.resolve().name if found == folder else found.relative_to(folder).as_posix()
        yield {"id": name, **read_task(found).row()}


def read_task(folder: Path, network_by_default: bool = False) -> WorkspaceTask:
    """Raises InputError, which names the file."""
    folder = folder.expanduser().resolve()
    file = folder / CONFIG_FILE
    text = read_text(file)
    try:
        config = tomllib.loads(text)
        if config.get("steps"):
            raise ValueError("it has [[steps]], and only tasks of one step can be played")
        _value(config, "metadata", dict)
        environment = _value(config, "environment", dict) or {}
        if (_value(environment, "os", str) or "linux").lower() != "linux":
            raise ValueError(f"it is for {environment['os']}, and only tasks for Linux can be played")
        for key in ("workdir", "docker_image"):
            _value(environment, key, str)

        is_public = _value({"allow_internet": network_by_default} | environment, "allow_internet", bool)
        network = _network(environment, Network("public") if is_public else Network())
        build = Phase(_positive(environment, "build_timeout_sec"), network, _variables(environment), None)
        agent = _phase(config, "agent", build)
        phases = (build, agent, _phase(config, "verifier", build), _phase(config, "solution", agent))
        sizes = (_megabytes(environment, "memory"), _megabytes(environment, "storage"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: {error}") from None

    instruction = _CANARY.sub("", read_text(folder / "instruction.md")).strip()
    if not instruction:
        raise InputError(f"{folder / 'instruction.md'} is empty")
    if not (folder / "tests" / "test.sh").is_file():
        raise InputError(f"{folder} has no tests/test.sh")
    return WorkspaceTask(folder, instruction, config, *phases, *sizes)


def _phase(config: Json, name: str, before: Phase) -> Phase:
    section = _value(config, name, dict) or {}
    user = _value(section, "user", str | int)
    return Phase(
        _positive(section, "timeout_sec"),
        _network(section, before.network),
        before.variables | _variables(section),
        before.user if user is None else str(user),
    )


def _value(section: Json, key: str, kind: Any) -> Any:
    value = section.get(key)
    if value is not None and (not isinstance(value, kind) or (isinstance(value, bool) and kind is not bool)):
        raise ValueError(f"{key} can't be {value!r}")
    return value


def _positive(section: Json, key: str) -> float | None:
    value = _value(section, key, int | float)
    if value is not None and not 0 < value < math.inf:
        raise ValueError(f"{key} must be a number above 0, not {value}")
    return value


def _network(section: Json, default: Network) -> Network:
    mode = section.get("network_mode")
    if mode is None:
        return default
    if mode not in _NETWORK_MODES:
        raise ValueError(f"network_mode must be one of {', '.join(_NETWORK_MODES)}, not {mode!r}")
    return Network(mode, tuple(_value(section, "allowed_hosts", list) or ()))


def _megabytes(section: Json, name: str) -> int | None:
    """From NAME_mb, or from the older NAME, such as "2G"."""
    size = _positive(section, f"{name}_mb")
    if size is None and name in section:
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMG])", str(section[name]).strip().upper())
        if not match:
            raise ValueError(f'{name} must be a size such as "2G", not {section[name]!r}')
        size = float(match[1]) * _SIZE_UNITS[match[2]]
    return math.ceil(size) if size else None


def _variables(section: Json) -> dict[str, str]:
    """Harbor fills in ${NAME} from the user's own variables. Here it gets its default, since those may hold keys."""
    variables = {}
    table = _value(section, "env", dict) or {}
    for name in table:
        value = _value(table, name, str)
        if match := _HOST_VARIABLE.fullmatch(value):
            if match[2] is None:
                raise ValueError(f"it asks for your variable {match[1]}, and a workspace gets none of them")
            value = match[2]
        if "\0" in name + value or not re.fullmatch(r"[^=]+", name):
            raise ValueError(f"{name!r} can't be an environment variable")
        variables[name] = value
    return variables
