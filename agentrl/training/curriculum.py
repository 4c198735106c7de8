"""Which tasks a run sees at which step."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from statistics import fmean
from typing import Literal, NamedTuple

from agentrl.config.config import Config
from agentrl.config.settings import CurriculumSettings
from agentrl.data.conversations import is_trained, recorded_conversation
from agentrl.data.sampler import TaskSampler
from agentrl.data.tasks import SplitRule, mixed, overlap, shuffled, split
from agentrl.data.turns import is_replayed
from agentrl.data.values import fold_key
from agentrl.episode import Episode, Task
from agentrl.errors import InputError
from agentrl.rollout.rewards.terms import solves
from agentrl.training.setup.tasks import load_demonstration_tasks, load_splits

log = logging.getLogger(__name__)

TasksBySource = Mapping[str, list[Task]]  # by the name of each environment in the mix


Use = Literal["warm", "train", "held_out"]


class TaskKey(NamedTuple):
    """Tells a task from all others of a run, in every process. Each file has its own ids."""

    use: Use
    env: str
    id: str


@dataclass(frozen=True)
class TaskPools:
    """The tasks of a run, as they were read."""

    demonstrations: TasksBySource  # for the warm start
    train: TasksBySource
    held_out: list[Task]  # played in evaluations
    held_out_recorded: list[Task]  # for SFT and DPO: the loss on their recorded replies is measured

    def would_run_out(self, left_out: Set[TaskKey]) -> bool:
        """Whether an environment would have no task left to learn from."""
        kept = [_kept(tasks, "warm", left_out) for tasks in self.demonstrations.values()]
        kept += [_kept(tasks, "train", left_out) for tasks in self.train.values()]
        return any(next(tasks, None) is None for tasks in kept)


@dataclass(frozen=True)
class TaskPlan:
    """The tasks of a run, in their order."""

    warm_start_batches: list[list[Task]]  # one for each step of the warm start
    sampler: TaskSampler  # for the steps after it
    held_out: list[Task]
    held_out_recorded: list[Task]

    @property
    def evaluated(self) -> list[Task]:
        return self.held_out or self.held_out_recorded


def read_pools(config: Config, split_rule: SplitRule = split) -> TaskPools:
    """Reads the run's tasks. `split_rule` holds some out, where `eval.split` asks for that."""
    train: dict[str, list[Task]] = {}
    held_out: list[Task] = []
    held_out_recorded: list[Task] = []
    for name, source in config.sources().items():
        splits = load_splits(config, source, name, split_rule)
        train[name] = splits.train
        held_out += splits.held_out
        held_out_recorded += splits.held_out_recorded

    if config.eval.patience and not held_out and not held_out_recorded:
        raise InputError("eval.patience needs held-out tasks. Pass --eval.data or --eval.split.")

    demonstrations = load_demonstration_tasks(config, train)
    _warn_of_leaks(_flatten([*train.values(), *demonstrations.values()]), held_out or held_out_recorded)
    return TaskPools(demonstrations, train, held_out, held_out_recorded)


def plan_tasks(config: Config, pools: TaskPools, left_out: Set[TaskKey] = frozenset()) -> TaskPlan:
    """Puts the tasks in their seeded order. Leaving one out changes the order of no other."""
    train = list(_kept(_flatten(pools.train.values()), "train", left_out))
    return TaskPlan(
        warm_start_batches=_warm_start_batches(config, pools.demonstrations, left_out),
        sampler=TaskSampler(_endless_order(config, pools.train, "train", left_out), train),
        held_out=list(_kept(pools.held_out, "held_out", left_out)),
        held_out_recorded=list(_kept(pools.held_out_recorded, "held_out", left_out)),
    )


