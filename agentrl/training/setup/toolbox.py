"""The tools of a run. Each is started once, when an environment first needs it."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from agentrl.config.applications import applications
from agentrl.config.config import Config
from agentrl.environment import Tool
from agentrl.errors import InputError
from agentrl.tools.plugins import open_tools
from agentrl.tools.sandbox.box import Sandbox, open_sandbox
from agentrl.tools.sandbox.python_tool import open_python

PYTHON_TOOL = "python"


class Toolbox:
    """Starts the tools that environments ask for, shares them between the environments, and stops them on `close`."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._stack = contextlib.ExitStack()
        self._sandbox: Sandbox | None = None
        self._named_tools: dict[str, Tool] = {}
        self._tool_sets: dict[tuple[tuple[str, ...], tuple[str, ...]], Sequence[Tool]] = {}  # by files and uses

    def tools(self, *files: str, uses: tuple[str, ...] = ()) -> Sequence[Tool]:
        """The tools of one environment: those of `--tools`, those that its `files` define, and those that it `uses`.

        An environment that has `files` or `uses` does not get the six built-in tools.
        """
        if (files, uses) not in self._tool_sets:
            self._tool_sets[files, uses] = self._start_tool_set(files, uses)
        return self._tool_sets[files, uses]

    def close(self) -> None:
        """Stops all tools."""
        self._stack.close()

    def _start_tool_set(self, files: Sequence[str], uses: Sequence[str]) -> Sequence[Tool]:
        names = list(uses)
        sources = list(files)
        for source in self._config.tools:
            if source == PYTHON_TOOL and not Path(source).exists():
                names.append(source)
            else:
                sources.append(source)
        named_tools = [self._named_tool(name) for name in dict.fromkeys(names)]

        settings = self._config.tool
        if files or uses:
            settings = dataclasses.replace(settings, builtin=False)
        return self._stack.enter_context(open_tools(sources, settings, named_tools))

    def _named_tool(self, name: str) -> Tool:
        """The python tool, or an application's tool."""
        if name in self._named_tools:
            return self._named_tools[name]

        if name == PYTHON_TOOL:
            tool = self._stack.enter_context(open_python(self._get_sandbox(), self._config.tool.workers))
        elif name in applications():
            application = applications()[name]
            tool = self._stack.enter_context(application.open_tool(self._config.apps[name], self._get_sandbox))
        else:
            choices = " and ".join([PYTHON_TOOL, *applications()])
            raise InputError(f"env: `uses` takes {choices}, not {name}")
        self._named_tools[name] = tool
        return tool

    def _get_sandbox(self) -> Sandbox:
        """Opened on first use, so that a run without model-written code needs no bubblewrap."""
        if self._sandbox is None:
            self._sandbox = open_sandbox(self._config.sandbox)
        return self._sandbox
