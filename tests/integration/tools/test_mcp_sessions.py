"""Each episode's own session of a real MCP server."""

import asyncio
import contextlib
import json
import subprocess
import sys

import pytest

from agentrl.chat.template import Chat
from agentrl.config.parsing import parse_config
from agentrl.config.upgrade import upgraded
from agentrl.errors import RunError
from agentrl.rollout.conversation import Conversation
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import play_saved
from agentrl.training.setup.environments import open_env_specs
from tests.helpers.episodes import Script, ask, call, make_runner
from tests.helpers.files import read_lines, write_rows
from tests.helpers.launching import free_port
from tests.helpers.models import tiny_tokenizer
from tests.helpers.processes import alive, wait_until
from tests.helpers.tooling import open_plugin
from tests.integration.tools.test_mcp import is_listening

SERVER = """
import os, sys
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.types import ToolAnnotations

mode = sys.argv[1]
with open("starts", "x" if mode == "only once" else "a") as file:
    print(os.getpid(), file=file)
server = MCPServer("counter", instructions="Count once.")
counts = []

@server.tool(annotations=ToolAnnotations(read_only_hint=mode == "read-only"))
def count(context: Context) -> int:
    session = context.request_context.request.query_params["session_id"] if mode.isdigit() else None
    counts.append(session)
    return counts.count(session)

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def total() -> int:
    return len(counts)

server.run("sse", host="127.0.0.1", port=int(mode)) if mode.isdigit() else server.run()
"""


def write_server(folder, mode="plain", **entry):
    (folder / "server.py").write_text(SERVER)
    if "url" not in entry:
        entry |= {"command": sys.executable, "args": ["server.py", mode]}
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": {"counter": entry}}))
    return folder / "mcp.json"


def started(folder):
    return [int(pid) for pid in (folder / "starts").read_text().split()]


@contextlib.contextmanager
def open_runner(server, *flags):
    config = parse_config([f"--tools={server}", "--tool.builtin=false", "--tool.timeout=300", *flags])
    with open_env_specs(config) as env_specs:
        yield RolloutRunner(env_specs, Chat(tiny_tokenizer()), make_runner(max_tokens=9000).settings)


class Calling(Script):
    """In each episode it makes the same calls, and then answers."""

    def __init__(self, chat, *names):
        super().__init__(chat, [])
        self.calls = "".join(map(call, names))

    async def generate(self, ids, sampling):
        is_first = self.calls[-20:] not in self.chat.codec.decode(ids).rpartition("times 7?")[2]
        self.replies = iter([self.calls if is_first else "Done."])
        return await super().generate(ids, sampling)


def play(runner, count, *names):
    return asyncio.run(runner.sample(Calling(runner.chat, *names), [ask()], count, "seed"))[0]


def results(episodes):
    return [[message["content"] for message in each.messages if message["role"] == "tool"] for each in episodes]


def test_like_rollouts_see_the_same_on_few_processes_and_replay(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.tools.mcp_servers.MAX_PROCESSES", 2)
    with open_runner(write_server(tmp_path)) as runner:
        assert results(play(runner, 5, "total")) == [["0"]] * 5
        assert len(started(tmp_path)) == 3  # one lists the tools, and reading needs no new one

        episodes = play(runner, 3, "count", "count", "total")
        assert results(episodes) == [["1", "2", "2"]] * 3
        wait_until(lambda: len(started(tmp_path)) == 6)  # ahead of any episode that needs them
        assert sum(map(alive, started(tmp_path))) == 3

        assert episodes[0].messages[0] == {"role": "system", "content": "Count once."}
        assert "Count once." in runner.chat.codec.decode(episodes[0].turns[0].prompt_ids)
        assert asyncio.run(play_saved(runner.env_specs, episodes[0], runner.settings)).messages == episodes[0].messages
    wait_until(lambda: not any(map(alive, started(tmp_path))))


@pytest.mark.parametrize(
    ("entry", "flags"), [({"mode": "read-only"}, []), ({"shared": True}, []), ({}, ["--tool.mcp_shared=true"])]
)
def test_a_server_is_shared_if_it_only_reads_or_on_request(tmp_path, entry, flags):
    with open_runner(write_server(tmp_path, **entry), "--tool.mcp_instructions=false", *flags) as runner:
        episodes = play(runner, 3, "count")
    assert sorted(results(episodes)) == [["1"], ["2"], ["3"]]
    assert len(started(tmp_path)) == 1
    assert episodes[0].messages[0]["role"] == "user"


def test_a_run_that_was_stored_with_a_shared_server_keeps_it():
    values = upgraded({"tools": ["mcp.json"], "compute.offload": [], "optim.target_kl": 0.1})
    assert (values["tool.mcp_shared"], values["tool.mcp_instructions"]) == (True, False)


def test_over_http_each_episode_has_a_session(tmp_path):
    port = free_port()
    file = write_server(tmp_path, type="sse", url=f"http://127.0.0.1:{port}/sse")
    with subprocess.Popen([sys.executable, "server.py", str(port)], cwd=tmp_path) as server:
        try:
            wait_until(lambda: is_listening(port))
            with open_runner(file) as runner:
                for _ in range(2):
                    assert results(play(runner, 8, "count", "count")) == [["1", "2"]] * 8
        finally:
            server.kill()


def test_a_server_that_can_run_only_once_is_not_the_models_mistake(tmp_path):
    message = r'did not start again.*FileExistsError.*"shared": true'
    with open_runner(write_server(tmp_path, "only once")) as runner, pytest.raises(RunError, match=message):
        play(runner, 1, "count")


def test_a_chat_keeps_its_session_until_it_starts_over(tmp_path):
    shown = []
    runner = make_runner(max_tokens=9000)
    engine = Script(runner.chat, [call("count"), "Done."] * 3)

    async def talk(conversation):
        await conversation.say("One.", shown.append)
        await conversation.say("Two.", shown.append)
        conversation.start_over()
        await conversation.say("One.", shown.append)

    with open_plugin(write_server(tmp_path), timeout=300) as tools:
        asyncio.run(talk(Conversation(runner, engine, tools, "Be brief.", greedy=True)))

    assert [message["content"] for message in shown if message["role"] == "tool"] == ["1", "2", "1"]
    for ids, _ in engine.requests:
        prompt = runner.chat.codec.decode(ids)
        assert "Be brief.\n\nCount once." in prompt
        assert prompt.count("Count once.") == 1


def test_the_local_engine_trains_more_episodes_than_there_are_processes(cli, terse, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.tools.mcp_servers.MAX_PROCESSES", 2)
    data = write_rows(tmp_path / "tasks.jsonl", [{"prompt": f"Say {number}", "answer": "4"} for number in range(2)])
    flags = [f"--tools={write_server(tmp_path)}", "--tool.builtin=false", f"--data={data}", f"--model={terse}"]
    flags += ["--config=cispo", "--steps=1", "--batch=2", "--group=3", "--eval.every=0", "--warm_start.steps=0"]

    status, _, err = cli("train", *flags, "--rollout.max_new_tokens=4", "--compute.device=cpu", f"--out={tmp_path}/run")

    assert status == 0, err
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["episodes"] == 6
    assert len(started(tmp_path)) <= 3
    status, out, err = cli("replay", tmp_path / "run", "--check")
    assert status == 0, out + err
