"""Decides which tools are really called. One whose changes would outlast the episode is, only on request."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.environment import Tool
from agentrl.errors import InputError, suggest
from agentrl.task_writer.settings import TasksConfig
from agentrl.task_writer.words import CHANGING_VERBS, READING_VERBS, VERBS_OR_NOUNS, kind_of, split_name
from agentrl.tools.effects import LoadedTool, Reach


@dataclass(frozen=True)
class Access:
    """How one tool is treated."""

    tool: Tool
    changes: bool
    is_called: bool
    reason: str
    is_sure: bool = True  # False if it is called on a guess that it can do no lasting harm


def decide_access(tools: Sequence[Tool], config: TasksConfig) -> list[Access]:
    """Raises InputError if the settings name an unknown tool, or one twice."""
    names = [tool.name for tool in tools]
    named: dict[str, str] = {}
    for setting in ("allow", "read_only", "skip"):
        for name in getattr(config, setting):
            if name not in names:
                raise InputError(f"{setting}: there is no tool {name}.{suggest(name, names)}")
            if named.setdefault(name, setting) != setting:
                raise InputError(f"{name} is in both --{named[name]} and --{setting}")
    return [_access(tool, named.get(tool.name)) for tool in tools]


def _access(tool: Tool, setting: str | None) -> Access:
    # The only other kind is the sandboxed interpreter.
    reach, read_only = (tool.reach, tool.read_only) if isinstance(tool, LoadedTool) else (Reach.EPISODE, True)
    if setting:
        return Access(tool, setting == "allow", setting != "skip", f"as --{setting} says")
    if read_only:
        return Access(tool, False, True, "declared read-only")

    is_contained = reach is Reach.EPISODE
    if read_only is None and not _sounds_like_a_change(tool):
        return Access(tool, False, True, "taken to only read, by name and description", is_contained)
    return Access(tool, True, reach in (Reach.EPISODE, Reach.PROCESS), f"changes {reach.value}", is_contained)


def _sounds_like_a_change(tool: Tool) -> bool:
    name = split_name(tool.name)
    if CHANGING_VERBS.intersection(name[:1]) or ({"and", "or"} & set(name) and CHANGING_VERBS.intersection(name)):
        return True
    opening = set(kind_of(tool.description)[:1]) - {"return"}  # as in "Returns the price"
    if opening & (CHANGING_VERBS | VERBS_OR_NOUNS):
        return True
    if READING_VERBS.intersection(name) or opening & READING_VERBS:
        return False
    return bool(CHANGING_VERBS.intersection(name) or (not tool.description and VERBS_OR_NOUNS.intersection(name[:1])))


def announcement(accesses: Sequence[Access]) -> str:
    """The tools that will be called and those that won't, each with the reason."""

    def listed(is_called: bool) -> list[str]:
        by_reason: dict[str, list[str]] = {}
        for access in accesses:
            if access.is_called == is_called:
                by_reason.setdefault(access.reason, []).append(access.tool.name)
        return [f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items()]

    lines = ["These tools will really be called, with made-up arguments:", *(listed(True) or ["  none"])]
    if listed(False):
        lines += ["These will not, and no task will offer them. To call one, pass --allow NAME:", *listed(False)]
    return "\n".join(lines)
