"""Steps a minute with and without asynchronous rollouts: a real trainer, a stand-in server, and tools that sleep.

A first run measures the update. The tools then take as long. The last line is JSON.
"""

import contextlib
import json
import multiprocessing
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

from aiohttp import web
from workload import SETTINGS

from agentrl.engines.remote.identity import ModelIdentity
from agentrl.episode import Json
from agentrl.model.policy import Policy
from agentrl.runs.records import read_metrics

STEPS = 9
NUM_TASKS = 64
REPLY_TOKENS = 24
TRAIN_FLAGS = (
    "--config smollm2 --engine sglang --sglang.weights adapter --batch 4 --group 4 "
    "--warm_start.steps 0 --eval.every 0 --checkpoint.every 0"
)
ENVIRONMENT = """
import asyncio
from agentrl import Environment, Observation, Step

class Slow(Environment):
    async def reset(self, task):
        return Observation(task.messages)

    async def step(self, reply):
        await asyncio.sleep({seconds})
        return Step(done=True, rewards={{"length": len(reply.text) / 100}})
"""


def serve(listener: socket.socket, probe_logprobs: list[float], stop_id: int) -> None:
    """A stand-in SGLang server. One answer serves every route: random tokens, and what the identity probe expects."""

    async def handle(request: web.Request) -> web.Response:
        ids = [*random.choices(range(100, 600), k=REPLY_TOKENS), stop_id]
        meta = {
            "finish_reason": {"type": "stop"},
            "output_token_logprobs": [[-9.0, token] for token in ids],
            "input_token_logprobs": [[logprob] for logprob in (None, *probe_logprobs)],
        }
        return web.json_response({"model_path": "stand-in", "output_ids": ids, "meta_info": meta})

    app = web.Application()
    app.router.add_route("*", "/{route}", handle)
    web.run_app(app, sock=listener, print=None)


@contextlib.contextmanager
def stand_in_server(model: str) -> Iterator[str]:
    """Runs `serve` in another process, and gives its URL."""
    config = SETTINGS
    policy = Policy(model, config.lora, config.compute)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = (listener, ModelIdentity(policy).probe_logprobs, policy.config.eos_token_id)
        server = multiprocessing.get_context("spawn").Process(target=serve, args=arguments, daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


def train(model: str, url: str, *, tool_seconds: float, staleness: int, steps: int) -> list[Json]:
    """Runs `agentrl train` with tools that all take as long, and returns the metrics of each step."""
    environment = ENVIRONMENT.format(seconds=tool_seconds)
    return train_on(environment, model, url, f"--rollout.staleness={staleness}", f"--steps={steps}")


def train_on(environment: str, model: str, url: str, *flags: str) -> list[Json]:
    """Runs `agentrl train` on the environment with this source code, and returns the metrics of each step."""
    with tempfile.TemporaryDirectory() as folder:
        env = Path(folder, "slow.py")
        env.write_text(environment)
        tasks = Path(folder, "tasks.jsonl")
        rows = [json.dumps({"prompt": f"Task {number}"}) for number in range(NUM_TASKS)]
        tasks.write_text("\n".join(rows))
        run = Path(folder, "run")

        command = [sys.executable, "-m", "agentrl", "train", *TRAIN_FLAGS.split(), *flags]
        command += ["--model", model, "--sglang.url", url, "--env", str(env), "--data", str(tasks), "--out", str(run)]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr)
        return read_metrics(run)


def measure(model: str, steps: int = STEPS) -> Json:
    """The times of a synchronous step, and the rate of steps without and with sampling ahead."""
    with stand_in_server(model) as url:
        calibration = train(model, url, tool_seconds=0, staleness=0, steps=3)
        after_warm_up = calibration[1:]
        update_seconds = fmean(line["seconds"] - line["seconds_sampling"] for line in after_warm_up)

        synchronous = train(model, url, tool_seconds=update_seconds, staleness=0, steps=steps)
        asynchronous = train(model, url, tool_seconds=update_seconds, staleness=1, steps=steps)

    sampling_seconds = fmean(line["seconds_sampling"] for line in synchronous)
    step_seconds = fmean(line["seconds"] for line in synchronous)
    overlapped_step_seconds = fmean(line["seconds"] for line in asynchronous)
    return {
        "seconds_sampling": sampling_seconds,
        "seconds_update": step_seconds - sampling_seconds,
        "steps_a_minute": 60 / step_seconds,
        "asynchronous": 60 / overlapped_step_seconds,
        "speedup": step_seconds / overlapped_step_seconds,
    }


if __name__ == "__main__":
    results = measure(SETTINGS.model)
    print(json.dumps({name: round(value, 2) for name, value in results.items()}))
