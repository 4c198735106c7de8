"""agentrl tasks on real MCP servers."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.helpers.chat_api import chat_api
from tests.helpers.files import ROOT, read_lines
from tests.helpers.task_writers import writer

ON_DISK = """
from pathlib import Path
from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("counter")
file = Path("count")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def get_counter() -> dict:
    return {"total": 100 + len(file.read_text())}

@server.tool()
def increment() -> str:
    file.write_text(file.read_text() + "x")
    return "done"

@server.tool(annotations=ToolAnnotations(destructive_hint=True))
def tidy() -> None:
    file.unlink()

server.run()
"""


def write_tasks(cli, *flags):
    with chat_api(writer()) as api:
        return cli("tasks", *flags, f"--writer.url={api.url}", "--writer.concurrency=2", "--tool.timeout=300")


def test_the_manuals_tasks_train_at_once_and_pay_no_fixed_policy(cli, terse, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("examples").symlink_to(ROOT / "examples")
    [command] = re.findall(r"^agentrl tasks (.*)", (ROOT / "docs/how-to/mcp.md").read_text(), re.MULTILINE)

    status, _, err = write_tasks(cli, *shlex.split(command), "--count=8")

    assert status == 0, err
    rows = read_lines(Path("tasks.jsonl")) + read_lines(Path("tasks.heldout.jsonl"))
    assert len(rows) == 8
    assert max(len(row["calls"]) for row in rows) > 1
    assert {"answers" in row for row in rows} == {True, False}

    flags = ["--tools=examples/mcp/library.json", "--data=tasks.jsonl", f"--model={terse}", "--tool.timeout=300"]
    small = ["--batch=1", "--rollout.max_new_tokens=2", "--rollout.concurrency=2", "--curriculum.search=0"]
    status, out, err = cli("train", *flags, *small, "--dry_run")
    assert status == 0, err
    assert "The reward pays none of them." in out
    assert "Look ids up" in out
    assert "Unused" not in err


@pytest.mark.parametrize("shared", [False, True])
def test_changes_that_outlast_an_episode_are_not_made_again(cli, tmp_path, monkeypatch, shared):
    monkeypatch.chdir(tmp_path)
    Path("count").touch()
    Path("server.py").write_text(ON_DISK)
    entry = {"command": sys.executable, "args": ["server.py"], "shared": shared}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"counter": entry}}))
    monkeypatch.setattr("agentrl.task_writer.run.MIN_CHAINS", 2)

    status, _, err = write_tasks(cli, "--tools=mcp.json", "--count=2")

    assert status == 0, err
    assert ("has outlasted it" in err) is not shared
    assert Path("count").read_text() == ("" if shared else "x")
    [row] = read_lines(Path("tasks.jsonl"))
    assert (row["tools"], row["answers"]) == (["get_counter"], ["100" if shared else "101"])
