"""Which tasks a run sees at which step."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from agentrl.assembly import load_environment, load_tasks, own_tasks
from agentrl.config import Config
from agentrl.data.conversations import recording
from agentrl.data.dealer import Dealer
from agentrl.data.tasks import mixed, overlap, shuffled
from agentrl.episode import Episode, Task
from agentrl.evaluation.verdicts import verdict
from agentrl.settings import CurriculumSettings, Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curriculum:
    demonstrated: list[list[Task]]  # for each step of the warm start
    dealer: Dealer  # for RL
    held_out: list[Task]
    tasks: list[Task]  # those that the run will come to, for checking


def has_signal(group: Sequence[Episode]) -> bool:
    return len({episode.reward for episode in group}) > 1


def solved(group: Sequence[Episode], settings: CurriculumSettings) -> bool:
    """Whether the group's task is to be retired."""

    def solves(episode: Episode) -> bool:
        if settings.solved_reward is not None:
            return episode.reward >= settings.solved_reward
        return bool(verdict(episode)["answer_correct" if episode.task.answers else "calls_correct"])

    return settings.retire is not None and fmean(map(solves, group)) >= settings.retire


def _held_out(config: Config, source: Source, name: str) -> list[Task]:
    if not config.eval.every:
        return []
    how = f"give {name} an `eval` file" if name else "pass --eval.data FILE"
    if source.eval == "heldout" and not own_tasks(source.env).is_dir():
        log.warning("There will be no evaluation%s. For one, %s.", f" of {name}" * bool(name), how)
        return []
    if source.eval == "heldout" and source.data != "train":
        log.warning("Evaluating on the built-in held-out tasks, whatever the training data. For your own, %s.", how)
    return load_tasks(source.env, source.eval, "eval.data", name)[: config.eval.limit]


def _demonstrable(env: str, tasks: Sequence[Task]) -> list[Task]:
    kind = load_environment(env)
    return [task for task in tasks if recording(task) or kind(()).demonstrate(task)]


def plan(config: Config) -> Curriculum:
    sources, warm = config.sources(), config.warm_start
    tasks = {name: load_tasks(source.env, source.data, "data", name) for name, source in sources.items()}
    held_out = [task for name, source in sources.items() for task in _held_out(config, source, name)]
    shown = tasks if warm.steps else {}
    if warm.steps and warm.data:
        name, source = next(iter(sources.items()))
        shown = {name: load_tasks(source.env, warm.data, "warm_start.data", name)}
    shown = {name: found for name in shown if (found := _demonstrable(sources[name].env, shown[name]))}
    if warm.steps and not shown:
        log.warning("Skipping the warm start: no task has a recorded conversation, or a solution from demonstrate().")
    if leaked := overlap(list(itertools.chain(*tasks.values(), *shown.values())), held_out):
        log.warning(
            "%d of the %d held-out tasks are also in the training data, so accuracy will look too good. The first: %s.",
            *(len(leaked), len(held_out), leaked[0].id),
        )

    def order(pools: dict[str, list[Task]], phase: str) -> Iterator[Task]:
        streams = [shuffled(pool, f"{config.seed}/{phase}{name}") for name, pool in pools.items()]
        return mixed(streams, [sources[name].weight for name in pools])

    lessons, every = order(shown, "warm"), list(itertools.chain(*tasks.values()))
    demonstrated = [list(itertools.islice(lessons, warm.batch)) for _ in range(warm.steps if shown else 0)]
    most = config.steps * config.batch * (1 + config.curriculum.refill)
    reached = (
        every if most >= len(every) or config.curriculum.retire else list(itertools.islice(order(tasks, "train"), most))
    )
    dealer = Dealer(order(tasks, "train"), len(every))
    return Curriculum(demonstrated, dealer, held_out, [*itertools.chain(*demonstrated), *reached, *held_out])
