"""A worker whose parent is killed."""

import subprocess
import sys

from tests.helpers.processes import alive, wait_until
from tests.helpers.tooling import write_unruly_plugin

CALL_AND_HANG = """
import asyncio, sys
from agentrl.config.settings import ToolSettings
from agentrl.tools.plugins import open_tools

plugin, pid_folder = sys.argv[1:]
with open_tools([plugin], ToolSettings(timeout=2)) as tools:
    asyncio.run(tools[-1].run({"how": "hang", "folder": pid_folder}))
"""


def test_a_hung_call_ends_even_when_agentrl_is_killed(tmp_path):
    pid_folder = tmp_path / "pids"
    pid_folder.mkdir()
    plugin = write_unruly_plugin(tmp_path)

    with subprocess.Popen([sys.executable, "-c", CALL_AND_HANG, plugin, pid_folder]) as parent:
        wait_until(lambda: any(pid_folder.iterdir()))
        parent.kill()

    [pid_file] = pid_folder.iterdir()
    wait_until(lambda: not alive(int(pid_file.name)))
