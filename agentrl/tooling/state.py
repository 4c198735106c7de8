"""The state that tools keep during one episode."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from agentrl.episode import Json


@dataclass(frozen=True)
class ToolState:
    values: Json = field(default_factory=dict)
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # calls that use the state run in call order


_current: ContextVar[ToolState] = ContextVar("tool_state")


def current_state() -> ToolState:
    """Outside an episode, each call starts from an empty state."""
    return _current.get(None) or ToolState()


@contextlib.contextmanager
def using(state: ToolState) -> Iterator[None]:
    token = _current.set(state)
    try:
        yield
    finally:
        _current.reset(token)
