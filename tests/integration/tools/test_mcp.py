"""Tools of a real MCP server, made with the official SDK."""

import asyncio
import json
import socket
import subprocess
import sys

import pytest

from agentrl import Call, run_calls
from agentrl.errors import InputError, RunError
from tests.helpers.launching import free_port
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
        pid_file = tmp_path / "pid"
        assert call_tool(tools, "unruly", how="spin", file=str(pid_file)) == {"error": "timed out after 2 seconds"}
        wait_until(lambda: not alive(int(pid_file.read_text())))
        assert call_tool(tools, "add", a=2, b=3) == "5"

    with open_plugin(config_file, timeout=300) as tools:
        assert tools[0].description == "Add two numbers."
        assert tools[0].parameters["required"] == ["a", "b"]
        assert call_tool(tools, "add", a=2, b=3) == "5"
        assert call_tool(tools, "unruly", how="key") == "secret"
        assert list(call_tool(tools, "unruly", how="unknown")) == ["error"]
        assert "more than" in call_tool(tools, "unruly", how="flood")["error"]

        assert call_tool(tools, "unruly", how="crash") == {"error": "the tool crashed"}
        last_pid = int(call_tool(tools, "unruly", how="pid"))

    wait_until(lambda: not alive(last_pid))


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
                wait_until(cancelled_file.exists)
                assert call_tool(tools, "add", a=1, b=1) == "2"

            with open_plugin(url, timeout=300) as tools:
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


DATA_SERVER = """
import os, sys
from mcp import types
from mcp.server import MCPServer

server = MCPServer("data")

@server.tool()
def give(texts: list[str], data: dict, error: bool = False) -> types.CallToolResult:
    content = [types.TextContent(type="text", text=text) for text in texts]
    return types.CallToolResult(content=content, structured_content=data, is_error=error)

@server.tool()
def parts() -> list[dict[str, int]]:
    return [{"id": 1}, {"id": 2}]

@server.tool()
def grid() -> list[list[int]]:
    return [[1, 2], [3]]

@server.tool()
def started_with() -> dict[str, object]:
    return {"args": sys.argv[1:], "key": os.environ.get("KEY"), "cwd": os.getcwd()}

server.run()
"""


def write_data_server(folder, **fields):
    (folder / "data.py").write_text(DATA_SERVER)
    server = {"command": sys.executable, "args": ["data.py"]} | fields
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"data": server}}))
    return folder / "mcp.json"


def test_the_model_sees_structured_content_once(tmp_path):
    data = {"parts": ["écrou", "bolt"], "count": 2}
    line = json.dumps(data, ensure_ascii=False)
    reordered = json.dumps(data, indent=2, sort_keys=True)

    with open_plugin(write_data_server(tmp_path)) as tools:
        assert call_tool(tools, "give", texts=["Found 2 parts."], data=data) == f"Found 2 parts.\n{line}"
        assert call_tool(tools, "give", texts=["Found 2."], data={"count": 2}) == 'Found 2.\n{"count": 2}'
        assert call_tool(tools, "give", texts=[], data=data) == data
        assert call_tool(tools, "give", texts=["bolt"], data=data) == line
        assert call_tool(tools, "give", texts=["No."], data=data, error=True) == {"error": f"No.\n{line}"}
        for texts in ([reordered], ["Found 2 parts.", line], [f"Found [two]:\n```json\n{reordered}\n```"]):
            assert call_tool(tools, "give", texts=texts, data=data) == "\n".join(texts)

        assert call_tool(tools, "parts") == '{"id":1}\n{"id":2}'
        assert call_tool(tools, "grid") == '{"result": [[1, 2], [3]]}'


