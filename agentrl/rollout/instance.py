"""One instance of a user's environment, from its constructor to `close`."""

import contextlib
import functools
import inspect
import logging
import re
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from agentrl.environment import Environment, Tool
from agentrl.rollout.failures import describe
from agentrl.system.timeouts.supervisor import Supervisor
from agentrl.tools.state import ToolState, using

log = logging.getLogger(__name__)

AFTER_A_HANG = (
    "Its own thread is stuck in a call that timed out, so close() ran on another. Let what it closes allow that, as "
    "sqlite3.connect(..., check_same_thread=False) does."
)


def defines(env_class: type, name: str) -> bool:
    """Whether the class has its own version of an optional method."""
    return getattr(env_class, name) is not getattr(Environment, name)


class EnvInstance:
    """An environment whose methods run under a time limit.

    If its `reset` or `step` is sync, all its sync methods share a thread. Otherwise they run on the event loop, as
    the async ones do. Either way, what `reset` has opened is used and closed on the same thread.
    """

    def __init__(self, env_class: Any, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._env: Environment | None = None
        self._was_reset = False
        self._on_loop = not inspect.isclass(env_class) or _is_async(env_class)

    @property
    def tools(self) -> Sequence[Tool]:
        return getattr(self._env, "tools", ())

    def defines(self, method: str) -> bool:
        return defines(type(self._env), method)

    async def create(self, make_env: Callable[[], Environment]) -> None:
        def construct() -> None:
            self._env = make_env()  # here, so that it is closed even if the wait for it is cut short

        await self._supervisor.call("the environment's constructor", construct, on_loop=self._on_loop)
        self._on_loop = _is_async(type(self._env))

    async def call(self, method: str, *arguments: Any) -> Any:
        if method == "reset":
            self._was_reset = True
        return await self.run(f"{method}()", self.method(method), *arguments)

    async def run(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs any function where the environment's methods run."""
        return await self._supervisor.call(what, function, *arguments, on_loop=self._on_loop)

    def method(self, name: str) -> Callable[..., Any]:
        return getattr(self._env, name)

    async def close(self) -> None:
        """A failure is only told, since the episode is complete by now."""
        if self._env is None or not self.defines("close"):
            return
        try:
            await self._supervisor.call("close()", self.method("close"), on_loop=self._on_loop, must_finish=True)
        except Exception as error:
            had_nothing_to_close = isinstance(error, AttributeError) and not self._was_reset
            if not had_nothing_to_close:
                advice = f" {AFTER_A_HANG}" if self._supervisor.has_left_a_thread else ""
                reason = re.sub(r"\d{6,}", "…", describe(error))  # or the ids of threads would make each one new
                _warn_once(f"An environment failed to close: {reason}{advice}")


def _is_async(env_class: Any) -> bool:
    return inspect.iscoroutinefunction(env_class.reset) and inspect.iscoroutinefunction(env_class.step)


@functools.lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


@contextlib.asynccontextmanager
async def open_instance(
    make_env: Callable[[], Environment], timeout: float, state: ToolState | None = None, alone: bool = False
) -> AsyncIterator[EnvInstance]:
    """Constructs an environment, and closes it once, however the block ends.

    Its tools keep their values in `state`. One that is `alone` may block the event loop, since nobody waits.
    """
    with using(state or ToolState()):
        supervisor = Supervisor(timeout, may_block=alone)
    instance = EnvInstance(getattr(make_env, "func", make_env), supervisor)
    try:
        await instance.create(make_env)
        yield instance
    finally:
        try:
            await instance.close()
        finally:
            supervisor.stop()
