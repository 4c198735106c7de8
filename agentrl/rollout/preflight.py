"""Tries tasks before the work begins, so that one which can't start is refused in seconds, and not hours later."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import TypeVar

from agentrl.config.settings import RolloutSettings
from agentrl.episode import Json, Task
from agentrl.errors import Failure, InputError, RunError
from agentrl.rollout.failures import as_failure, describe
from agentrl.rollout.session import EnvSession, EnvSpec
from agentrl.system.timeouts.faults import CallFault, CallTimeout
from agentrl.tools.schemas import call_error

log = logging.getLogger(__name__)

T = TypeVar("T")

TASKS_AT_ONCE = 16
TRIES = 4  # so that an environment which fails now and then does not pass for a bad task


async def try_starting(
    env_specs: Mapping[str, EnvSpec], tasks: Sequence[Task], settings: RolloutSettings, check: Callable[[EnvSession], T]
) -> AsyncIterator[T]:
    """Starts each task, and gives what `check` makes of its session.

    A task on which the environment raises every time is bad input. A hang or an exit is the environment's fault, and
    will cost only episodes, unless it is the rule.
    """

    async def try_task(task: Task) -> T | Failure | InputError:
        for _ in range(TRIES):
            try:
                async with env_specs[task.env].open(task, settings) as session:
                    await session.start()
                    return check(session)
            except CallTimeout as error:
                return as_failure(task, error)
            except Exception as error:
                last_error = error
        if isinstance(last_error, CallFault):
            return as_failure(task, last_error)
        return InputError(f"task {task.id} can't start: {describe(last_error)}")

    started = 0
    failures: list[Failure] = []
    for first in range(0, len(tasks), TASKS_AT_ONCE):
        for outcome in await asyncio.gather(*map(try_task, tasks[first : first + TASKS_AT_ONCE])):
            if isinstance(outcome, InputError):
                raise outcome
            if isinstance(outcome, Failure):
                failures.append(outcome)
            else:
                started += 1
                yield outcome
        if len(failures) > started:
            raise RunError(f"{len(failures)} of {len(failures) + started} tasks failed to start: {failures[0]}")

    if failures:
        log.warning("%d of %d tasks failed to start in a trial: %s", len(failures), len(tasks), failures[0])


def invalid_expected_calls(task: Task, tools: Sequence[Json]) -> list[str]:
    """Why the offered tools would refuse calls that the task expects. Raises if such a tool is not offered at all."""
    has_own_schemas = any(isinstance(tool, dict) for tool in task.tools or ())  # checked when the task was read
    if not tools or not task.calls or has_own_schemas:
        return []
    offered = {tool["function"]["name"] for tool in tools}
    reasons = []
    for call in task.calls:
        if call.name not in offered:
            raise InputError(f"task {task.id} expects a call to {call.name}, which is not offered. See --tools.")
        reason = call_error(call, tools)
        if reason:
            reasons.append(f"task {task.id}: {call.name}: {reason}")
    return reasons
