"""A small stored run, for the tests of replay and of the report."""

import asyncio
import base64
import contextlib
import dataclasses
import gzip
import json
import re

from agentrl import Call
from agentrl.algorithms.advantages import estimate_advantages
from agentrl.chat.template import Chat
from agentrl.config.parsing import parse_config
from agentrl.rollout.runner import RolloutRunner
from agentrl.runs.folder import RunFolder
from agentrl.runs.monitor.metrics import episode_metrics
from agentrl.training.setup.environments import open_env_specs
from tests.helpers.episodes import Script, ask, call
from tests.helpers.models import tiny_tokenizer

# HTML, rich's markup, a terminal code, a format field, and a character of several tokens.
HOSTILE = '</script><img src=x onerror="document.title=1"><!-- [bold red]x[/] \x1b[2J {DATA} 🦊'
HOSTILE_AS_SHOWN = HOSTILE.replace("\x1b", "\\u001b")

TOOLS = """
from agentrl import tool

@tool
def tally(state: dict, n: int):
    state["sum"] = state.get("sum", 0) + n
    return state["sum"]

@tool
def echo(text: str):
    return text
"""

# The replies of each member of a group: right, wrong, hostile, and cut off.
SCRIPTS = [
    [call("tally", n=2), call("tally", n=3), "It is 5."],
    [call("tally", n=2), "It is 2."],
    [call("echo", text=HOSTILE), HOSTILE],
    ["§" * 200],
]


def write_scripted_run(folder, model):
    """Stores two steps of a group of four, played by a script through real tools. Returns the run's folder."""
    tools_file = folder / "mine.py"
    tools_file.write_text(TOOLS)
    flags = [f"--out={folder / 'run'}", f"--model={model}", f"--tools={tools_file}", "--tool.builtin=false"]
    config = parse_config([*flags, "--config=smollm2", "--rollout.max_new_tokens=150"])
    chat = Chat(tiny_tokenizer())
    task = ask("Add 2 and 3.", calls=(Call("tally", {"n": 2}), Call("tally", {"n": 3})), answers=("5",))
    tasks_by_step = {1: dataclasses.replace(task, id="sum"), 2: dataclasses.replace(task, id=HOSTILE)}

    with contextlib.closing(RunFolder(config)) as run, open_env_specs(config) as env_specs:
        run.begin(config, chat.tokenizer)
        runner = RolloutRunner(env_specs, chat, dataclasses.replace(config.rollout, thinking=0))
        for step, step_task in tasks_by_step.items():
            group = []
            for replies in SCRIPTS:
                [[episode]] = asyncio.run(runner.sample(Script(chat, replies), [step_task], 1, ""))
                group.append(episode)
            run.save_episodes("train", step, [group], estimate_advantages([group], config.loss))
            metrics = episode_metrics([group], len(group))
            run.log("train", step, metrics | {"logprob_gap": 1e-5, f"reward/{HOSTILE}": step})
    return run.path


def make_tally_add_squares(run):
    """Changes the run's tool, so that it answers differently from the record."""
    (run.parent / "mine.py").write_text(TOOLS.replace("+ n", "+ n * n"))


def packed_text(report):
    """The JSON of the conversations in a report's file."""
    data = json.loads(re.search(r'type="application/json">(.*)</script>', report.read_text("utf-8"))[1])
    return b"".join(gzip.decompress(base64.b64decode(pack)) for pack in data["packs"]).decode()


def shown_ids(output):
    """The ids of the episodes whose transcripts are in the output."""
    return re.findall(r"^── (\S+)", output, re.MULTILINE)
