"""Handlers that hang, crash or return what they should not."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentrl import Call, run_calls
from agentrl.config.settings import ToolSettings
from agentrl.tools.plugins import open_tools
from tests.helpers.processes import alive
from tests.helpers.tooling import call_tool, write_unruly_plugin


def test_hung_calls_time_out_their_work_stops_and_later_calls_run(tmp_path):
    pid_folder = tmp_path / "pids"
    pid_folder.mkdir()
    plugin = write_unruly_plugin(tmp_path)
    hang = Call("unruly", {"how": "hang", "folder": str(pid_folder)})
    fine = Call("unruly", {"how": "fine"})

    with open_tools([plugin], ToolSettings(timeout=1, workers=2)) as tools, ThreadPoolExecutor() as thread:
        # Off the main thread, where no signal could end a call.
        messages = thread.submit(asyncio.run, run_calls([hang] * 5 + [fine], tools)).result()

        assert [message["content"] for message in messages] == ['{"error": "timed out after 1 seconds"}'] * 5 + ["7"]
        assert [alive(int(file.name)) for file in pid_folder.iterdir()] == [False] * 5


@pytest.mark.parametrize(("how", "message"), [("crash", "crashed"), ("flood", "more than"), ("object", "serializable")])
def test_a_misbehaving_handler_gives_an_error_observation(tmp_path, how, message):
    with open_tools([write_unruly_plugin(tmp_path)], ToolSettings(workers=1)) as tools:
        assert message in call_tool(tools, "unruly", how=how)["error"]
        assert call_tool(tools, "unruly", how="fine") == 7
