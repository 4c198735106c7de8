"""Tools of a real MCP server, made with the official SDK."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

from agentrl import Call, run_calls
from agentrl.errors import InputError
from tests.helpers.processes import alive, wait_until
from tests.helpers.tooling import call_tool, open_plugin

SERVER = '''
import asyncio, os, pathlib, sys
from mcp.server import MCPServer

server = MCPServer("test")

@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@server.tool()
async def unruly(how: str, file: str = "") -> str:
    if how == "spin":
        pathlib.Path(file).write_text(str(os.getpid()))
        while True:
            pass
    if how == "wait":
        try:
            await asyncio.sleep(600)
        finally:
            pathlib.Path(file).write_text("cancelled")
    if how == "crash":
        os._exit(1)
    return {"flood": "x" * 2_000_000, "key": os.environ.get("KEY"), "pid": str(os.getpid())}[how]

if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
'''


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    try:
        with socket.create_connection(("127.0.0.1", port)):
            return True
    except OSError:
        return False


def test_a_stdio_server_is_started_replaced_after_a_fault_and_ended(tmp_path, monkeypatch):
    (tmp_path / "server.py").write_text(SERVER)
    server = {"command": sys.executable, "args": ["server.py"], "env": {"KEY": "${MY_KEY}"}}
    config_file = tmp_path / "mcp.json"
    config_file.write_text(json.dumps({"mcpServers": {"test": server}}))
    monkeypatch.setenv("MY_KEY", "secret")

    with open_plugin(config_file, timeout=2) as tools:
        assert tools[0].description == "Add two numbers."
        assert tools[0].parameters["required"] == ["a", "b"]
        assert call_tool(tools, "add", a=2, b=3) == "5"
        assert call_tool(tools, "unruly", how="key") == "secret"
        assert list(call_tool(tools, "unruly", how="unknown")) == ["error"]
        assert "more than" in call_tool(tools, "unruly", how="flood")["error"]

        pid_file = tmp_path / "pid"
        assert "timed out" in call_tool(tools, "unruly", how="spin", file=str(pid_file))["error"]
        wait_until(lambda: not alive(int(pid_file.read_text())), 5)

        assert call_tool(tools, "unruly", how="crash") == {"error": "the tool crashed"}
        last_pid = int(call_tool(tools, "unruly", how="pid"))

    wait_until(lambda: not alive(last_pid), 5)


def test_a_call_to_an_http_server_is_cancelled_when_it_times_out_and_other_calls_go_on(tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    port = free_port()
    url = f"http://127.0.0.1:{port}/mcp"
    cancelled_file = tmp_path / "cancelled"
    calls = [Call("unruly", {"how": "wait", "file": str(cancelled_file)}), Call("add", {"a": 2, "b": 3})]

    with subprocess.Popen([sys.executable, tmp_path / "server.py", str(port)]) as server:
        try:
            wait_until(lambda: is_listening(port))
            with open_plugin(url, timeout=2, workers=2) as tools:
                messages = asyncio.run(run_calls(calls, tools))
                assert [message["content"] for message in messages] == ['{"error": "timed out after 2 seconds"}', "5"]
                wait_until(cancelled_file.exists, 5)

                assert list(call_tool(tools, "unruly", how="flood")) == ["error"]
                assert call_tool(tools, "add", a=1, b=1) == "2"
        finally:
            server.kill()

    # The server is gone.
    with pytest.raises(InputError, match="cannot use the MCP server"), open_plugin(url):
        pass
    with pytest.raises(InputError, match="a URL with a key"), open_plugin(f"{url}?key=1"):
        pass


FILE_SERVER = """
from mcp import types
from mcp.server import MCPServer

server = MCPServer("files")

@server.tool()
def read_note():
    note = types.TextResourceContents(uri="note://a", mime_type="text/plain", text="The door code is 4711.")
    photo = types.BlobResourceContents(uri="photo://b", blob="AAAA")
    embedded = [types.EmbeddedResource(type="resource", resource=resource) for resource in (note, photo)]
    link = types.ResourceLink(type="resource_link", name="c", uri="note://c")
    return [types.TextContent(type="text", text="found it"), *embedded, link]

server.run()
"""


def test_a_result_holds_a_resource_s_text_and_a_link_s_uri(cli, tmp_path):
    (tmp_path / "files.py").write_text(FILE_SERVER)
    servers = {"mcpServers": {"files": {"command": sys.executable, "args": ["files.py"]}}}
    (tmp_path / "mcp.json").write_text(json.dumps(servers))
    _, out, _ = cli("tools", "call", "read_note", "{}", "--tools", tmp_path / "mcp.json")
    assert json.loads(out) == "found it\nThe door code is 4711.\n[resource: photo://b]\n[resource_link: note://c]"
