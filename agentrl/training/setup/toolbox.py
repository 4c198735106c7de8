"""The tools of a run. Each is started once, when an environment first needs it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from agentrl.config.applications import applications
from agentrl.config.config import Config, all_settings
from agentrl.environment import Tool
from agentrl.errors import InputError
from agentrl.system.files.given import given_object, is_given
from agentrl.system.secrets import guarding
from agentrl.tools.in_process import AnyTool, as_tools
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
        self._tool_sets: dict[tuple[tuple[Any, ...], tuple[str, ...]], Sequence[Tool]] = {}  # by `own` and `uses`

    def tools(self, *own: str | Callable[..., Any], uses: tuple[str, ...] = ()) -> Sequence[Tool]:
        """The tools of one environment: its `own` files or functions, those of `--tools`, and those that it `uses`.

        An environment that has its `own`, or `uses` any, does not get the six built-in tools.
        """
        if (own, uses) not in self._tool_sets:
            self._tool_sets[own, uses] = self._start_tool_set(own, uses)
        return self._tool_sets[own, uses]

    def close(self) -> None:
        """Stops all tools."""
        self._stack.close()

    def _start_tool_set(self, own: Sequence[str | Callable[..., Any]], uses: Sequence[str]) -> Sequence[Tool]:
        names = list(uses)
        sources = []
        objects: list[AnyTool] = []
        for source in [*own, *self._config.tools]:
            if not isinstance(source, str):
                objects.append(source)
            elif is_given(source):
                objects.append(given_object(source, "tools"))
            elif source == PYTHON_TOOL and not Path(source).exists():
                names.append(source)
            else:
                sources.append(source)

        settings = self._config.tool
        ready = as_tools({id(tool): tool for tool in objects}.values(), settings)
        ready += [self._named_tool(name) for name in dict.fromkeys(names)]
        if own or uses:
            settings = dataclasses.replace(settings, builtin=False)
        return self._stack.enter_context(open_tools(sources, settings, ready))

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


@contextlib.contextmanager
def open_toolbox(config: Config) -> Iterator[Toolbox]:
    """For the block in which episodes are played. The run's keys reach none of its tools, agents and messages."""
    keys = [setting.value for setting in all_settings(config) if setting.name.endswith(".key_env") and setting.value]
    with guarding(keys), contextlib.closing(Toolbox(config)) as toolbox:
        yield toolbox
