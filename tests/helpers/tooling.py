"""Loading and calling tools, and a plugin that misbehaves on request."""

import asyncio
import json

from agentrl import Call
from agentrl.config.settings import ToolSettings
from agentrl.tools.calls import observe
from agentrl.tools.plugins import open_tools

UNRULY_HANDLER = """
import os, pathlib

def unruly(how, folder=None):
    print("noise on stdout")
    if how == "hang":
        pathlib.Path(folder, str(os.getpid())).touch()
        while True:
            pass
    if how == "crash":
        os._exit(1)
    return {"flood": "x" * 2_000_000, "object": object(), "fine": 7}[how]
"""


def write_unruly_plugin(folder, code=UNRULY_HANDLER, schema=None):
    """Write the handler and the schema of a tool named unruly. Returns the value for --tools."""
    schema = schema or {"type": "function", "function": {"name": "unruly"}}
    (folder / "unruly.py").write_text(code)
    (folder / "unruly.json").write_text(json.dumps(schema))
    return str(folder)


def open_plugin(name, **settings):
    """`open_tools` for one value of --tools, without the built-in tools."""
    return open_tools([str(name)], ToolSettings(builtin=False, **settings))


def call_tool(tools, name, **arguments):
    """What the model sees of one call."""
    return asyncio.run(observe(Call(name, arguments), tools))
