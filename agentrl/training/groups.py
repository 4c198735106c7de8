"""The rollouts of each task: `group` of them, and more while none has solved it. A hint or a search may help."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from agentrl.algorithms.imitation import Ranking
from agentrl.config.config import Config
from agentrl.config.settings import GROUP_GROWTH
from agentrl.episode import Episode, Task
from agentrl.errors import Failure
from agentrl.rollout.sources import Aid
from agentrl.training.curriculum import has_solved, hint_of
from agentrl.training.rollout_workers import RolloutWorkers

TASKS_PER_SEARCH = 4  # a batch has at most one search for so many tasks, which bounds its cost


@dataclass(frozen=True)
class PlayedGroup:
    """One task's rollouts, in the order of their seeds."""

    outcomes: list[Episode | Failure]
    is_unsolved: bool = False  # whether none without a hint has solved the task

    def episodes(self, first: int | None = None) -> list[Episode]:
        """Those that no failure dropped, among all or among the `first` so many."""
        return [outcome for outcome in self.outcomes[:first] if isinstance(outcome, Episode)]


async def sample_groups(
    config: Config, workers: RolloutWorkers, tasks: Mapping[int, Task], seed: str
) -> list[PlayedGroup]:
    """A group for each task, by slot. One without a success grows, as in Reinforce-Ada (Xiong et al. 2025)."""
    groups = {slot: PlayedGroup([]) for slot in tasks}
    hints = {slot: Aid(hint=hint) for slot, task in tasks.items() if (hint := hint_of(task, config))}
    may_go_on = config.group < config.max_group or config.search > 0 or bool(hints)

    async def add_rollouts(aids: Mapping[int, Aid], count: int, first: int) -> None:
        if aids:
            chosen = {slot: tasks[slot] for slot in aids}
            played = await workers.play(chosen, range(first, first + count), seed, keep_cache=may_go_on, aids=aids)
            groups.update({slot: replace(groups[slot], outcomes=groups[slot].outcomes + played[slot]) for slot in aids})

    def find_unsolved(slots: Sequence[int]) -> list[int]:
        solved = partial(has_solved, settings=config.curriculum)
        ranking = Ranking([group.episodes() for group in groups.values()], solved, config.loss.max_surprise)
        for slot in slots:
            groups[slot] = replace(groups[slot], is_unsolved=ranking.lacks_success(groups[slot].episodes()))
        return [slot for slot in slots if groups[slot].is_unsolved]

    size = config.group
    await add_rollouts(dict.fromkeys(tasks, Aid()), size, first=0)
    unsolved = find_unsolved(list(tasks))

    # A hint finds a success far sooner than more tries would, so it takes their place.
    hinted = {slot: hints[slot] for slot in unsolved if slot in hints}
    await add_rollouts(hinted, max(size, min(GROUP_GROWTH * size, config.max_group) - size), first=size)
    unsolved = [slot for slot in unsolved if slot not in hinted]

    while unsolved and size < config.max_group:
        new_size = min(GROUP_GROWTH * size, config.max_group)
        await add_rollouts(dict.fromkeys(unsolved, Aid()), new_size - size, first=size)
        unsolved = find_unsolved(unsolved)
        size = new_size

    if config.search:
        searches = _searches({slot: groups[slot].episodes() for slot in unsolved}, list(tasks))
        await add_rollouts(searches, config.search, first=size)
        find_unsolved(list(searches))
    workers.engine.idle()
    return list(groups.values())


def _searches(unsolved: Mapping[int, Sequence[Episode]], slots: Sequence[int]) -> dict[int, Aid]:
    """For the settled groups whose rollouts are most alike, since more of the same would help those least."""
    settled = [slot for slot, group in unsolved.items() if _is_settled(group)]
    by_variety = sorted(settled, key=lambda slot: len({episode.ids for episode in unsolved[slot]}))
    allowed = sum(slot % TASKS_PER_SEARCH == 0 for slot in slots)  # so also where each group is played by itself
    searches = {}
    for slot in by_variety[:allowed]:
        best = max(unsolved[slot], key=lambda episode: episode.reward)
        searches[slot] = Aid(search_turns=len(best.all_turns))
    return searches


def _is_settled(group: Sequence[Episode]) -> bool:
    """Whether half of the rollouts or more make the same calls, or make none.

    Where the calls vary, the policy explores by itself. A search there mostly finds wrong calls that hit the answer.
    """
    calls = [episode.calls for episode in group]
    return 2 * max(map(calls.count, calls)) >= len(calls)
