"""A bad plugin is refused when it loads, and not at its first call."""

import json
import socket

import pytest

from agentrl.config.settings import ToolSettings
from agentrl.errors import InputError
from agentrl.tools.plugins import open_tools
from tests.helpers.tooling import open_plugin, write_unruly_plugin


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def other(): ...", "must define a function named unruly"),
        ("import not_installed", "failed to load: ModuleNotFoundError"),
    ],
)
def test_a_bad_handler_is_refused(tmp_path, code, message):
    plugin = write_unruly_plugin(tmp_path, code=code)
    with pytest.raises(InputError, match=message), open_tools([plugin], ToolSettings()):
        pass


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"description": "nameless"}, 'with a "name"'),
        ({"name": "unruly", "arguments": {}}, 'goes under "parameters"'),
        ({"name": "unruly", "parameters": {"properties": {"text": {}}}}, "does not take its schema's"),
        ({"name": "calculate_math"}, "is taken by"),
        ({"name": "unruly", "parameters": {"type": "dict"}}, "no JSON Schema"),
        ({"name": "unruly", "parameters": {"properties": {"a": {"$ref": "other.json"}}}}, "not in its schema"),
    ],
)
def test_a_bad_schema_is_refused(tmp_path, schema, message):
    plugin = write_unruly_plugin(tmp_path, schema=schema)
    with pytest.raises(InputError, match=message), open_tools([plugin], ToolSettings()):
        pass


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "from agentrl import tool\n@tool\ndef f(x): ...", "its parameter x must be .* with a type"),
        ("a.py", "def f(x: int): ...", "has no tools"),
        ("a.py", "from agentrl import tool\n@tool(name='g')\ndef f(): ...\n@tool\ndef g(): ...", "g is taken by"),
        ("a.yaml", "name: f\nname: g", "a.yaml:2: .*appears twice"),
        ("a.yaml", "name: f", "has no handler"),
        ("a.yaml", "name: f\nmock: [{result: 1}]\nparameters: {type: string}", "of an object"),
        ("a.yaml", "[{name: f, mock: [{result: 1}]}, {name: f, mock: [{result: 2}]}]", "f is taken by"),
        ("a.json", '{"mcpServers": {"s": {"args": []}}}', '"command" or a "url"'),
        ("a.json", '{"mcpServers": {"s": {"command": "./no-such-program"}}}', "cannot use the MCP server s"),
        ("a.json", '{"mcpServers": {"s": {"command": "sh", "args": ["-c", "echo no key >&2"]}}}', "output: no key"),
        ("a.json", '{"mcpServers": {"s": {"command": "sh", "env": {"K": "${UNSET_KEY}"}}}}', "variable UNSET_KEY"),
        ("a.txt", "", "holds no schema"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message), open_plugin(tmp_path / name):
        pass


@pytest.mark.parametrize("key", ["$ref", "$dynamicRef"])
def test_a_remote_reference_is_never_fetched(tmp_path, key):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        parameters = {"properties": {"a": {key: f"http://127.0.0.1:{port}/a.json"}}}
        (tmp_path / "a.json").write_text(json.dumps({"name": "f", "parameters": parameters, "mock": [{"result": 1}]}))

        with pytest.raises(InputError, match="not in its schema"), open_plugin(tmp_path):
            pass

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):  # no connection is waiting
            listener.accept()