def tasks_to_check(
    config: Config, pools: TaskPools, left_out: Set[TaskKey] = frozenset(), least: int = 0
) -> dict[TaskKey, Task]:
    """All that the run will come to, so that one which can't start is known early.

    There are at `least` so many of the warm start's and of the training tasks, if the files have them.
    """
    warm_count = max(least, config.warm_start.num_steps * config.warm_start.batch)
    warm = _first_drawn(config, pools.demonstrations, "warm", left_out, warm_count)

    train_count = max(least, config.steps * config.batch * (1 + config.curriculum.refill))
    if config.curriculum.retire:
        train_count = sum(map(len, pools.train.values()))
    train = _first_drawn(config, pools.train, "train", left_out, train_count)

    recorded = pools.held_out_recorded
    if config.loss.name == "sft":
        train = [_before_first_reply(task) for task in train]
        recorded = [_before_first_reply(task) for task in recorded]

    tasks = {_key(task, "warm"): _before_first_reply(task) for task in warm}
    tasks |= {_key(task, "train"): task for task in train}
    tasks |= {_key(task, "held_out"): task for task in [*recorded, *pools.held_out]}
    return tasks


def is_solved(group: Sequence[Episode], settings: CurriculumSettings) -> bool:
    """Whether enough of the group succeeded for its task to be retired, as in ScaleRL's no-positive-resampling."""
    unaided = [episode for episode in group if not episode.is_aided]
    if settings.retire is None or not unaided:
        return False
    return fmean(bool(has_solved(episode, settings)) for episode in unaided) >= settings.retire


def has_solved(episode: Episode, settings: CurriculumSettings) -> bool | None:
    """None for a task without a criterion."""
    return solves(episode) if settings.solved_reward is None else episode.reward >= settings.solved_reward


def hint_of(task: Task, config: Config) -> str | None:
    """The row's own hint, or else that of the settings."""
    if config.needs_whole_groups:
        return None
    if config.curriculum.row_hints:
        for key, value in task.extra.items():
            if fold_key(key) == "hint" and isinstance(value, str) and value.strip():
                return value.strip()
    return config.curriculum.hint


def _flatten(task_lists: Iterable[list[Task]]) -> list[Task]:
    return list(itertools.chain.from_iterable(task_lists))


def _key(task: Task, use: Use) -> TaskKey:
    return TaskKey(use, task.env, task.id)


def _kept(tasks: Iterable[Task], use: Use, left_out: Set[TaskKey]) -> Iterator[Task]:
    return (task for task in tasks if _key(task, use) not in left_out)


def _endless_order(config: Config, tasks: TasksBySource, use: Use, left_out: Set[TaskKey]) -> Iterator[Task]:
    sources = config.sources()
    streams = []
    for name, source_tasks in tasks.items():
        streams.append(_kept(shuffled(source_tasks, f"{config.seed}/{use}{name}"), use, left_out))
    weights = [sources[name].weight for name in tasks]
    return mixed(streams, weights)


def _warm_start_batches(config: Config, demonstrations: TasksBySource, left_out: Set[TaskKey]) -> list[list[Task]]:
    if not demonstrations:
        return []
    order = _endless_order(config, demonstrations, "warm", left_out)
    return [list(itertools.islice(order, config.warm_start.batch)) for _ in range(config.warm_start.num_steps)]


def _first_drawn(config: Config, tasks: TasksBySource, use: Use, left_out: Set[TaskKey], count: int) -> list[Task]:
    """A short run on a large file sees few of its tasks."""
    all_tasks = list(_kept(_flatten(tasks.values()), use, left_out))
    if count >= len(all_tasks):
        return all_tasks
    return list(itertools.islice(_endless_order(config, tasks, use, left_out), count))


def _before_first_reply(task: Task) -> Task:
    """A recorded conversation is learned from its first reply on, so only what stands before that has to fit."""
    if is_replayed(task):
        return dataclasses.replace(task, extra={**task.extra, "single_turn": True})
    user_has_spoken = False
    for index, message in enumerate(task.messages):
        if message["role"] == "user":
            user_has_spoken = True
        elif is_trained(message) and user_has_spoken and recorded_conversation(task):
            return dataclasses.replace(task, messages=task.messages[:index])
    return task


def _warn_of_leaks(train: Sequence[Task], held_out: Sequence[Task]) -> None:
    leaked = overlap(train, held_out)
    if leaked:
        log.warning(
            "%d of the %d held-out tasks are also in the training data, so accuracy will look too good. The first: %s.",
            len(leaked),
            len(held_out),
            leaked[0].id,
        )
