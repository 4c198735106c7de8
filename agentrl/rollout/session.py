"""The episode loop: a source replies, and the environment answers. It sees messages, and needs no model."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from agentrl.chat.template import extend_system_prompt
from agentrl.config.settings import RolloutSettings
from agentrl.engines.clients.user import RecordedUser
from agentrl.environment import Environment, Observation, SimulatedUser, Step
from agentrl.episode import Episode, Json, Message, Reply, StopReason, Task, Turn
from agentrl.errors import Failure
from agentrl.rollout.failures import as_failure
from agentrl.rollout.instance import EnvInstance, open_instance
from agentrl.rollout.log_replay import limits_for
from agentrl.rollout.rewards.scorer import Scorer
from agentrl.rollout.sources import ReplySource, SavedSource
from agentrl.system.files import strict_json
from agentrl.system.secrets import redacted
from agentrl.tools.in_process import as_tools
from agentrl.tools.mcp_servers import instructions_for, start_sessions
from agentrl.tools.state import Sessions, ToolState


@dataclass(frozen=True)
class EnvSpec:
    """An environment with its tools and its rewards."""

    make_env: Callable[[], Environment]  # the class, or a `functools.partial` of it
    scorer: Scorer
    slots: asyncio.Semaphore | None = None  # one for each environment that may be open. A run's specs share them.
    user_parameter: str | None = None  # by which the constructor takes a simulated user
    make_user: Callable[[str], SimulatedUser] | None = None  # from an episode's seed
    most_open: int | None = None  # the number of `slots`
    hosts_agent: bool = False  # the run's agent works in this environment's workspace

    @contextlib.asynccontextmanager
    async def open(
        self,
        task: Task,
        settings: RolloutSettings,
        seed: str | None = None,
        recorded: Sequence[Message] = (),
        sessions: Sessions | None = None,
    ) -> AsyncIterator["EnvSession"]:
        """A session that has not yet started. However the block ends, its environment is closed.

        Only a sampled episode has a `seed`. In any other, a simulated user repeats the `recorded` conversation. It
        has new sessions of its MCP servers, unless it goes on with the caller's `sessions`.
        """
        make_env = self.make_env
        if self.user_parameter:
            user = self.make_user(seed) if self.make_user and seed else RecordedUser(recorded)
            make_env = functools.partial(make_env, **{self.user_parameter: user})

        initial_state = task.extra.get("state")
        state = ToolState(copy.deepcopy(initial_state) if isinstance(initial_state, dict) else {})
        async with self.slots or contextlib.nullcontext(), contextlib.AsyncExitStack() as stack:
            state.sessions = sessions or stack.enter_context(contextlib.closing(Sessions()))
            env = await stack.enter_async_context(open_instance(make_env, settings.timeout, state))
            yield EnvSession(env, task, limits_for(task, settings), state, self.scorer)


async def score(env_specs: Mapping[str, EnvSpec], played: Sequence[Episode | Failure]) -> list[Episode | Failure]:
    """Each episode with the rewards of its task's environment, in the order given. A failure stays what it is."""
    by_env: dict[str, dict[int, Episode]] = {}
    for index, outcome in enumerate(played):
        if isinstance(outcome, Episode):
            by_env.setdefault(outcome.task.env, {})[index] = outcome

    scored = list(played)
    for name, episodes in by_env.items():
        outcomes = await env_specs[name].scorer(list(episodes.values()))
        for index, outcome in zip(episodes, outcomes, strict=True):
            scored[index] = outcome
    return scored


