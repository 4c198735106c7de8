"""The state that tools keep during one episode."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from agentrl.episode import Json

S = TypeVar("S")


class Server(Protocol[S]):
    def take_session(self) -> S: ...

    def give_back(self, session: S) -> None: ...


class Sessions:
    """The sessions of MCP servers that one episode has to itself, until `close`."""

    def __init__(self) -> None:
        self._by_server: dict[Server[Any], Any] = {}

    def of(self, server: Server[S]) -> S:
        if server not in self._by_server:
            self._by_server[server] = server.take_session()
        return self._by_server[server]

    def close(self) -> None:
        while self._by_server:
            server, session = self._by_server.popitem()
            server.give_back(session)


@dataclass
class ToolState:
    """What a handler gets as its `state` argument, and the lock around it."""

    values: Json = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # calls that use the state run in call order
    sessions: Sessions | None = None  # there are none outside an episode


_current_state: ContextVar[ToolState] = ContextVar("tool_state")
tools_may_run: ContextVar[bool] = ContextVar("tools_may_run", default=True)


def current_state() -> ToolState:
    """The state of the episode that is being played. Outside an episode, each call starts from an empty one."""
    return _current_state.get(None) or ToolState()


@contextlib.contextmanager
def using(state: ToolState) -> Iterator[None]:
    """Make `state` the current one inside the block, and in the asyncio tasks that start there."""
    token = _current_state.set(state)
    try:
        yield
    finally:
        _current_state.reset(token)


@contextlib.contextmanager
def without_running_tools() -> Iterator[None]:
    """In the episodes that start inside the block, `run_calls` checks each call but does not run it."""
    token = tools_may_run.set(False)
    try:
        yield
    finally:
        tools_may_run.reset(token)
