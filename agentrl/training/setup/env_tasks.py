"""Asks an environment about tasks, outside any episode: which it has, and which it can solve."""

import asyncio
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from agentrl.config.settings import SECONDS_PER_DAY, Source
from agentrl.data.conversations import recorded_conversation
from agentrl.data.conversion import ReadOptions
from agentrl.data.native import task_to_row
from agentrl.data.source_row import SourceRow
from agentrl.data.tasks import tasks_from_rows
from agentrl.episode import Task
from agentrl.errors import InputError, RunError
from agentrl.model.distributed import interrupts
from agentrl.rollout.failures import describe
from agentrl.rollout.instance import EnvInstance, defines, open_instance
from agentrl.system.files import strict_json
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.environments import env_factory

T = TypeVar("T")

CHECKS_AT_ONCE = 8


def brings_tasks(source: Source) -> bool:
    return defines(load_environment(source.env), "load_tasks")


def own_tasks(
    source: Source, split: str, most: int, mix_name: str = "", options: ReadOptions | None = None
) -> list[Task]:
    """The first `most` tasks of the environment's `load_tasks(split)`, checked as the rows of a file are."""
    call = f"{load_environment(source.env).__name__}.load_tasks({split!r})"

    def read(env: EnvInstance) -> list[SourceRow]:
        random.seed(f"tasks/{split}")  # so that all ranks, and a resumed run, get the same from a generator
        return list(_rows(itertools.islice(env.method("load_tasks")(split), most), call))

    rows = _ask(source, call, read)
    return list(tasks_from_rows(rows, call, env=mix_name, options=options))


def demonstrable(source: Source, tasks: Sequence[Task]) -> list[Task]:
    """The tasks that hold a recorded conversation, or that the environment can solve."""
    env_class = load_environment(source.env)
    if not defines(env_class, "demonstrate") or all(recorded_conversation(task) for task in tasks):
        return [task for task in tasks if recorded_conversation(task)]

    def select(env: EnvInstance) -> list[Task]:
        return [task for task in tasks if recorded_conversation(task) or env.method("demonstrate")(task)]

    call = f"{env_class.__name__}.demonstrate"
    return _ask(source, call, select)


def check_every_task(source: Source, tasks: Sequence[Task]) -> int:
    """Raises with a line for each task that fails its environment's `check_task`. Returns how many were checked."""
    if not defines(load_environment(source.env), "check_task"):
        return 0
    make_env = env_factory(source)
    refused = []

    async def check(task: Task, slots: asyncio.Semaphore) -> str | None:
        async with slots, open_instance(make_env, timeout=SECONDS_PER_DAY) as env:
            try:
                fault = await env.call("check_task", task)
            except InputError as error:
                refused.append(task)
                return f"task {task.id} can't start: {error}"
            except Exception as error:
                fault = describe(error)
        return f"task {task.id}: {fault}" if fault else None

    async def check_all() -> list[str]:
        slots = asyncio.Semaphore(CHECKS_AT_ONCE)
        checks = [asyncio.create_task(check(task, slots)) for task in tasks]
        try:
            return [fault for fault in await asyncio.gather(*checks) if fault]
        finally:  # if one raises, the others must close their instances
            for each in checks:
                each.cancel()
            await asyncio.gather(*checks, return_exceptions=True)

    if faults := interrupts.run(check_all()):
        message = "\n".join([f"{len(faults)} of {len(tasks)} tasks fail their check:", *faults])
        raise InputError(message) if refused else RunError(message)
    return len(tasks)


def _ask(source: Source, what: str, question: Callable[[EnvInstance], T]) -> T:
    """Puts the question to an instance of its own, which has no tools and is never reset."""
    make_env = env_factory(source)

    async def ask() -> T:
        async with open_instance(make_env, timeout=SECONDS_PER_DAY, alone=True) as env:  # it may download for long
            return await env.run(what, question, env)

    try:
        return interrupts.run(ask())
    except Exception as error:
        raise InputError(f"env: {what} failed: {describe(error)}") from error


def _rows(items: Iterator[Any], call: str) -> Iterator[SourceRow]:
    """Each item as the JSON that the run stores, so that a replayed task equals the one that was played."""
    for number, item in enumerate(items, 1):
        row = task_to_row(item) if isinstance(item, Task) else item
        try:
            yield SourceRow(f"{call}, task {number}", strict_json.loads(strict_json.dumps(row)))
        except (TypeError, ValueError) as error:
            raise InputError(f"task {number} must hold only JSON values, since it is stored: {error}") from None