class _UnknownReward(float):
    """The `reward` that `succeeded` sees. A plain 0 would make `episode.reward > 0` wrong without a word."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise ValueError("succeeded() runs before the rewards, so it can't use episode.reward")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = __bool__ = _refuse


class EnvSession:
    """An episode in progress: an environment, and the conversation with it so far."""

    def __init__(
        self, env: EnvInstance, task: Task, settings: RolloutSettings, state: ToolState, scorer: Scorer
    ) -> None:
        self.env = env
        self.task = task
        self.settings = settings
        self.messages: list[Message] = []
        self.tools: tuple[Json, ...] = ()  # the schemas that are offered
        self._replies: list[Reply] = []
        self._turns: list[Turn] = []
        self._turn_rewards: list[dict[str, float]] = []
        self._state = state
        self._scorer = scorer

    async def play(self, source: ReplySource) -> Episode:
        """The whole episode, with the environment's word on its success, but not yet scored."""
        await self.start()
        stop = None
        while stop is None:
            said = await source.next_reply(self.messages, self.tools)
            stop = said if isinstance(said, StopReason) else await self._answer(said.reply, said.turn)
        return await self.judged(self._episode(stop))

    async def start(self) -> None:
        """Resets the environment, and takes its first messages and its tools."""
        observation = await self.env.call("reset", self.task)
        _require_type("reset", observation, Observation)
        if observation.state is not None:
            strict_json.dumps(observation.state)  # or each tool call would fail, as if by the model's fault
            self._state.values = observation.state

        tools = as_tools(observation.tools)
        if self._state.sessions:
            start_sessions(tools, self._state.sessions)
        messages = redacted(list(observation.messages))
        for text in redacted(instructions_for(tools)):
            # A conversation that goes on, or was recorded, has them already.
            if messages and not (messages[0]["role"] == "system" and text in (messages[0]["content"] or "")):
                messages = extend_system_prompt(messages, text)
        self.messages = messages
        self.tools = redacted(tuple(tool.schema() for tool in tools))

    async def _answer(self, reply: Reply, turn: Turn) -> StopReason | None:
        """Takes a reply, and says whether the episode ends with it. One that was cut off ends it unanswered."""
        self._replies.append(reply)
        self._turns.append(turn)
        self.messages.append(reply.message())
        if turn.finish == "length":
            self._turn_rewards.append({})
            return StopReason.LENGTH

        step = await self.env.call("step", reply)
        _require_type("step", step, Step)
        self._turn_rewards.append(self._scorer.weigh_step(step.rewards))
        self.messages += [self._truncated(message) for message in redacted(list(step.messages))]

        if step.done:
            return StopReason.DONE
        if len(self._replies) == self.settings.turns:
            return StopReason.TURNS
        if not step.messages:
            raise ValueError("a step that is not done must give a message")
        return None

    async def judged(self, episode: Episode) -> Episode:
        """With the environment's word on its success."""
        if not self.env.defines("succeeded"):
            return episode

        success = await self.env.call("succeeded", dataclasses.replace(episode, reward=_UnknownReward()))
        if success not in (True, False, None):
            raise TypeError(f"succeeded() must return True, False or None, not {success!r}")
        state = redacted(copy.deepcopy(self._state.values))  # with what `succeeded` has noted
        return dataclasses.replace(episode, state=state, success=None if success is None else bool(success))

    def _episode(self, stop: StopReason) -> Episode:
        rewards: dict[str, float] = {}
        for turn_rewards in self._turn_rewards:
            for name, value in turn_rewards.items():
                rewards[name] = rewards.get(name, 0.0) + value
        return Episode(
            task=self.task,
            messages=tuple(self.messages),
            turns=tuple(self._turns),
            stop=stop,
            rewards=rewards,
            replies=tuple(self._replies),
            tools=self.tools,
            state=redacted(copy.deepcopy(self._state.values)),
            turn_rewards=tuple(self._turn_rewards),
        )

    def _truncated(self, message: Message) -> Message:
        text = message["content"]
        limit = self.settings.observation_chars
        if message["role"] != "tool" or len(text) <= limit:
            return message
        return {**message, "content": f"{text[:limit]}\n[cut: {len(text) - limit} more characters]"}


def _require_type(method: str, result: Any, expected: type) -> None:
    if not all(hasattr(result, field.name) for field in dataclasses.fields(expected)):
        raise TypeError(f"{method}() must return an agentrl.{expected.__name__}, not {type(result).__name__}")


async def play_saved(env_specs: Mapping[str, EnvSpec], saved: Episode, settings: RolloutSettings) -> Episode | Failure:
    """Plays an episode's replies again, until they or the episode end. The new episode is not scored."""
    try:
        async with env_specs[saved.task.env].open(saved.task, settings, recorded=saved.messages) as session:
            episode = await session.play(SavedSource(saved.replies, saved.turns))
    except Exception as error:
        return as_failure(saved.task, error)
    return dataclasses.replace(episode, hint=saved.hint, searched=saved.searched)
