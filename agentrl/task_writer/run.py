"""Writes tasks in rounds: explore, choose, word, try, keep. The work of a round runs side by side, as one batch."""

import asyncio
import dataclasses
import logging
import random
from collections import Counter
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from agentrl.engines.clients.interface import LlmError
from agentrl.environment import Tool
from agentrl.episode import Json, Task
from agentrl.errors import RunError
from agentrl.rollout.rewards.terms import FREE_TOOLS_KEY
from agentrl.rollout.session import EnvSpec
from agentrl.task_writer.access import Access
from agentrl.task_writer.choice import PlanPool
from agentrl.task_writer.examples import Examples
from agentrl.task_writer.explorer import Explorer
from agentrl.task_writer.files import MARK_KEY, TaskFiles
from agentrl.task_writer.knowledge import Knowledge, MadeCall
from agentrl.task_writer.plans import Plan, plans_of
from agentrl.task_writer.settings import TasksConfig
from agentrl.task_writer.trials import UNREPEATABLE, Trials
from agentrl.task_writer.wording import is_plainly_faithful, loses_or_leaks
from agentrl.task_writer.writer import MAX_SHOWN_TOOLS, Writer

log = logging.getLogger(__name__)

T = TypeVar("T")

MIN_CHAINS = 8  # in a round
MAX_ROUND = 32  # tasks
MAX_IDLE_ROUNDS = 3  # in a row without a new task
SURVEY_CALLS = 8  # of each tool
SURVEY_GUESSES = 3
EXAM_TASKS = 4
PASS_SHARE = 0.75
WORDINGS = 3  # that are tried for one plan
WITNESSES = 24  # look-ups that are repeated to see whether changes have lasted