def test_variables_may_have_defaults(tmp_path, monkeypatch):
    folder = tmp_path / "elsewhere"
    folder.mkdir()
    for name, value in {"SET": "${UNSET}", "EMPTY": "", "FOLDER": str(folder)}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UNSET", raising=False)
    expansions = {
        "${SET:-a}": "${UNSET}",
        "${UNSET:-http://h:1/a-b}/${EMPTY:-c}": "http://h:1/a-b/c",
        "a${UNSET:-}${EMPTY}": "a",
        "${UNSET:-${EMPTY:-d}}": "d",
        '${UNSET:-{"a": 1}}': '{"a": 1}',
    }
    config_file = write_data_server(
        tmp_path,
        command=f"${{UNSET:-{sys.executable}}}",
        args=[str(tmp_path / "data.py"), *expansions],
        env={"KEY": "${UNSET:-e}"},
        cwd="${FOLDER:-a/b}",
    )

    with open_plugin(config_file) as tools:
        started_with = json.loads(call_tool(tools, "started_with"))
    assert started_with == {"args": list(expansions.values()), "key": "e", "cwd": str(folder)}


# The newest protocol has no sessions. With "sessions" the server refuses it, as one on an older SDK does.
RESTARTING_SERVER = """
import os, sys, uvicorn
from mcp.server import MCPServer
from starlette.responses import Response

port, kind, log, idle = sys.argv[1:]
server = MCPServer("restarting")

@server.tool()
def note(word: str) -> int:
    with open(log, "a") as file:
        print(word, file=file)
    if word == "crash":
        os._exit(1)
    return os.getpid()

app = server.sse_app() if kind == "sse" else server.streamable_http_app(session_idle_timeout=float(idle))

async def with_sessions(scope, receive, send):
    if scope["type"] == "http":
        if dict(scope["headers"]).get(b"mcp-protocol-version", b"") >= b"2026":
            return await Response(status_code=400)(scope, receive, send)
        if scope["method"] == "GET":  # an open stream would keep the session from being idle
            return await Response(status_code=405)(scope, receive, send)
    await app(scope, receive, send)

uvicorn.run(with_sessions if kind == "sessions" else app, host="127.0.0.1", port=int(port))
"""


@pytest.mark.parametrize("kind", ["sessions", "newest", "sse"])
def test_calls_go_on_after_a_server_restarts_and_none_runs_twice(tmp_path, kind):
    (tmp_path / "server.py").write_text(RESTARTING_SERVER)
    port = free_port()
    notes = tmp_path / "notes"
    output = tmp_path / "output"
    url = f"http://127.0.0.1:${{NO_SUCH_PORT:-{port}}}"
    entry = {"type": "sse", "url": f"{url}/sse"} if kind == "sse" else {"url": f"{url}/mcp"}
    (tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": {"test": entry}}))
    servers = []

    def stop():
        for server in servers:
            server.kill()
            server.wait()

    def restart():
        stop()
        with output.open("a") as file:
            command = [sys.executable, "-u", tmp_path / "server.py", str(port), kind, notes, "600" if servers else "4"]
            servers.append(subprocess.Popen(command, stdout=file, stderr=file))

    try:
        restart()
        wait_until(lambda: is_listening(port))
        with open_plugin(tmp_path / "mcp.json", timeout=300, workers=1) as tools:
            assert call_tool(tools, "note", word="first") == str(servers[-1].pid)
            if kind == "sessions":
                wait_until(lambda: "timeout" in output.read_text())
            assert call_tool(tools, "note", word="idle") == str(servers[-1].pid)

            restart()
            wait_until(lambda: is_listening(port))
            assert call_tool(tools, "note", word="restarted") == str(servers[-1].pid)

            restart()
            assert call_tool(tools, "note", word="starting") == str(servers[-1].pid)
            assert call_tool(tools, "note", word="crash") == {"error": "the tool crashed"}
    finally:
        stop()

    assert notes.read_text().split() == ["first", "idle", "restarted", "starting", "crash"]
    if kind == "sessions":
        assert output.read_text().count('"POST /mcp HTTP/1.1" 404') >= 2


def test_a_call_that_reaches_no_server_is_not_the_models_mistake(tmp_path):
    (tmp_path / "server.py").write_text(RESTARTING_SERVER)
    port = free_port()
    command = [sys.executable, tmp_path / "server.py", str(port), "newest", tmp_path / "notes", "600"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(lambda: is_listening(port))
            with open_plugin(f"http://127.0.0.1:{port}/mcp", timeout=1, workers=1) as tools:
                server.kill()
                server.wait()
                with pytest.raises(RunError, match="note: could not reach the tool's server"):
                    call_tool(tools, "note", word="lost")
        finally:
            server.kill()
