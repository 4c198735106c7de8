"""The process that runs an `--agent.run` function, for many episodes at once.

It needs only the standard library, so that it can run in the agent's own Python environment. It reads and writes
lines of JSON:

    first:  {"function", "timeout"}     ->  {"ready"} or {"error"}
    then:   {"id", "task", "endpoint"}  ->  {"id", "result"} or {"id", "error", "traceback"}
            {"id", "cancel"}            ->  the same, with where the agent stood as "place"
"""

import asyncio
import contextlib
import inspect
import json
import logging
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TextIO

from agentrl.environment import Endpoint
from agentrl.episode import Call, Json, Task
from agentrl.errors import InputError, brief, user_traceback
from agentrl.system.files.modules import load_function
from agentrl.system.processes import kill_group
from agentrl.system.timeouts.faults import CallFault
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.system.timeouts.threads import UserThread

_children: ContextVar[list[subprocess.Popen[Any]]] = ContextVar("children")  # those that the episode has started


def main() -> None:
    # The agent's own output goes to stderr, which is the log.
    requests = os.fdopen(os.dup(0), encoding="utf-8")
    responses = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    logging.getLogger("agentrl").addHandler(_Relay(responses))
    _track_children()

    setup = json.loads(requests.readline())
    try:
        function = _load_agent(setup["function"])
    except InputError as error:
        print(json.dumps({"error": str(error)}), file=responses)
        return
    print(json.dumps({"ready": True}), file=responses)
    asyncio.run(_serve(function, setup["timeout"], requests, responses))


class _Relay(logging.Handler):
    """Hands our own warnings to the trainer, since nobody is watching the log."""

    def __init__(self, responses: TextIO) -> None:
        super().__init__(logging.WARNING)
        self._responses = responses

    def emit(self, record: logging.LogRecord) -> None:
        self._responses.write(json.dumps({"warning": record.getMessage()}) + "\n")


def _load_agent(spec: str) -> Callable[..., Any]:
    function = load_function(spec, "agent.run")
    try:
        inspect.signature(function).bind("task", "llm")
    except TypeError:
        raise InputError(f"agent.run: {spec} must take two arguments, as in `def run(task, llm)`") from None
    return function


def _track_children() -> None:
    """Notes which episode starts each process. asyncio's subprocesses go through `Popen` too."""
    start = subprocess.Popen.__init__

    def start_and_note(process: subprocess.Popen[Any], *arguments: Any, **options: Any) -> None:
        start(process, *arguments, **options)
        _children.get([]).append(process)

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]


async def _serve(function: Callable[..., Any], timeout: float, requests: TextIO, responses: TextIO) -> None:
    reader = UserThread()
    episodes: dict[int, _HostedEpisode] = {}
    while line := await asyncio.wrap_future(reader.submit(requests.readline)):
        request = json.loads(line)
        number = request["id"]
        if "cancel" not in request:
            episodes[number] = _HostedEpisode(function, request, timeout, responses)
            episodes[number].task.add_done_callback(lambda _, number=number: episodes.pop(number))  # type: ignore[misc]
        elif number in episodes:
            episodes[number].cancel()

    # The trainer is gone, perhaps killed, so nobody else will end what the agents have started.
    sys.stderr.flush()
    kill_group(os.getpid())


class _HostedEpisode:
    def __init__(self, function: Callable[..., Any], request: Json, timeout: float, responses: TextIO) -> None:
        self._supervisor: Supervisor | None = None
        self._place = ""
        self.task = asyncio.create_task(self._run(function, request, timeout, responses))

    def cancel(self) -> None:
        if self._supervisor:
            self._place = self._supervisor.place()
        self.task.cancel()

    async def _run(self, function: Callable[..., Any], request: Json, timeout: float, responses: TextIO) -> None:
        children: list[subprocess.Popen[Any]] = []
        _children.set(children)
        self._supervisor = Supervisor(timeout)
        arguments = (_make_task(request["task"]), Endpoint(**request["endpoint"]))

        try:
            result = await self._supervisor.call("the agent", function, *arguments, may_wait=True)
            response = json.dumps({"id": request["id"], "result": result}, default=_plain_value)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, Exception):
                traceback.print_exc()
            for child in children:
                _kill(child)
            reason = str(error) if isinstance(error, CallFault) else brief(error)
            failure = {"error": reason, "traceback": user_traceback(error), "place": self._place}
            response = json.dumps({"id": request["id"], **failure})
        finally:
            self._supervisor.stop()
        responses.write(response + "\n")


def _make_task(fields: Json) -> Task:
    for name in ("messages", "tools", "answers"):
        if fields[name] is not None:
            fields[name] = tuple(fields[name])
    if fields["calls"] is not None:
        fields["calls"] = tuple(Call(**call) for call in fields["calls"])
    return Task(**fields)


def _plain_value(value: Any) -> Any:
    if hasattr(value, "item"):  # a number of numpy's or torch's
        return value.item()
    raise TypeError(f"the agent returned a {type(value).__name__}. Return a number, None or a dict of plain values.")


def _kill(child: subprocess.Popen[Any]) -> None:
    """Ends the child and, where /proc tells them, its descendants."""
    if child.returncode is not None:
        return
    pids = [child.pid]
    for pid in pids:  # it grows on the way
        with contextlib.suppress(OSError), open(f"/proc/{pid}/task/{pid}/children") as file:  # noqa: PTH123
            pids += map(int, file.read().split())
    if sys.platform == "linux":
        for pid in pids[1:]:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    child.kill()
    child.wait()