class TaskWriting:
    """One use of the command.

    Attributes:
        dropped: How many tasks were dropped, by the reason.
        failures: By tool, the last result that was of no use.
    """

    def __init__(
        self, config: TasksConfig, spec: EnvSpec, accesses: Sequence[Access], writer: Writer, files: TaskFiles
    ) -> None:
        self.dropped: Counter[str] = Counter()
        self.failures: dict[str, str] = {}
        self._config = config
        self._accesses = {access.tool.name: access for access in accesses}
        self._writer = writer
        self._files = files
        self._rng = random.Random(f"{config.seed}/{len(files)}")
        self._knowledge = Knowledge()
        self._examples = Examples(writer, self._knowledge, config.state)
        self._pool = PlanPool(files, self._rng)
        self._starts: Counter[str] = Counter()  # chains, by their first tool
        self._changes_last = False
        self._is_able: bool | None = None  # whether the writer can solve tasks, once that has been tried

        state = {"state": config.state} if config.state else {}
        self._trials = Trials(
            spec, Task("", ({"role": "user", "content": "Hello."},), tuple(self._accesses), extra=state)
        )

    async def run(self) -> None:
        """Until there are enough tasks, or no new one is found. Raises RunError if the writer or a server fails."""
        await self._survey()
        idle_rounds = 0
        while (lacking := self._config.count - len(self._files)) > 0 and idle_rounds < MAX_IDLE_ROUNDS:
            before = len(self._files)
            size = min(lacking, MAX_ROUND)
            await self._explore_with_changes(max(size, MIN_CHAINS))
            plans = self._pool.take(size)
            if plans and self._is_able is None:
                await self._examine(plans)
            await self._together(self._write(plan, self._rng.getrandbits(31)) for plan in plans)
            idle_rounds = 0 if len(self._files) > before else idle_rounds + 1
            log.info("%d of %d tasks. Dropped: %d.", len(self._files), self._config.count, self.dropped.total())
        if self._changes_last:
            await self._drop_stale()

    async def _survey(self) -> None:
        """Finds values that exist, with the tools that only read. Each waits until its arguments are known, if ever."""
        readers = {name: access for name, access in self._accesses.items() if not access.changes}
        waiting = [access.tool for access in readers.values()]
        has_guessed = False
        while waiting:
            ready = [tool for tool in waiting if self._knowledge.can_fill(tool)]
            firsts = [tool for tool in ready for _ in range(SURVEY_CALLS if tool.parameters.get("required") else 1)]
            worked = await self._explore(firsts, readers, 1)
            if not worked and not has_guessed:
                has_guessed = True
                worked = await self._explore(waiting * SURVEY_GUESSES, readers, 1)
            waiting = [tool for tool in waiting if tool.name not in worked] if worked else []

    async def _explore_with_changes(self, chains: int) -> None:
        """Also sees whether what an episode changes shows in later ones."""
        steps = list(self._knowledge.look_ups.values())
        has_changes = any(access.changes for access in self._accesses.values())
        witnesses = await self._unchanged(self._rng.sample(steps, min(len(steps), WITNESSES))) if has_changes else []
        worked = await self._explore(self._first_tools(chains), self._accesses, self._config.max_calls)
        changed = {name for name in worked if self._accesses[name].changes}
        if not changed or len(await self._unchanged(witnesses)) == len(witnesses):
            return

        self._changes_last = True
        if unasked := sorted(changed - set(self._config.allow)):
            log.warning(
                "What an episode changed has outlasted it, so no tool that changes things is called again, unless "
                "--allow names it. These have run: %s.",
                ", ".join(unasked),
            )
            self._accesses = {
                name: access
                for name, access in self._accesses.items()
                if not access.changes or name in self._config.allow
            }
            self._trials.blank = dataclasses.replace(self._trials.blank, tools=tuple(self._accesses))
            self._pool.clear()

    async def _unchanged(self, steps: Sequence[MadeCall]) -> list[MadeCall]:
        results = await self._trials.results_of([step.call for step in steps]) if steps else []
        return [step for step, result in zip(steps, results, strict=True) if result == step.result]

    def _first_tools(self, count: int) -> list[Tool]:
        """Each in turn, as far as its calls work. A tool without parameters gives the same each time."""

        def load(name: str) -> float:
            cost = 1 if self._accesses[name].tool.parameters.get("properties") else 2
            return (self._starts[name] + 1) * cost / self._knowledge.chance(name)

        tools = []
        for _ in range(count if self._accesses else 0):
            name = min(self._accesses, key=load)
            self._starts[name] += 1
            tools.append(self._accesses[name].tool)
        return tools

    async def _explore(self, firsts: Sequence[Tool], accesses: dict[str, Access], max_calls: int) -> set[str]:
        """Makes a chain from each tool, and keeps its plans. Returns the tools whose calls have worked."""
        rngs = [random.Random(self._rng.random()) for _ in firsts]
        explorers = [
            Explorer(first, accesses, max_calls, self._knowledge, self._writer, self._examples, rng)
            for first, rng in zip(firsts, rngs, strict=True)
        ]
        await self._together(self._trials.play(self._trials.blank, explorer) for explorer in explorers)
        for explorer in explorers:
            self._knowledge.learn(explorer.chain)
            self._pool.add(plans_of(explorer.chain, self._knowledge))
        steps = [step for explorer in explorers for step in explorer.chain]
        self.failures |= {step.call.name: step.result for step in steps if not step.worked}
        return {step.call.name for step in steps if step.worked}

    async def _write(self, plan: Plan, seed: int) -> None:
        task = await self._word(plan, seed)
        fault = task if isinstance(task, str) else await self._trials.find_fault(task, plan)
        if fault == UNREPEATABLE:
            self._pool.note_unrepeatable(plan)
        if fault or isinstance(task, str) or self._files.repeats(task):
            self.dropped[fault or "it repeats another"] += 1
        else:
            self._files.add(task)

    async def _word(self, plan: Plan, seed: int) -> Task | str:
        """The task, or why there is none. Other words than the draft's count only if an able writer then solves it."""
        tools = [access.tool for access in self._accesses.values()]
        if len(tools) > MAX_SHOWN_TOOLS:
            tools = [self._accesses[call.name].tool for call in plan.calls]
        fault = ""
        for attempt in range(WORDINGS):
            is_free = bool(self._is_able) and attempt < WORDINGS - 1
            request = await self._writer.request(plan, tools, is_free, seed + attempt)
            fault = (loses_or_leaks(request, plan) or "") if request else "the writer gave no request"
            if request and not fault:
                task = self._task(plan, request)
                if is_plainly_faithful(request, plan):
                    return task
                if self._is_able and await self._trials.is_solved_by(self._writer, task):
                    return task
                fault = "the request may mean something else"
        return fault

    async def _examine(self, plans: Sequence[Plan]) -> None:
        """Sees whether the writer can solve the longest drafts. If not, its solving a request would prove little."""
        longest = sorted(plans, key=lambda plan: -len(plan.steps))[:EXAM_TASKS]
        tries = [self._trials.is_solved_by(self._writer, self._task(plan, plan.draft())) for plan in longest]
        solved = (await self._together(tries)).count(True)
        self._is_able = solved >= PASS_SHARE * len(longest)
        consequence = "words requests freely, and then solves them" if self._is_able else "keeps close to the drafts"
        log.info("The writer has solved %d of %d drafts, so it %s.", solved, len(longest), consequence)

    def _task(self, plan: Plan, request: str) -> Task:
        free = [name for name, access in self._accesses.items() if not access.changes]
        extra: Json = {"hint": plan.hint(), "sequential": True}
        if not plan.answer:
            free = [name for name in free if name != plan.calls[-1].name]
            extra["reply"] = "Done." if plan.steps[-1].changes else plan.steps[-1].result
        elif "_" in plan.answers[0]:
            extra["answer_aliases"] = [plan.answers[0].replace("_", " ")]
        extra |= {FREE_TOOLS_KEY: free, **self._trials.blank.extra, MARK_KEY: True, "writer": self._config.writer.model}
        return Task("", ({"role": "user", "content": request},), tuple(self._accesses), plan.calls, plan.answers, extra)

    async def _drop_stale(self) -> None:
        """Lasting changes may have outdated an answer. Only look-ups are run again."""
        readers = {name for name, access in self._accesses.items() if not access.changes}
        stale = [
            task
            for task in self._files.all()
            if task.calls and all(call.name in readers for call in task.calls)
            if task.extra.get(MARK_KEY) and not await self._trials.still_holds(task)
        ]
        self._files.remove(stale)
        self.dropped.update("a lasting change has outdated its answer" for _ in stale)

    async def _together(self, jobs: Iterable[Coroutine[Any, Any, T]]) -> list[T | BaseException]:
        """Lets all finish, so that a failure loses no other's task. The writer may fail on fewer than half."""
        writer = self._writer
        requests, errors = writer.requests, len(writer.errors)
        outcomes = await asyncio.gather(*jobs, return_exceptions=True)
        for outcome in outcomes:
            if isinstance(outcome, BaseException) and not isinstance(outcome, LlmError):
                raise outcome
        failed = writer.errors[errors:]
        if 2 * len(failed) > writer.requests - requests:
            raise RunError(f"the writer failed: {failed[0]}")
        if failed:
            log.warning("The writer failed on %d requests: %s", len(failed), failed[0])
        return outcomes
