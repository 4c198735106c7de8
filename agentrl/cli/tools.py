"""agentrl tools"""

import argparse
import asyncio
import contextlib
import dataclasses
from collections.abc import Sequence

from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.config.settings import SandboxSettings
from agentrl.environment import Tool
from agentrl.episode import Call
from agentrl.errors import InputError
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json
from agentrl.tools.calls import observe
from agentrl.training.setup.toolbox import Toolbox

# The flags of agentrl train that bear on tools.
_TRAIN_FLAGS = (
    "config",
    "tool.builtin",
    "tool.timeout",
    "tool.workers",
    *(f"sandbox.{field.name}" for field in dataclasses.fields(SandboxSettings)),
)


def run(flags: Sequence[str]) -> None:
    """List the tools, or call one and print what the model would see."""
    parser = _make_parser()
    options = parser.parse_intermixed_args(flags)
    config = _read_config(options)
    if (options.action == "call") != (options.name is not None):
        parser.error("call takes a tool's name, and list takes none")

    with contextlib.closing(Toolbox(config)) as toolbox:
        tools = toolbox.tools()
        if options.action == "call":
            call = _parse_call(options.name, options.arguments)
            result = asyncio.run(observe(call, tools))
            print(printable(strict_json.dumps(result)))
        else:
            for tool in tools:
                print(printable(_summary(tool)))


def _make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentrl tools",
        usage="%(prog)s (list | call NAME JSON) [--tools PATH]",
        description="List the tools, or call one and print what the model would see.",
        allow_abbrev=False,
    )
    parser.add_argument("action", choices=("list", "call"))
    parser.add_argument("name", nargs="?", help="the tool to call")
    parser.add_argument("arguments", nargs="?", default="{}", help="its arguments, as a JSON object")
    parser.add_argument(
        "--tools", action="append", default=[], metavar="PATH", help="a file, a folder, an MCP URL or python"
    )
    for name in _TRAIN_FLAGS:
        parser.add_argument(f"--{name}", help="as in agentrl train")
    return parser


def _read_config(options: argparse.Namespace) -> Config:
    """The settings that agentrl train would make of the same flags."""
    train_flags = []
    for name in _TRAIN_FLAGS:
        value = getattr(options, name)
        if value is not None:
            train_flags.append(f"--{name}={value}")
    for path in options.tools:
        train_flags.append(f"--tools={path}")
    return parse_config(train_flags)


def _parse_call(name: str, arguments_text: str) -> Call:
    try:
        arguments = strict_json.loads(arguments_text)
    except ValueError as error:
        raise InputError(f"the arguments are not valid JSON: {error}") from None
    if not isinstance(arguments, dict):
        return Call(name, {}, error="arguments must be an object")
    return Call(name, arguments)


def _summary(tool: Tool) -> str:
    """The tool's signature and description, on one line."""
    parameters = ", ".join(tool.parameters.get("properties", {}))
    description = " ".join(tool.description.split())
    return f"{tool.name}({parameters})  {description}"
