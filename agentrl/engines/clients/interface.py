"""What is asked of a model that is not trained, wherever it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from agentrl.episode import Json, Message, Reply, Turn
from agentrl.errors import RunError


class LlmError(RunError):
    """No reply could be had, after all retries."""


class LlmContextFull(LlmError):
    """The conversation is longer than the model takes."""


@dataclass(frozen=True)
class LlmRequest:
    """One request for a reply."""

    messages: Sequence[Message]
    temperature: float
    max_new_tokens: int
    tools: Sequence[Json] = ()
    must_call: str | bool = False  # the name of the tool that the reply must call, or True for any
    stop: Sequence[str] = ()  # only an API takes these
    schema: Json | None = None  # a JSON Schema for the reply's content. Not every API takes one, so state it too.
    seed: int = 0  # only a local model takes it, since some APIs refuse the field


@dataclass(frozen=True)
class LlmReply:
    """What the model answered."""

    reply: Reply
    cut_off: bool  # by `max_new_tokens`, or the end of the model's context
    api_message: Message = field(default_factory=dict)  # what stands for it in later requests to the same API
    prompt_tokens: int = 0  # as far as an API tells
    output_tokens: int = 0

    def turn(self) -> Turn:
        """A turn without tokens."""
        return Turn((), (), (), "length" if self.cut_off else "stop", policy_version=0)


class Llm(Protocol):
    """A chat model."""

    async def complete(self, request: LlmRequest) -> LlmReply:
        """The next reply. Raises `LlmError`. Many calls may be under way at once."""
