"""Which tasks a run sees at which step. It follows from the settings and the files alone."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.assembly import load_environment, load_tasks, own_tasks
from agentrl.config import Config
from agentrl.data.conversations import recording
from agentrl.data.tasks import mixed, overlap, shuffled
from agentrl.episode import Task
from agentrl.settings import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Curriculum:
    demonstrated: list[list[Task]]  # for each step of the warm start
    batches: list[list[Task]]  # for each step of RL
    held_out: list[Task]

    @property
    def tasks(self) -> list[Task]:
        return [*itertools.chain(*self.demonstrated, *self.batches), *self.held_out]


def _held_out(config: Config, source: Source, name: str) -> list[Task]:
    if not config.eval.every:
        return []
    how = f"give {name} an `eval` file" if name else "pass --eval.data FILE"
    if source.eval == "heldout" and not own_tasks(source.env).is_dir():
        log.warning("There will be no evaluation. For one, %s.", how)
        return []
    if source.eval == "heldout" and Path(source.data).is_file():
        log.warning("Evaluating on the built-in held-out tasks. To use your own, %s.", how)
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
    solved = {name: found for name in shown if (found := _demonstrable(sources[name].env, shown[name]))}
    if warm.steps and not solved:
        log.warning("Skipping the warm start: no task has a recorded conversation, or a solution from demonstrate().")
    if leaked := overlap(list(itertools.chain(*tasks.values(), *solved.values())), held_out):
        log.warning(
            "%d of the %d held-out tasks are also in the training data, so accuracy will look too good. The first: %s.",
            *(len(leaked), len(held_out), leaked[0].id),
        )

    def batches(pools: dict[str, list[Task]], phase: str, steps: int, size: int) -> list[list[Task]]:
        streams = [shuffled(pool, f"{config.seed}/{phase}{name}") for name, pool in pools.items()]
        stream = mixed(streams, [sources[name].weight for name in pools])
        return [list(itertools.islice(stream, size)) for _ in range(steps if pools else 0)]

    return Curriculum(
        batches(solved, "warm", warm.steps, warm.batch), batches(tasks, "train", config.steps, config.batch), held_out
    )
