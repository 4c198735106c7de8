"""Gives each episode a session of an MCP server to itself, so that none sees what another has changed.

A session that an episode has changed begins anew in the background, and then serves a later one. So there are never
more sessions than episodes that were open at once. `mcp_worker.py` holds them.
"""

import asyncio
import collections
import itertools
import re
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from agentrl.config.settings import ToolSettings
from agentrl.environment import Tool
from agentrl.episode import Json
from agentrl.errors import InputError, RunError
from agentrl.system.secrets import child_environment
from agentrl.system.workers import BackgroundWorker, WorkerProcess
from agentrl.tools.pool import ToolError
from agentrl.tools.sources import ToolSource
from agentrl.tools.state import Sessions, current_state

MAX_PROCESSES = 32  # of one server, unless rollout.concurrency says otherwise


@dataclass(eq=False)
class _Session:
    number: int
    is_changed: bool = False
    calls_under_way: int = 0


class McpServer:
    """One server, until `close`. Any thread may use it. Raises InputError if it can't be reached."""

    def __init__(self, source: ToolSource, settings: ToolSettings) -> None:
        self._where = source["where"]
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)  # of requests and of sessions
        self._pending: dict[int, Future[Json]] = {}
        self._has_ended = False

        named = re.findall(r"\$\{(\w+)", repr(source["server"]))  # the variables that its entry asks for
        process = WorkerProcess("agentrl.tools.mcp_worker", child_environment(named))
        self._worker = BackgroundWorker(process, self._receive, self._end)
        try:
            listing = self._ask({"source": source, "timeout": settings.timeout, "workers": settings.workers}).result()
            if "error" in listing:
                raise InputError(listing["error"])
        except BaseException:
            self.close()
            raise

        self.functions: list[Json] = [tool["function"] for tool in listing["tools"]]
        self.instructions: str = listing["instructions"] if settings.mcp_instructions else ""
        self.hints: dict[str, Json] = {tool["function"]["name"]: tool["hints"] for tool in listing["tools"]}
        self._read_only = {name for name, hints in self.hints.items() if hints.get("readOnlyHint")}
        only_reads = len(self._read_only) == len(self.functions)
        self.is_shared: bool = source["server"].get("shared", settings.mcp_shared or only_reads)
        self.is_a_process = "command" in source["server"]

        self._idle: collections.deque[_Session] = collections.deque()  # the one that began first is on the left
        self._common = [_Session(0)]  # for all episodes if it is shared, and for calls outside an episode
        if self.is_shared and not self.is_a_process:
            self._common += [_Session(next(self._numbers)) for _ in range(settings.workers - 1)]

    def take_session(self) -> _Session:
        """One that no episode has changed. It may still be starting."""
        with self._lock:
            if self._idle:
                return self._idle.popleft()
        session = _Session(next(self._numbers))
        self._worker.send({"session": session.number})
        return session

    def give_back(self, session: _Session) -> None:
        with self._lock:
            if session.is_changed:
                session.is_changed = False
                self._worker.send({"session": session.number})
                self._idle.append(session)
            else:
                self._idle.appendleft(session)

    async def call(self, name: str, arguments: Json) -> Any:
        """Runs a tool in the current episode's session. Raises ToolError if the tool fails."""
        own = current_state().sessions
        if own and not self.is_shared:
            session = own.of(self)
        else:
            session = min(self._common, key=lambda session: session.calls_under_way)
        session.is_changed |= name not in self._read_only

        session.calls_under_way += 1
        try:
            request = {"session": session.number, "name": name, "arguments": arguments}
            response = await asyncio.wrap_future(self._ask(request))
        finally:
            session.calls_under_way -= 1

        if response.get("undelivered"):
            raise RunError(f"{name}: {response['error']}")
        if "error" in response:
            raise ToolError(response["error"])
        return response["result"]

    def close(self) -> None:
        """Ends all sessions, and their processes."""
        self._worker.close()

    def _ask(self, request: Json) -> Future[Json]:
        number = next(self._numbers)
        response = self._pending[number] = Future[Json]()
        response.set_running_or_notify_cancel()  # so that a caller who is cancelled leaves it open for the response
        self._worker.send({"id": number, **request})
        if self._has_ended:
            self._end()
        return response

    def _receive(self, message: Json) -> None:
        if response := self._pending.pop(message["id"], None):
            response.set_result(message)

    def _end(self) -> None:
        self._has_ended = True
        for number in list(self._pending):
            self._receive({"id": number, "error": f"the client of {self._where} has ended", "undelivered": True})


@dataclass(frozen=True)
class McpCall:
    """The `run` of a server's tool."""

    server: McpServer
    name: str

    async def __call__(self, arguments: Json) -> Any:
        return await self.server.call(self.name, arguments)


def start_sessions(tools: Iterable[Tool], sessions: Sessions) -> None:
    """Ahead of the first call, so that the servers start while the model writes."""
    for server in _servers_of(tools):
        if not server.is_shared:
            sessions.of(server)


def instructions_for(tools: Iterable[Tool]) -> list[str]:
    """What the servers of these tools say about how to use them."""
    return [server.instructions for server in _servers_of(tools) if server.instructions]


def most_open_episodes(tools: Iterable[Tool]) -> int | None:
    """A limit, if each episode needs a process.

    It is on the episodes, since one that waited for a process would hold up an engine that waits for all of them.
    """
    needs_process = any(server.is_a_process and not server.is_shared for server in _servers_of(tools))
    return MAX_PROCESSES if needs_process else None


def _servers_of(tools: Iterable[Tool]) -> list[McpServer]:
    return list(dict.fromkeys(tool.run.server for tool in tools if isinstance(tool.run, McpCall)))
