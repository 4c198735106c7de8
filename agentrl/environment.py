"""The interface between a task's world and the rollout loop."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, overload

from agentrl.episode import Episode, Json, Message, Reply, Task

Score = float | Mapping[str, float | None] | None  # a number, or named parts; None where the term does not apply
Scores = Sequence[Score]  # one per episode
Reward = (
    Callable[[Sequence[Episode]], Scores | Awaitable[Scores]]
    | Callable[[Episode], Score | Awaitable[Score]]  # if its parameter is named `episode`
)
Function = TypeVar("Function", bound=Callable[..., Any])
TOOL_MARK = "_agentrl_tool"


@overload
def tool(function: Function, /) -> Function: ...
@overload
def tool(*, name: str | None = None, description: str | None = None) -> Callable[[Function], Function]: ...
def tool(function: Any = None, /, *, name: str | None = None, description: str | None = None) -> Any:
    """Marks a typed function, sync or async, as a tool. Its annotations and docstring become the schema."""

    def mark(function: Function) -> Function:
        setattr(function, TOOL_MARK, {"name": name, "description": description})
        return function

    return mark(function) if function else mark


@dataclass(frozen=True)
class Tool:
    """A function that the model can call."""

    name: str
    description: str
    parameters: Json  # a JSON Schema
    run: Callable[[Json], Awaitable[Any]]  # from checked arguments to a JSON value

    def schema(self) -> Json:
        """The form that chat templates take."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class Observation:
    """What the model sees first.

    `state` is what the tools keep during the episode: they change this very object. By default it is a copy of the
    task's `state`.
    """

    messages: Sequence[Message]
    tools: Sequence[Tool | Callable[..., Any]] = ()  # a function is offered as `@tool` would describe it
    state: Json | None = None


@dataclass(frozen=True)
class Step:
    """What follows a reply."""

    messages: Sequence[Message] = ()
    done: bool = False
    rewards: Mapping[str, float] = field(default_factory=dict)  # added up by name over the episode


@dataclass(frozen=True)
class Endpoint:
    """Where an agent under training reaches the model, through OpenAI's or Anthropic's API, during one episode."""

    base_url: str  # it ends in /v1. Anthropic's client takes it without that.
    api_key: str
    model: str


class SimulatedUser(ABC):
    """The person in a conversation, played by `--user.model`.

    An environment gets one for each episode, if a parameter of its constructor is annotated with this class.
    """

    @abstractmethod
    async def speak(self, persona: str, messages: Sequence[Message]) -> str | None:
        """The user's next message, or None if they end the conversation. `messages` is the conversation so far."""


class Environment(ABC):
    """One instance plays one episode. It sees messages, never tokens.

    The constructor's parameters after `tools` are the environment's settings, `--env_args.NAME`. `reset`, `step`,
    `succeeded` and `close` may each be a plain `def` or an `async def`.
    """

    rewards: ClassVar[Sequence[str | Reward]] = ()  # built-in terms by name, or functions
    step_rewards: ClassVar[Sequence[str]] = ()  # names in `Step.rewards` that reward.weights may weigh
    uses: ClassVar[Sequence[str]] = ()  # agentrl's own tools by name, such as python, in place of the built-in ones

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self.tools = tools

    def load_tasks(self, split: str) -> Iterable[Task | Json]:
        """The environment's own tasks, as `Task`s or as rows of a data file. `split` is "train", "heldout" or any name
        that the user gives as `--data`."""
        return ()

    @abstractmethod
    def reset(self, task: Task) -> Observation | Awaitable[Observation]:
        """Starts the episode, and returns the first messages and the tools to offer."""

    @abstractmethod
    def step(self, reply: Reply) -> Step | Awaitable[Step]:
        """Answers one reply of the model."""

    def succeeded(self, episode: Episode) -> bool | Awaitable[bool | None] | None:
        """Whether the episode solved its task, or None if that can't be told. It becomes `Episode.success`.

        It is asked once, when the episode has ended for whatever reason, before `close` and before the rewards.
        """
        return None

    def agent_workspace(self) -> Any:
        """The `Workspace` that `reset` has opened. If a class defines this, an `--agent.command` runs in there, in
        place of `step`. Then `succeeded` and the environment's `rewards` judge what it has left."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Frees what the instance holds. It runs once for each instance, even if `reset` failed or never ran."""
        return None

    def demonstrate(self, task: Task) -> Sequence[Reply]:
        """Replies that solve the task, for the warm start. Empty where none are known."""
        return ()

    def check_task(self, task: Task) -> str | Awaitable[str | None] | None:
        """What is wrong with the task, if anything. `--dry_run` asks for every task, and calls no `reset`."""
        return None
