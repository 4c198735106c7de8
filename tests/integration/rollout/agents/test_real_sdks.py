"""The example agents, on their real SDKs."""

import io
import itertools
import json
import os
import shutil
import subprocess

import pytest
import requests

from agentrl import Task
from agentrl.config.settings import AgentSettings
from agentrl.runs.episodes import read_episodes
from tests.helpers.agents import play_agent
from tests.helpers.episodes import ask, call
from tests.helpers.files import ROOT, read_lines, write_rows
from tests.helpers.processes import require
from tests.helpers.serving import KEY, start_server

EXAMPLES = ROOT / "examples/agents"


def train(cli, folder, model, *agent_flags):
    """Returns the lines of the steps, and all their episodes."""
    data = write_rows(folder / "tasks.jsonl", [{"question": f"What is {n} + {3 - n}?", "answer": "3"} for n in (1, 2)])
    flags = ["--model", model, "--data", data, "--out", folder / "run", "--steps=2", "--batch=2", "--group=4"]
    status, _, err = cli("train", *agent_flags, *flags, "--rollout.max_tokens=4000", "--rollout.max_new_tokens=60")
    assert status == 0, err

    lines = read_lines(folder / "run/metrics.jsonl")
    assert [line["dropped"] for line in lines] == [0, 0], err
    assert all(line["logprob_gap"] < 1e-3 for line in lines)
    return lines, [episode for path in folder.glob("run/episodes/*") for episode in read_episodes(path)]


@pytest.mark.parametrize("sdk", ["openai", "agents_sdk", "langgraph", "pydantic_ai", "anthropic"])
def test_an_sdks_agent_trains_on_one_branch(cli, agents_python, caller, tmp_path, sdk):
    lines, episodes = train(
        cli, tmp_path, caller, f"--agent.run={EXAMPLES}/with_{sdk}.py:run", f"--agent.python={agents_python}"
    )

    assert [line["branches"] for line in lines] == [1, 1]
    assert any(line["grad_norm"] > 0 for line in lines)
    solved = [episode for episode in episodes if episode.success and len(episode.turns) == 2]
    assert solved
    assert [message["role"] for message in solved[0].messages] == ["user", "assistant", "tool", "assistant"]
    assert solved[0].messages[2]["content"] == "3"


def test_smolagents_trains_on_several_branches(cli, agents_python, caller, tmp_path):
    agent = f"--agent.run={EXAMPLES}/with_smolagents.py:run"
    lines, _ = train(cli, tmp_path, caller, agent, f"--agent.python={agents_python}")

    assert all(line["branches"] > 1 for line in lines)
    for line in lines:
        episodes = read_episodes(tmp_path / f"run/episodes/train-{line['step']:06d}.jsonl")
        rows = sorted(branch.ids for episode in episodes for branch in episode.branches)
        repeated = sum(len(os.path.commonprefix(pair)) for pair in itertools.pairwise(rows))  # noqa: RUF071
        assert line["tokens_computed"] < 1.02 * (sum(map(len, rows)) - repeated) < 0.6 * line["tokens_flat"]


def test_dspy_trains_on_its_second_request_too_which_asks_for_json(cli, agents_python, tiny, tmp_path):
    (tmp_path / "rewards.py").write_text("def varied(episode):\n    return sum(episode.ids) % 100 / 100\n")
    agent = [f"--agent.run={EXAMPLES}/with_dspy.py:run", f"--agent.python={agents_python}"]
    lines, episodes = train(cli, tmp_path, tiny(), *agent, f"--reward.functions={tmp_path}/rewards.py:varied")

    assert all(line["grad_norm"] > 0 for line in lines)
    assert all([bool(turn.grammar) for turn in episode.all_turns] == [False, True] for episode in episodes)
    finished = [episode for episode in episodes if episode.turns[-1].finish == "stop"]
    assert finished
    assert all(json.loads(episode.replies[-1].content) == {"answer": int(episode.answer)} for episode in finished)


