"""The same greedy replies through each interface that users call. The last line is JSON.

Each is timed as a user meets it, in a process of its own from start to exit.
"""

import argparse
import asyncio
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import aiohttp

import agentrl
from agentrl.config.config import Config
from agentrl.data.tasks import read_tasks
from agentrl.episode import Json

SIZES = (1, 48)  # requests
REPLY_TOKENS = 24
TOPICS = "tides bread glaciers chess bees bridges taxes comets soap violins deserts maps wool trains salt clocks"
AGENTRL = [sys.executable, "-m", "agentrl"]
KEY = "tml-benchmark"


def conversations(count: int) -> list[list[Json]]:
    rng = random.Random(0)
    lists = (", ".join(rng.sample(TOPICS.split(), 12)) for _ in range(count))
    return [
        [{"role": "user", "content": f"{topics}: write a long story in which all of these matter."}] for topics in lists
    ]


async def ask(session: aiohttp.ClientSession, url: str, key: str, model: str, messages: Sequence[Json]) -> str:
    body = {"model": model, "messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0}
    async with session.post(
        f"{url}/chat/completions", json=body, headers={"Authorization": f"Bearer {key}"}
    ) as response:
        response.raise_for_status()
        return (await response.json())["choices"][0]["message"]["content"]


async def agent(task: agentrl.Task, llm: agentrl.Endpoint) -> float:
    async with aiohttp.ClientSession() as session:
        return len(await ask(session, llm.base_url, llm.api_key, llm.model, task.messages))


def evaluate(model: str, data: str) -> None:
    agentrl.evaluate(model=model, tool={"builtin": False}, data=data, rollout={"max_new_tokens": REPLY_TOKENS})


def token_api(model: str, data: str) -> None:
    base = agentrl.Model(model)
    rows = [json.loads(line) for line in Path(data).read_text().splitlines()]
    prompts = [
        base.tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"] for row in rows
    ]
    base.sampler().sample(prompts, 1, max_tokens=REPLY_TOKENS, temperature=0)


def finish(process: "subprocess.Popen[Any]", start: float, was_stopped: bool = False) -> Json:
    _, status, usage = os.wait4(process.pid, 0)
    if status and not was_stopped:
        sys.exit(f"{process.args!r} failed")
    return {"seconds": round(time.perf_counter() - start, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 1)}


def time_command(*command: object) -> Json:
    start = time.perf_counter()
    return finish(subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, cwd=Path(__file__).parent), start)


def time_server(model: str, count: int, out: Path) -> Json:
    async def ask_all(url: str) -> None:
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(ask(session, url, KEY, model, messages) for messages in conversations(count)))

    start = time.perf_counter()
    command = [*AGENTRL, "serve", "--model", model, "--port", "0", "--out", str(out)]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"AGENTRL_API_KEY": KEY})
    try:
        assert server.stdout
        found = next(
            match for line in server.stdout if (match := re.search(r"TINKER_BASE_URL=['\"]?([^'\"\s]+)", line))
        )
        asyncio.run(ask_all(f"{found[1]}/v1"))
    finally:
        server.terminate()
    return finish(server, start, was_stopped=True)


def measure(name: str, model: str, count: int, folder: Path) -> Json:
    data = folder / "tasks.jsonl"
    data.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations(count)))
    flags = ["--data", data, "--rollout.max_new_tokens", REPLY_TOKENS]
    if name == "serve":
        return time_server(model, count, folder / "serve")
    if name in ("evaluate", "token_api"):
        return time_command(sys.executable, "-c", f"import interfaces; interfaces.{name}({model!r}, {str(data)!r})")
    if name == "judge":
        saved = folder / "replies.jsonl"
        ids = [task.id for task in read_tasks(str(data))]
        saved.write_text("".join(json.dumps({"id": id, "text": f"Once upon a time, {id}."}) + "\n" for id in ids))
        return time_command(*AGENTRL, "eval", *flags, "--env", "chat", "--predictions", saved, "--judge.model", model)
    own_flags: dict[str, list[object]] = {
        "eval": ["eval", "--tool.builtin", "false"],
        "endpoint": ["eval", "--agent.run", f"{__file__}:agent"],
        "dry_run": ["train", "--agent.run", f"{__file__}:agent", "--dry_run", "--out", folder / "run"],
    }
    return time_command(*AGENTRL, *own_flags[name], *flags, "--model", model)


NAMES = ("eval", "evaluate", "endpoint", "serve", "token_api", "judge", "dry_run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--part", action="append", choices=NAMES, help="run only this one; by default, all")
    args = parser.parse_args()

    results: Json = {"help": time_command(*AGENTRL, "train", "--help")}
    for name in args.part or NAMES:
        for count in SIZES:
            with tempfile.TemporaryDirectory() as scratch:
                results[f"{name}_{count}"] = measure(name, args.model, count, Path(scratch))
            print(f"{name}, {count}: {results[f'{name}_{count}']}", flush=True)
    print(json.dumps(results))


if __name__ == "__main__":
    main()
