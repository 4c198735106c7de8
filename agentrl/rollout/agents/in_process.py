"""An agent that Python has handed in as a function. It runs in this process, so that a closure works."""

import asyncio
import contextlib
import copy
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from agentrl.environment import Endpoint
from agentrl.episode import Task
from agentrl.errors import InputError, brief, user_traceback
from agentrl.rollout.agents.programs import STOP_SECONDS, AgentCrashed, WaitForAgent
from agentrl.rollout.agents.stray_clients import as_agent, keeping_agents_from_public_apis
from agentrl.system.secrets import redacted
from agentrl.system.timeouts.faults import CallFault, CallTimeout
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.tools.functions import to_json_value


class AgentObject:
    """An `AgentProgram` with an event loop of its own. In ours, one that blocks would hold up its own reply."""

    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function = function
        self._timeout = timeout
        self._loop: Future[asyncio.AbstractEventLoop] = Future()
        self._closed: Future[None] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), name="agentrl-agent", daemon=True)
        self._stack = contextlib.ExitStack()

    async def start(self) -> None:
        self._stack.enter_context(keeping_agents_from_public_apis())
        self._thread.start()
        try:
            inspect.signature(self._function).bind("task", "llm")
        except TypeError:
            raise InputError("agent.run must take two arguments, as in `def run(task, llm)`") from None

    async def run(self, task: Task, endpoint: Endpoint, wait: WaitForAgent) -> Any:
        episode = self._play(copy.deepcopy(task), endpoint)
        end = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(episode, self._loop.result()))
        try:
            if not await wait(end):
                raise CallTimeout("the agent", self._timeout, place="", verb="call the model or return")
            return end.result()
        finally:
            end.cancel()

    async def close(self) -> None:
        self._closed.set_result(None)
        with self._stack:
            await asyncio.to_thread(self._thread.join, STOP_SECONDS)

    async def _serve(self) -> None:
        self._loop.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(self._closed)

    async def _play(self, task: Task, endpoint: Endpoint) -> Any:
        with as_agent():
            supervisor = Supervisor(self._timeout)  # whose calls keep this context
        try:
            result = await supervisor.call("the agent", self._function, task, endpoint, may_wait=True)
            return redacted(to_json_value(result))
        except Exception as error:
            reason = str(error) if isinstance(error, CallFault) else brief(error)
            raise AgentCrashed(reason, user_traceback(error)) from None
        finally:
            supervisor.stop()
