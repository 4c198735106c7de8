"""Agents without an SDK, and a scripted model for them to talk to."""

import asyncio
import dataclasses
import shlex
import sys
import textwrap
from pathlib import Path

from agentrl.chat.template import Chat
from agentrl.config.settings import AgentSettings
from agentrl.data.tasks import read_tasks
from agentrl.rollout.agents.player import open_player
from agentrl.rollout.runner import RolloutRunner
from agentrl.training.setup.environments import open_env_specs
from tests.helpers.episodes import Script, ask, make_runner
from tests.helpers.files import write_rows
from tests.helpers.models import tiny_tokenizer

PLAIN_CLIENT = """
import json, os, subprocess, sys, time, urllib.request

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

def post(llm, body, route="/chat/completions", **headers):
    headers["authorization"] = f"Bearer {llm.api_key}"
    request = urllib.request.Request(llm.base_url + route, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as response:
        return json.load(response)

def say(llm, messages, **fields):
    return post(llm, {"messages": list(messages), **fields})["choices"][0]["message"]

def user(text):
    return {"role": "user", "content": text}
"""


def write_agent(folder, body):
    """A file whose function `run(task, llm)` has this body. Returns its name for --agent.run."""
    path = folder / "agent.py"
    path.write_text(f"{PLAIN_CLIENT}\ndef run(task, llm):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n")
    return f"{path}:run"


AS_COMMAND = """
import types
row = json.loads(sys.stdin.readline())
task = types.SimpleNamespace(id=row["id"], messages=row["messages"], extra=row)
llm = types.SimpleNamespace(base_url=os.environ["OPENAI_BASE_URL"], api_key=os.environ["OPENAI_API_KEY"])
assert (os.environ["ANTHROPIC_BASE_URL"] + "/v1", os.environ["ANTHROPIC_API_KEY"]) == (llm.base_url, llm.api_key)
print(json.dumps(run(task, llm)))
"""


def as_command(folder, body):
    function = "def run(task, llm):" + body.replace("\n", "\n    ")
    (folder / "agent.py").write_text(PLAIN_CLIENT + function + AS_COMMAND)
    return AgentSettings(command=shlex.join([sys.executable, str(folder / "agent.py")]))


def play_agent(folder, agent, replies, tasks=None, group_size=1, engine=None, **settings):
    """The groups that the agent plays while the model says `replies`. `agent` is AgentSettings or a function's body."""
    if isinstance(agent, str):
        agent = AgentSettings(run=write_agent(folder, agent))
    runner = make_runner(**settings)

    async def main():
        async with open_player(agent, runner.settings, folder) as player:
            with_agent = dataclasses.replace(runner, agent=player)
            return await with_agent.sample(engine or Script(runner.chat, replies), tasks or [ask()], group_size, "seed")

    return asyncio.run(main())


def play_in_workspace(replies, *flags, group=1, engine=Script):
    """The episodes of the task in ./task, with the settings of `flags`, while the model says `replies`."""
    from agentrl.config.parsing import parse_config  # late, since `make gpu` runs on hosts without its parser

    config = parse_config([*flags, "--rollout.thinking=0"])
    tasks = read_tasks(Path("task"))

    async def main(env_specs):
        async with open_player(config.agent, config.rollout, Path(), env_specs.values()) as player:
            runner = RolloutRunner(env_specs, Chat(tiny_tokenizer()), config.rollout, player)
            await runner.check(tasks)
            return (await runner.sample(engine(runner.chat, replies), tasks, group, "seed"))[0]

    with open_env_specs(config) as env_specs:
        return asyncio.run(main(env_specs))


# Three branches: a conversation of two turns, and two requests that continue nothing.
SUMMARISING = """
response = post(llm, {"messages": list(task.messages)})
first = response["choices"][0]["message"]
say(llm, [user("Sum up: " + first["content"])])
say(llm, [user("And again: " + first["content"])])
say(llm, [*task.messages, first, user("Sure?")])
return {"reward": response["usage"]["completion_tokens"] / 4, "answer": "fine", "success": True}
"""


# A forced call, and then three answers in JSON, of which it goes on with the likeliest. A random model can do that.
CONSTRAINED = """
digit = {"type": "integer", "minimum": 0, "maximum": 9}
schema = {"type": "object", "properties": {"a": digit}, "required": ["a"], "additionalProperties": False}
tools = [{"type": "function", "function": {"name": "add", "parameters": schema}}]
messages = [*task.messages, say(llm, task.messages, tools=tools, tool_choice="required", parallel_tool_calls=False)]
messages.append({"role": "tool", "tool_call_id": messages[-1]["tool_calls"][0]["id"], "content": "7"})

as_json = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}
choices = post(llm, {"messages": messages, "n": 3, "logprobs": True, "top_logprobs": 2, **as_json})["choices"]
best = max(choices, key=lambda choice: sum(entry["logprob"] for entry in choice["logprobs"]["content"]))
say(llm, [*messages, best["message"], user("Why?")], max_tokens=1, **as_json)
digits = [json.loads(choice["message"]["content"])["a"] for choice in choices]
return {"reward": sum(digits) / 27, "digits": digits}
"""


def agent_flags(folder, model):
    data = write_rows(folder / "tasks.jsonl", [{"prompt": f"Say {number}"} for number in range(4)])
    flags = {"agent.run": write_agent(folder, SUMMARISING), "model": model, "data": data, "eval.data": data}
    flags |= {"steps": 2, "batch": 2, "group": 6, "rollout.turns": 4, "rollout.max_new_tokens": 20}
    return ["train", *(f"--{name}={value}" for name, value in flags.items()), f"--out={folder / 'run'}"]
