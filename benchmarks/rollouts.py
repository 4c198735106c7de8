"""The rollout loop's own CPU time a turn, with 1,024 episodes at once, slow tools and a stand-in SGLang server."""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from aiohttp import web
from workload import SETTINGS

from agentrl.chat.loading import load_tokenizer
from agentrl.chat.template import Chat
from agentrl.engines.remote.opening import build_engine
from agentrl.engines.remote.server import RemoteServer
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.episode import Json
from agentrl.model.policy import Policy
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.tools.plugins import open_tools
from agentrl.training.run import frozen_heap
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.tasks import load_tasks

EPISODES = 1024
TOOL_SECONDS = 3.0
REPLY_SECONDS = 0.2
TOOL_CALL = '<tool_call>\n{"name": "calculate_math", "arguments": {"expression": "245 * 73"}}\n</tool_call>'
ANSWER = "It is 5."


class SlowTool:
    """Stands for every tool. It sleeps, and counts how many calls are under way at once."""

    def __init__(self, seconds: float) -> None:
        self.most_at_once = 0
        self._seconds = seconds
        self._num_started = 0
        self._num_finished = 0

    async def run(self, arguments: Json) -> Json:
        self._num_started += 1
        self.most_at_once = max(self.most_at_once, self._num_started - self._num_finished)
        await asyncio.sleep(self._seconds)
        self._num_finished += 1
        return {"result": self._num_started + self._num_finished}  # no two alike, so that no cache helps


def serve(listener: socket.socket, call_ids: list[int], answer_ids: list[int]) -> None:
    """A stand-in SGLang server. It calls a tool in an episode's first turn, and answers in the second."""
    weight_version = "default"
    call_text = str(call_ids).strip("[]")  # as text, a list is quick to find in another

    async def handle(request: web.Request) -> web.Response:
        nonlocal weight_version
        body = await request.json() if request.can_read_body else {}
        weight_version = body.get("weight_version", weight_version)
        if request.path != "/generate":
            return web.json_response({"weight_version": weight_version})

        await asyncio.sleep(REPLY_SECONDS)
        has_called = call_text in str(body["input_ids"])
        ids = answer_ids if has_called else call_ids
        meta = {
            "finish_reason": {"type": "stop"},
            "output_token_logprobs": [[-0.5, token, None] for token in ids],
            "weight_version": weight_version,
        }
        return web.json_response({"output_ids": ids, "meta_info": meta})

    app = web.Application()
    app.router.add_route("*", "/{route}", handle)
    web.run_app(app, sock=listener, print=None, backlog=2 * EPISODES)


@contextlib.contextmanager
def stand_in_server(chat: Chat, episodes: int) -> Iterator[str]:
    """Runs `serve` in another process, whose CPU time is not counted, and gives its URL."""
    call_ids = [*chat.codec.encode(TOOL_CALL), chat.tokenizer.eos_token_id]
    answer_ids = [*chat.codec.encode(ANSWER), chat.tokenizer.eos_token_id]
    with socket.create_server(("127.0.0.1", 0), backlog=2 * episodes) as listener:
        spawn = multiprocessing.get_context("spawn")
        server = spawn.Process(target=serve, args=(listener, call_ids, answer_ids), daemon=True)
        server.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.kill()


async def measure(model: str, episodes: int = EPISODES, tool_seconds: float = TOOL_SECONDS) -> Json:
    """Plays one batch of two-turn episodes, and returns its wall time and this process's CPU time a turn."""
    config = SETTINGS
    chat = Chat(load_tokenizer(model))
    env_class = load_environment("tools")
    slow_tool = SlowTool(tool_seconds)

    with contextlib.ExitStack() as stack:
        url = stack.enter_context(stand_in_server(chat, episodes))

        real_tools = stack.enter_context(open_tools([], config.tool))
        tools = [dataclasses.replace(tool, run=slow_tool.run) for tool in real_tools]
        env_spec = EnvSpec(lambda: env_class(tools), Scorer(env_class.rewards, config.reward))
        runner = RolloutRunner({"": env_spec}, chat, config.rollout)

        backend = SglangBackend(dataclasses.replace(config.sglang, concurrency=episodes))
        client = backend.new_client(url)
        stack.callback(client.close)
        policy = Policy(model, config.lora, config.compute)
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine = build_engine([RemoteServer(backend.api(client))], backend, policy, folder, policy.device)
        await engine.update_weights(policy, 0)

        tasks = load_tasks("tools", "train", "data")[: episodes // config.group]
        stack.enter_context(frozen_heap())  # as in `agentrl train`
        wall_start = time.perf_counter()
        cpu_start = time.process_time()
        groups = await runner.sample(engine, tasks, config.group, "seed")
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start

    turns = 0
    for group in groups:
        turns += sum(len(episode.turns) for episode in group)
    return {
        "turns": turns,
        "at_once": slow_tool.most_at_once,
        "seconds": wall_seconds,
        "cpu_ms_per_turn": 1000 * cpu_seconds / turns,
    }


if __name__ == "__main__":
    print(json.dumps(asyncio.run(measure(SETTINGS.model))))
