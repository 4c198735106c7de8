"""The interface between a task's world and the rollout loop."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agentrl.episode import Episode, Json, Message, Reply, Task

Scores = Sequence[float | None]  # one per episode; None where the term does not apply
Reward = Callable[[Sequence[Episode]], Scores | Awaitable[Scores]]


@dataclass(frozen=True)
class Tool:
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
    """What the model sees first."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()


@dataclass(frozen=True)
class Step:
    """What follows a reply."""

    messages: Sequence[Message] = ()
    done: bool = False
    rewards: Mapping[str, float] = field(default_factory=dict)  # added up by name over the episode


class Environment(ABC):
    """One instance plays one episode. It sees messages, never tokens."""

    rewards: ClassVar[Sequence[str | Reward]] = ()  # built-in terms by name, or functions

    def __init__(self, tools: Sequence[Tool] = ()) -> None:
        self.tools = tools

    @abstractmethod
    async def reset(self, task: Task) -> Observation: ...

    @abstractmethod
    async def step(self, reply: Reply) -> Step: ...

    def demonstrate(self, task: Task) -> Sequence[Reply]:
        """Replies that solve the task, for the warm start. Empty where none are known."""
        return ()
