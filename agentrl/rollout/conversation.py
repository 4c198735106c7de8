"""A person's conversation with a model that may call tools."""

import logging
import secrets
from collections.abc import Callable, Sequence

from agentrl.config.settings import RewardSettings
from agentrl.engines.engine import Engine
from agentrl.environment import Environment, Observation, Step, Tool
from agentrl.episode import Json, Message, Reply, StopReason, Task
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import EnvSpec
from agentrl.rollout.sources import Aid, EngineSource, Framing, PromptTooLong
from agentrl.tools.calls import run_calls
from agentrl.tools.state import Sessions

log = logging.getLogger(__name__)

_WARNINGS = {
    StopReason.TURNS: "The model has used up its turns without an answer. See --rollout.turns.",
    StopReason.LENGTH: "The reply was cut off. See --rollout.max_new_tokens.",
    StopReason.CONTEXT: "The conversation is full. Type /new, or raise --rollout.max_tokens.",
}


class _Answering(Environment):
    """Runs the model's calls until it answers, and shows each message as it comes."""

    def __init__(self, tools: Sequence[Tool], show: Callable[[Message], None], most_chars: int) -> None:
        super().__init__(tools)
        self._show = show
        self._most_chars = most_chars

    async def reset(self, task: Task) -> Observation:
        return Observation(task.messages, self.tools)

    async def step(self, reply: Reply) -> Step:
        self._show(reply.message())
        results = await run_calls(reply.calls, self.tools)
        for result in results:
            self._show(result | {"content": result["content"][: self._most_chars]})
        return Step(results, done=not reply.calls)


class Conversation:
    """Each of the user's messages is answered in one episode."""

    def __init__(
        self, runner: RolloutRunner, engine: Engine, tools: Sequence[Tool], system: str | None, greedy: bool
    ) -> None:
        self._chat = runner.chat
        self._limits = runner.settings
        self._engine = engine
        self._tools = tools
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self._temperature = 0.0 if greedy else runner.settings.temperature
        self._sessions = Sessions()
        self.start_over()

    def start_over(self) -> None:
        self._messages = tuple(self._opening)
        self._state: Json = {}
        self._sessions.close()

    async def say(self, text: str, show: Callable[[Message], None]) -> None:
        """Shows the model's replies and the results of their calls, until it has answered."""
        limits = self._limits
        task = Task("chat", (*self._messages, {"role": "user", "content": text}), extra={"state": self._state})
        spec = EnvSpec(lambda: _Answering(self._tools, show, limits.observation_chars), Scorer((), RewardSettings()))
        framing = Framing(task, self._chat, limits, thinking=limits.thinking > 0.5, seed=secrets.token_hex())
        try:
            async with spec.open(task, limits, sessions=self._sessions) as session:
                episode = await session.play(EngineSource(framing, self._engine, self._temperature, Aid()))
        except PromptTooLong:
            log.warning(_WARNINGS[StopReason.CONTEXT])
            return

        self._messages, self._state = episode.messages, episode.state
        if episode.stop is StopReason.LENGTH:  # such a reply never reaches the environment
            show(episode.messages[-1])
        if episode.stop in _WARNINGS:
            log.warning(_WARNINGS[episode.stop])
