"""Chooses which plans become tasks, so that no tool, length, question or answer prevails."""

import random
from collections import Counter
from collections.abc import Hashable, Iterable

from agentrl.task_writer.files import TaskFiles
from agentrl.task_writer.plans import Plan

MAX_WAITING = 2000
MAX_UNREPEATABLE = 2  # answers of one kind, before it is no longer asked for


class PlanPool:
    """The plans that are yet to be worded."""

    def __init__(self, files: TaskFiles, rng: random.Random) -> None:
        self._files = files
        self._rng = rng
        self._waiting: dict[str, Plan] = {}  # by draft
        self._taken: set[str] = set()
        self._counts: Counter[Hashable] = Counter()
        self._unrepeatable: Counter[Hashable] = Counter()

    def add(self, plans: Iterable[Plan]) -> None:
        """Takes one chain's plans. A look-up is checked by its call only if it has no answer to go by."""
        plans = [plan for plan in plans if self._unrepeatable[_question(plan)] < MAX_UNREPEATABLE]
        answered = {len(plan.steps) for plan in plans if plan.answer}
        for plan in plans:
            if (plan.answer or len(plan.steps) not in answered) and plan.draft() not in self._taken:
                self._waiting[plan.draft()] = plan

    def take(self, count: int) -> list[Plan]:
        drafts = [
            draft
            for draft in self._rng.sample(list(self._waiting), min(len(self._waiting), MAX_WAITING))
            if not self._files.has_solution(self._waiting[draft].calls, self._waiting[draft].answers)
        ]
        self._waiting = {draft: self._waiting[draft] for draft in drafts}
        traits = {draft: _traits(plan) for draft, plan in self._waiting.items()}

        taken: list[Plan] = []
        while self._waiting and len(taken) < count:
            draft = min(self._waiting, key=lambda draft: sum(self._counts[trait] for trait in traits[draft]))
            self._counts.update(traits[draft])
            self._taken.add(draft)
            taken.append(self._waiting.pop(draft))
        return taken

    def note_unrepeatable(self, plan: Plan) -> None:
        """As the time of day is."""
        if plan.answer:
            self._unrepeatable[_question(plan)] += 1

    def clear(self) -> None:
        self._waiting.clear()


def _question(plan: Plan) -> Hashable:
    return plan.calls[-1].name, plan.answer and plan.answer.key


def _traits(plan: Plan) -> list[Hashable]:
    tools = tuple(call.name for call in plan.calls)
    traits: list[Hashable] = [len(tools), tools[-1], tools, _question(plan), *map(repr, plan.stated), *plan.answers]
    if plan.answer and plan.answer.is_id:  # which few people ask for
        traits += ["an id"] * 3
    return traits
