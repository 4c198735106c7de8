"""Runs handlers in worker processes, because only a process can be stopped in the middle of its work.

`worker.py` is the other end, and describes the messages.
"""

import asyncio
import contextlib
import queue
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from agentrl.config.settings import ToolSettings
from agentrl.episode import Json
from agentrl.errors import InputError, RunError, brief
from agentrl.system.workers import START_SECONDS, WorkerLost, WorkerProcess
from agentrl.tools.state import current_state


class ToolError(Exception):
    """A handler raised, hung or died. The model sees the message."""


class ToolDescription(NamedTuple):
    """What a worker reports about a tool that it has loaded."""

    function: Json  # the schema, in the bare form
    stateful: bool  # whether the handler takes the episode's state


class WorkerPool:
    """Processes that each load the same tools and run one call at a time.

    Workers start on demand, up to `settings.workers`. One that hangs or dies is replaced.

    Args:
        sources: What the workers load. Each has the keys of a `sources.ToolSource`.
        settings: The number of workers, and the time-out of a call.
    """

    def __init__(self, sources: Sequence[Mapping[str, Any]], settings: ToolSettings) -> None:
        self.tools: list[list[ToolDescription]] = []  # a list for each source
        self._sources = sources
        self._timeout = settings.timeout
        self._threads = ThreadPoolExecutor(settings.workers)  # each waits for one worker, so they cap the workers
        self._idle: queue.SimpleQueue[WorkerProcess] = queue.SimpleQueue()
        self._alive: set[WorkerProcess] = set()

        self._idle.put(self._start_worker())  # so that a broken plugin is refused at once

    async def call(self, name: str, stateful: bool, arguments: Json) -> Any:
        """Run a tool in a worker, and return its result. Raises ToolError if the tool fails.

        The episode's state travels with the call, so any worker can serve it, and a call that fails changes nothing.
        """
        loop = asyncio.get_running_loop()
        if not stateful:
            response = await loop.run_in_executor(self._threads, self._call_blocking, name, arguments, {})
            return response["result"]

        state = current_state()
        async with state.lock:
            response = await loop.run_in_executor(self._threads, self._call_blocking, name, arguments, state.values)
            state.values.clear()
            state.values.update(response["state"])
        return response["result"]

    def close(self) -> None:
        """End all workers. Calls that are under way fail, and those that wait are dropped."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._alive):
            worker.kill()  # wakes the thread that waits for it

        self._threads.shutdown()
        for worker in list(self._alive):
            self._retire(worker)

    def _call_blocking(self, name: str, arguments: Json, state: Json) -> Json:
        worker = self._take_worker()
        request = {"name": name, "arguments": arguments, "state": state}
        try:
            response = _exchange(worker, request, self._timeout)
        except ToolError:
            self._retire(worker)
            raise

        self._idle.put(worker)
        if "error" in response:
            raise ToolError(response["error"])
        return response

    def _take_worker(self) -> WorkerProcess:
        with contextlib.suppress(queue.Empty):
            return self._idle.get_nowait()
        try:
            return self._start_worker()
        except (InputError, OSError) as error:
            raise RunError(f"a tool worker did not start: {brief(error)}") from error

    def _start_worker(self) -> WorkerProcess:
        worker = WorkerProcess("agentrl.tools.worker")
        self._alive.add(worker)
        try:
            tools = self._load_tools(worker)
        except BaseException:
            self._retire(worker)
            raise

        if not self.tools:
            self.tools = tools
        return worker

    def _load_tools(self, worker: WorkerProcess) -> list[list[ToolDescription]]:
        try:
            response = _exchange(worker, {"sources": self._sources, "timeout": self._timeout}, START_SECONDS)
        except ToolError as error:
            raise InputError(f"the tools failed to load: {error}") from None
        if "error" in response:
            raise InputError(response["error"])

        tools = []
        for source_tools in response["tools"]:
            tools.append([ToolDescription(**tool) for tool in source_tools])
        return tools

    def _retire(self, worker: WorkerProcess) -> None:
        self._alive.discard(worker)
        worker.close()


def _exchange(worker: WorkerProcess, request: Json, timeout: float) -> Json:
    """Raises ToolError if the worker hangs or dies."""
    try:
        return worker.exchange(request, timeout)
    except WorkerLost as lost:
        raise ToolError(f"timed out after {timeout:g} seconds" if lost.timed_out else "the tool crashed") from None
