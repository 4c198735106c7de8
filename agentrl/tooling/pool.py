"""Runs handlers in worker processes, because only a process can be stopped in the middle of its work."""

import asyncio
import contextlib
import json
import os
import queue
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from agentrl.episode import Json
from agentrl.errors import InputError, RunError, brief
from agentrl.settings import ToolSettings

START_SECONDS = 120  # for the handlers' imports, which don't count against a call


class ToolError(Exception):
    """A handler raised, hung or died. The model sees the message."""


class _Worker:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-m", "agentrl.tooling.worker"]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)

    def ask(self, request: Any, timeout: float) -> Json:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(BrokenPipeError):  # the read below reports the death
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        with selectors.DefaultSelector() as selector:
            selector.register(self.process.stdout, selectors.EVENT_READ)
            if not selector.select(timeout):
                raise ToolError(f"timed out after {timeout:g} seconds")
        if not (line := self.process.stdout.readline()).endswith(b"\n"):
            raise ToolError("the tool crashed")
        return json.loads(line)

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)  # with whatever the handler started


class WorkerPool:
    """Workers start on demand, and one that hangs or dies is replaced."""

    def __init__(self, handlers: Mapping[str, tuple[str, list[str]]], settings: ToolSettings) -> None:
        """`handlers` has each tool's Python file and parameter names."""
        self._setup = {"handlers": handlers, "timeout": settings.timeout}
        self._timeout = settings.timeout
        self._threads = ThreadPoolExecutor(settings.workers)
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._alive: set[_Worker] = set()
        self._idle.put(self._start())  # so that a broken handler file is refused now

    def _start(self) -> _Worker:
        self._alive.add(worker := _Worker())
        try:
            problem = worker.ask(self._setup, START_SECONDS).get("error")
        except ToolError as error:
            problem = f"the tool handlers failed to load: {error}"
        if problem:
            self._retire(worker)
            raise InputError(problem)
        return worker

    def _retire(self, worker: _Worker) -> None:
        self._alive.discard(worker)
        worker.kill()
        with contextlib.suppress(BrokenPipeError), worker.process:  # closes the pipes and reaps it
            pass

    def _call(self, name: str, arguments: Json) -> Any:
        try:
            worker = self._idle.get_nowait()
        except queue.Empty:
            try:
                worker = self._start()
            except (InputError, OSError) as error:
                raise RunError(f"a tool worker did not start: {brief(error)}") from error
        try:
            answer = worker.ask([name, arguments], self._timeout)
        except ToolError:
            self._retire(worker)
            raise
        self._idle.put(worker)
        if "error" in answer:
            raise ToolError(answer["error"])
        return answer["result"]

    async def call(self, name: str, arguments: Json) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._call, name, arguments)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in list(self._alive):
            worker.kill()
        self._threads.shutdown()
        for worker in list(self._alive):
            self._retire(worker)
