"""The process that runs the user's agent, a function or a command, for many episodes at once.

It needs only the standard library, so that it can run in the agent's own Python environment. When the trainer ends,
however it does, the host ends all that the agents have started. Its messages:

    first:  {"id", "function" or "command", "timeout"}  ->  {"id"} or {"id", "refusal"}
    then:   {"id", "task", "endpoint"}                  ->  {"id", "result"}, {"id", "unreadable"}
                                                            or {"id", "error", "traceback"}
            {"id", "cancel"}                            ->  the same, with where the agent stood as "place"
"""

import asyncio
import functools
import inspect
import json
import logging
import subprocess
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from agentrl.environment import Endpoint
from agentrl.episode import Call, Json, Task
from agentrl.errors import InputError, brief, user_traceback
from agentrl.rollout.agents.command import MAX_RESULT_BYTES, UnreadableResult, run_command
from agentrl.system.files.modules import load_function
from agentrl.system.processes import kill_tree
from agentrl.system.timeouts.faults import CallFault
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.system.timeouts.threads import UserThread
from agentrl.system.workers import ParentPipe

_children: ContextVar[list[subprocess.Popen[Any]]] = ContextVar("children")  # those that the episode has started


@dataclass(frozen=True)
class _LoadedAgent:
    function: Callable[[Any, Endpoint], Any]
    read_task: Callable[[Json], Any]  # makes the function's first argument
    timeout: float


def main() -> None:
    trainer = ParentPipe()
    logging.getLogger("agentrl").addHandler(_Relay(trainer))
    _track_children()

    setup = next(trainer)
    try:
        agent = _load_agent(setup)
    except InputError as error:
        trainer.send({"id": setup["id"], "refusal": str(error)})
        return
    trainer.send({"id": setup["id"]})
    asyncio.run(_serve(agent, trainer))


class _Relay(logging.Handler):
    """Hands our own warnings to the trainer, since nobody is watching the log."""

    def __init__(self, trainer: ParentPipe) -> None:
        super().__init__(logging.WARNING)
        self._trainer = trainer

    def emit(self, record: logging.LogRecord) -> None:
        self._trainer.send({"warning": record.getMessage()})


def _load_agent(setup: Json) -> _LoadedAgent:
    if "command" in setup:
        return _LoadedAgent(functools.partial(run_command, setup["command"]), dict, setup["timeout"])

    spec = setup["function"]
    function = load_function(spec, "agent.run")
    try:
        inspect.signature(function).bind("task", "llm")
    except TypeError:
        raise InputError(f"agent.run: {spec} must take two arguments, as in `def run(task, llm)`") from None
    return _LoadedAgent(function, _make_task, setup["timeout"])


def _track_children() -> None:
    """Notes which episode starts each process. asyncio's subprocesses go through `Popen` too."""
    start = subprocess.Popen.__init__

    def start_and_note(process: subprocess.Popen[Any], *arguments: Any, **options: Any) -> None:
        start(process, *arguments, **options)
        _children.get([]).append(process)

    subprocess.Popen.__init__ = start_and_note  # type: ignore[method-assign, assignment]


async def _serve(agent: _LoadedAgent, trainer: ParentPipe) -> None:
    reader = UserThread()
    episodes: dict[int, _HostedEpisode] = {}
    while request := await asyncio.wrap_future(reader.submit(lambda: next(trainer, None))):
        number = request["id"]
        if "cancel" not in request:
            episodes[number] = _HostedEpisode(agent, request, trainer)
            episodes[number].task.add_done_callback(lambda _, number=number: episodes.pop(number))  # type: ignore[misc]
        elif number in episodes:
            episodes[number].cancel()


class _HostedEpisode:
    def __init__(self, agent: _LoadedAgent, request: Json, trainer: ParentPipe) -> None:
        self._supervisor: Supervisor | None = None
        self._place = ""
        self.task = asyncio.create_task(self._run(agent, request, trainer))

    def cancel(self) -> None:
        if self._supervisor:
            self._place = self._supervisor.place()
        self.task.cancel()

    async def _run(self, agent: _LoadedAgent, request: Json, trainer: ParentPipe) -> None:
        children: list[subprocess.Popen[Any]] = []
        _children.set(children)
        self._supervisor = Supervisor(agent.timeout)
        arguments = (agent.read_task(request["task"]), Endpoint(**request["endpoint"]))

        try:
            result = await self._supervisor.call("the agent", agent.function, *arguments, may_wait=True)
            outcome = {"result": _as_json_value(result)}
        except UnreadableResult as error:
            outcome = {"unreadable": str(error)}
        except (Exception, asyncio.CancelledError) as error:
            for child in children:
                kill_tree(child)
            reason = str(error) if isinstance(error, CallFault) else brief(error)
            outcome = {"error": reason, "traceback": user_traceback(error), "place": self._place}
            if outcome["traceback"]:
                print(outcome["traceback"], file=sys.stderr)
        finally:
            self._supervisor.stop()
        trainer.send({"id": request["id"], **outcome})


def _make_task(fields: Json) -> Task:
    for name in ("messages", "tools", "answers"):
        if fields[name] is not None:
            fields[name] = tuple(fields[name])
    if fields["calls"] is not None:
        fields["calls"] = tuple(Call(**call) for call in fields["calls"])
    return Task(**fields)


def _as_json_value(result: Any) -> Any:
    try:
        text = json.dumps(result, default=_plain_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnreadableResult(f"{error}. Return a number, None or a dict of plain values.") from None
    if len(text) > MAX_RESULT_BYTES and not isinstance(result, str):  # a command's output is cut to size already
        raise UnreadableResult(f"the agent's result has more than {MAX_RESULT_BYTES:,} bytes.")
    return json.loads(text)


def _plain_value(value: Any) -> Any:
    if getattr(value, "shape", None) in ((), (1,)):  # a number of numpy's or torch's
        return value.item()
    raise TypeError(f"the agent returned a {type(value).__name__}")


if __name__ == "__main__":
    main()
