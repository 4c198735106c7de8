"""Plays a verifiers taskset against agentrl's endpoint. As a script, it prints the taskset's rows for --data.

verifiers' runtime and endpoint default to a hosted service, so both are set here. Only its command line uploads runs.
"""

import argparse
import asyncio
import functools
import json
import os
import sys
import uuid
from pathlib import Path
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils.loaders import load_environment, resolve_env_config

# The null harness is a chat loop with the taskset's tools. The default one would give the model a shell on this host.
AGENT = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}

# verifiers starts its harness with uv, and downloads one unless it finds this environment's.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


def make_env(taskset: str) -> vf.Env:
    config = resolve_env_config({"taskset": {"id": taskset}, "agent": AGENT})
    roles = list(agent_config_fields(config))
    if roles != ["agent"]:  # the others would run on the hosted service
        raise ValueError(f"{taskset} has the roles {', '.join(roles)}, and only a single agent can be trained")
    return load_environment(config)


@functools.cache
def load_tasks(taskset: str, limit: int) -> list[vf.Task]:
    return list(make_env(taskset).taskset.take(limit))


async def run(task: Any, llm: Any) -> float:
    row = task.extra
    # In threads, since imports and downloads would hold up the other episodes.
    env = await asyncio.to_thread(make_env, row["taskset"])
    tasks = await asyncio.to_thread(load_tasks, row["taskset"], row["limit"])

    # verifiers reads the key from a variable, and each of the concurrent episodes has its own.
    key_variable = f"EPISODE_API_KEY_{uuid.uuid4().hex}"
    os.environ[key_variable] = llm.api_key
    client = vf.EvalClientConfig(base_url=llm.base_url, api_key_var=key_variable)
    try:
        async with env.serving():
            episode = await env.run_episode(tasks[row["index"]], vf.ModelContext(llm.model, client))
    finally:
        del os.environ[key_variable]

    if not episode.ok:
        error = episode.last_error or episode.traces[-1].last_error
        raise RuntimeError(f"verifiers failed: {error.message}")
    return episode.traces[0].reward


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("taskset", help="an installed taskset, or a module on PYTHONPATH or beside this file")
    parser.add_argument("--limit", type=int, default=1000, help="the most tasks to take")
    options = parser.parse_args()
    try:
        tasks = load_tasks(options.taskset, options.limit)
    except ModuleNotFoundError as error:
        parser.error(f"{error} For a file of your own, put its folder on PYTHONPATH.")
    for index, task in enumerate(tasks):
        prompt = task.data.prompt_text or f"Task {index}"
        print(json.dumps({"prompt": prompt, "taskset": options.taskset, "limit": options.limit, "index": index}))