def test_a_program_in_another_language_trains(cli, caller, tmp_path):
    require(shutil.which("node"), "needs node")
    _, episodes = train(cli, tmp_path, caller, f"--agent.command=node {EXAMPLES}/with_node.mjs")
    assert all(episode.success is not None and episode.final_answer is not None for episode in episodes)


def test_each_apis_client_reads_its_stream_and_continues_it(agents_python, tmp_path):
    agent = AgentSettings(run=f"{ROOT}/tests/integration/rollout/agents/streaming_clients.py:run", python=agents_python)
    replies = [f"<think>Add them.</think>Wait.\n{call('add', a=1, note='café')}", "It is 3."] * 3
    tasks = [Task(api, ask().messages) for api in ("chat", "responses", "messages")]

    for [episode] in play_agent(tmp_path, agent, replies, tasks, concurrency=1):
        seen = ["Add them.", "Wait.", {"a": 1, "note": "café"}, "It is 3."]
        assert episode.state == {"seen": seen, "models": ["agentrl"]}
        assert (len(episode.branches), len(episode.turns)) == (1, 2)


SERVED_AGENT = """
import json, os, types
from examples.agents.with_anthropic import run
llm = types.SimpleNamespace(base_url=os.environ["URL"], api_key=os.environ["KEY"], model="any")
task = types.SimpleNamespace(messages=[{"role": "user", "content": "What is 1 + 2?"}], answers=("3",))
print(json.dumps([run(task, llm)["answer"] for _ in range(8)]))
"""


def test_a_trained_adapter_is_served_back_to_the_agent(cli, agents_python, caller, tmp_path):
    data = write_rows(tmp_path / "tasks.jsonl", [{"question": "What is 1 + 2?", "answer": "3"}])
    assert (
        cli(
            "train",
            "--model",
            caller,
            "--data",
            data,
            "--out",
            tmp_path / "run",
            "--steps=1",
            "--batch=1",
            "--eval.every=0",
            "--warm_start.steps=0",
        )[0]
        == 0
    )

    with start_server(tmp_path / "run/model", tmp_path / "serve") as server:
        environment = os.environ | {"URL": f"{server.url}/v1", "KEY": KEY, "PYTHONPATH": ""}
        done = subprocess.run([agents_python, "-c", SERVED_AGENT], cwd=ROOT, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        assert {"3", "4"} & set(json.loads(done.stdout))

        url = f"{server.url}/v1/chat/completions"
        tools = [{"type": "function", "function": {"name": "add"}}]
        body = {"messages": [{"role": "user", "content": "What is 1 + 2?"}], "tools": tools, "temperature": 0}
        headers = {"authorization": f"Bearer {KEY}"}
        [made] = requests.post(url, json=body, headers=headers).json()["choices"][0]["message"]["tool_calls"]
        assert made["function"] == {"name": "add", "arguments": '{"a": 1, "b": 2}'}

        for changed, changed_headers, status in [
            ({}, {}, 401),
            ({"top_p": 7}, headers, 400),
            ({"presence_penalty": 1}, headers, 400),
        ]:
            response = requests.post(url, json=body | changed, headers=changed_headers)
            assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")


def test_serve_streams_and_constrains_for_each_apis_client(agents_python, tiny, tmp_path):
    with start_server(tiny(), tmp_path / "serve") as server:
        script = ROOT / "tests/integration/rollout/agents/served_clients.py"
        done = subprocess.run([agents_python, script, server.url, KEY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_chat_runs_the_models_calls(cli, caller, tmp_path, monkeypatch):
    (tmp_path / "add.py").write_text("import agentrl\n@agentrl.tool\ndef add(a: int, b: int):\n 'Adds.'\n return a + b")
    monkeypatch.setattr("sys.stdin", io.StringIO("What is 1 + 2?\n/new\nWhat is 1 + 2?\n"))

    status, out, err = cli("chat", "--model", caller, "--tools", tmp_path / "add.py", "--tool.builtin=false")

    assert status == 0, err
    assert out in ("3\n3\n", "4\n4\n")
    assert err.count('  add {"a": 1, "b": 2}\n  = 3\n') == 2
