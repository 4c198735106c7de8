"""An environment behind an OpenEnv server. Each episode is one session of the server, over a WebSocket.

The openenv package needs another mcp than agentrl, so this file speaks the server's protocol without it.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any

import aiohttp

from agentrl import Environment, Episode, Observation, Reply, Step, StopReason, Task, Tool

FIRST_SEEDS = {"train": 0, "heldout": 1_000_000_000}
TOOL = "act"

Json = dict[str, Any]


class InvalidAction(Exception):
    """The model's action can't be taken. The model sees the message."""


def without_metadata(fields: Json) -> Json:
    """Every action and observation has `metadata`, which is not meant for the model."""
    return {name: value for name, value in fields.items() if name != "metadata"}


def only_text_field(schema: Json) -> str | None:
    """The name of an action's field, if it has just one, and that is a string."""
    types = {name: field.get("type") for name, field in schema["properties"].items()}
    if list(types.values()) == ["string"]:
        return next(iter(types))
    return None


def as_text(observation: Json) -> str:
    fields = without_metadata(observation)
    values = list(fields.values())
    if len(values) == 1 and isinstance(values[0], str):
        return values[0]
    return json.dumps(fields, ensure_ascii=False)


def reset_arguments(task: Task) -> Json:
    """The task's own, with a seed if it has none. Without one, a group's rollouts would each get another puzzle."""
    arguments = task.extra.get("reset")
    if not isinstance(arguments, dict):
        raise ValueError('a task needs "reset", an object with the arguments of the server\'s reset')
    row = json.dumps([task.id, task.messages, arguments], sort_keys=True)
    return {"seed": zlib.crc32(row.encode()) % 2**31} | arguments


class Session:
    """A connection to the server, which keeps an instance of its environment for it."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._http = aiohttp.ClientSession(raise_for_status=True)
        self._socket: aiohttp.ClientWebSocketResponse | None = None

    async def open(self) -> Json:
        """Returns the JSON Schema of an action."""
        try:
            async with self._http.get(f"{self._url}/schema") as response:
                schema = (await response.json())["action"]
            self._socket = await self._http.ws_connect(f"{self._url}/ws")
        except (aiohttp.ClientError, KeyError) as error:
            raise ConnectionError(f"no OpenEnv server answers at {self._url}: {error}") from None
        return schema | {"properties": without_metadata(schema["properties"])}

    async def ask(self, kind: str, data: Json) -> Json:
        """Sends a reset or a step. Returns its `observation`, `reward` and `done`."""
        assert self._socket
        with contextlib.suppress(ConnectionError):  # a full server hangs up at once, but has said why
            await self._socket.send_json({"type": kind, "data": data})
        message = await self._socket.receive()
        if message.type is not aiohttp.WSMsgType.TEXT:
            raise ConnectionError("the OpenEnv server closed the connection")

        response = message.json()
        result = response["data"]
        if response["type"] != "error":
            return result
        if result["code"] == "VALIDATION_ERROR" and kind == "step":
            reasons = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in result["errors"]]
            raise InvalidAction("; ".join(reasons))
        if result["code"] == "CAPACITY_REACHED":
            raise RuntimeError(
                f"the OpenEnv server is full. Set --rollout.concurrency to at most {result['max_sessions']}, or raise "
                "the server's max_concurrent_envs."
            )
        raise RuntimeError(f"the OpenEnv server failed in {kind}: {result['message']}")

    async def close(self) -> None:
        async with self._http:
            if self._socket and not self._socket.closed:
                with contextlib.suppress(ConnectionError):
                    await self._socket.send_json({"type": "close"})
                    await self._socket.receive()  # it hangs up once the session's place is free for the next


class OpenEnv(Environment):
    """If an action is a single string, the reply is the action. Otherwise the model calls the tool `act`."""

    rewards = ("format", "unfinished")
    step_rewards = ("server",)

    def __init__(
        self,
        tools: Any = (),
        *,
        url: str,
        system_prompt: str = "",
        success_reward: float | None = None,
        train_tasks: int = 200,
        heldout_tasks: int = 50,
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(f"url must begin with http:// or https://, not {url!r}")
        if min(train_tasks, heldout_tasks) < 1:
            raise ValueError("train_tasks and heldout_tasks must be at least 1")
        self.url = url.rstrip("/")
        self.system_prompt = system_prompt
        self.success_reward = success_reward
        self.sizes = {"train": train_tasks, "heldout": heldout_tasks}
        self.session: Session | None = None
        self.total_reward = 0.0

    def load_tasks(self, split: str) -> Iterator[Json]:
        if split not in FIRST_SEEDS:
            raise ValueError(f"the splits are train and heldout, not {split}")
        for seed in range(FIRST_SEEDS[split], FIRST_SEEDS[split] + self.sizes[split]):
            yield {"id": f"seed-{seed}", "prompt": f"Seed {seed}", "reset": {"seed": seed}}

    async def reset(self, task: Task) -> Observation:
        arguments = reset_arguments(task)
        self.session = Session(self.url)
        schema = await self.session.open()
        self.text_field = only_text_field(schema)
        self.tools = []
        if not self.text_field:
            self.tools = [Tool(TOOL, "Take an action in the environment.", schema, self._act)]

        result = await self.session.ask("reset", arguments)
        messages = [{"role": "user", "content": as_text(result["observation"])}]
        if self.system_prompt:
            messages.insert(0, {"role": "system", "content": self.system_prompt})
        return Observation(messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        if self.text_field:
            text, reward, done = await self._act({self.text_field: reply.content})
            return Step([{"role": "user", "content": text}], done, {"server": reward})
        if not reply.calls:  # only the server ends an episode, or never acting would pay better than losing
            return Step([{"role": "user", "content": f"Call {TOOL} to take an action."}], rewards={"server": 0.0})

        messages = []
        rewards = {"server": 0.0}
        done = False
        for call in reply.calls:
            if done:
                text = json.dumps({"error": "the episode is over"})
            elif call.error or call.name != TOOL:
                text = json.dumps({"error": call.error or f"unknown tool {call.name!r}"})
            else:
                text, reward, done = await self._act(call.arguments)
                rewards["server"] += reward
            messages.append({"role": "tool", "name": call.name, "content": text})
        return Step(messages, done, rewards)

    async def _act(self, action: Json) -> tuple[str, float, bool]:
        """What the model sees, the reward, and whether the episode is over."""
        assert self.session
        try:
            result = await self.session.ask("step", action)
        except InvalidAction as error:
            return json.dumps({"error": str(error)}), 0.0, False
        reward = float(result["reward"] or 0)
        self.total_reward += reward
        return as_text(result["observation"]), reward, result["done"]

    def succeeded(self, episode: Episode) -> bool | None:
        """OpenEnv has no notion of success, so the user names the total reward that counts as one."""
        if self.success_reward is None:
            return None
        return episode.stop is StopReason.DONE and round(self.total_reward, 6) >= self.success_reward

    async def close(self) -> None:
        if self.session:
            await self.session.close()
