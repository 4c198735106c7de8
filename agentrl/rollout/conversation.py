"""A person's conversation with a model that may call tools."""

import logging
import secrets
from collections.abc import AsyncIterator, Sequence

from agentrl.engines.engine import Engine, SamplingParams
from agentrl.environment import Tool
from agentrl.episode import Message
from agentrl.rollout.runner import RolloutRunner
from agentrl.tools.calls import run_calls
from agentrl.tools.state import ToolState, using

log = logging.getLogger(__name__)


class Conversation:
    """Each of the user's messages is answered within the limits of one episode."""

    def __init__(
        self, runner: RolloutRunner, engine: Engine, tools: Sequence[Tool], system: str | None, greedy: bool
    ) -> None:
        self._chat = runner.chat
        self._limits = runner.settings
        self._engine = engine
        self._tools = tools
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._temperature = 0.0 if greedy else runner.settings.temperature
        self.start_over()

    def start_over(self) -> None:
        self._messages = list(self._opening)
        self._state = ToolState()

    async def say(self, text: str) -> AsyncIterator[Message]:
        """The model's replies and the results of their calls, until it has answered."""
        limits = self._limits
        schemas = [tool.schema() for tool in self._tools]
        self._messages.append({"role": "user", "content": text})

        for _ in range(limits.turns):
            ids = self._chat.prompt_ids(self._messages, schemas, thinking=limits.thinking > 0.5)
            room = min(limits.max_new_tokens, limits.max_tokens - len(ids))
            if room < 1:
                log.warning("The conversation is full. Type /new, or raise --rollout.max_tokens.")
                return
            sampling = SamplingParams(self._temperature, room, self._chat.stop_ids, secrets.randbits(31))
            turn = await self._engine.generate(ids, sampling)
            reply = self._chat.read(turn, schemas)
            self._messages.append(reply.message())
            yield self._messages[-1]

            if turn.finish == "length":
                log.warning("The reply was cut off. See --rollout.max_new_tokens.")
                return
            if not reply.calls:
                return
            with using(self._state):
                results = await run_calls(reply.calls, self._tools)
            for result in results:
                self._messages.append(result | {"content": result["content"][: limits.observation_chars]})
                yield self._messages[-1]
        log.warning("The model has not answered after %d turns. See --rollout.turns.", limits.turns)
