"""A training job: its agent, its tasks and its records."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentrl.assembly import Agent, load_environment, load_tasks, open_agent, own_tasks
from agentrl.config import Config
from agentrl.data.tasks import shuffled
from agentrl.environment import Environment
from agentrl.episode import Json, Task
from agentrl.run.display import Display
from agentrl.run.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    agent: Agent
    folder: RunFolder
    display: Display
    demonstrated: list[list[Task]]  # for each step of the warm start
    batches: list[list[Task]]  # for each step of RL
    held_out: list[Task]

    @contextlib.contextmanager
    def recording(self, phase: str, step: int) -> Iterator[Json]:
        """Times the block, then logs and shows the metrics that it filled in."""
        self.display.doing(phase.replace("_", " "))
        metrics: Json = {}
        start = time.perf_counter()
        yield metrics
        self.display.show(self.folder.log(phase, step, metrics | {"seconds": time.perf_counter() - start}))


def _batches(stream: Iterator[Task], steps: int, size: int) -> list[list[Task]]:
    return [list(itertools.islice(stream, size)) for _ in range(steps)]


def _with_full_paths(config: Config) -> Config:
    """So that config.yaml repeats the run from any folder. Names stay names."""

    def full(name: str, found: Callable[[Path], bool] = Path.is_file) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if found(path) else name

    return dataclasses.replace(
        config,
        env=full(config.env),
        model=full(config.model, Path.is_dir),
        data=full(config.data),
        tools=[full(path, Path.exists) for path in config.tools],
        template=config.template and full(config.template),
        eval=dataclasses.replace(config.eval, data=full(config.eval.data)),
        reward=dataclasses.replace(config.reward, model=config.reward.model and full(config.reward.model, Path.is_dir)),
    )


def _held_out(config: Config) -> list[Task]:
    if not config.eval.every:
        return []
    if config.eval.data == "heldout" and not own_tasks(config.env).is_dir():
        log.warning("There will be no evaluation. For one, pass --eval.data FILE.")
        return []
    if config.eval.data == "heldout" and Path(config.data).is_file():
        log.warning("Evaluating on the built-in held-out tasks. To use your own, pass --eval.data FILE.")
    return load_tasks(config.env, config.eval.data, "eval.data")[: config.eval.limit]


@contextlib.asynccontextmanager
async def open_job(config: Config) -> AsyncIterator[Job]:
    config = _with_full_paths(config)
    env = load_environment(config.env)
    tasks, held_out = load_tasks(config.env, config.data, "data"), _held_out(config)
    if config.group == 1 and config.steps:
        log.warning("With --group 1 every advantage is 0, so RL has nothing to learn from.")

    warm = config.warm_start
    solved = [task for task in tasks if env(()).demonstrate(task)] if warm.steps else []
    if warm.steps and not solved:
        own = env.demonstrate is not Environment.demonstrate
        reason = "no task has both `calls` and `answers`" if config.env == "tools" else "demonstrate() gave no replies"
        log.warning("Skipping the warm start: %s.", reason if own else "the environment has no demonstrate()")
    demonstrated = _batches(shuffled(solved, f"{config.seed}/warm"), warm.steps, warm.batch) if solved else []
    batches = _batches(shuffled(tasks, f"{config.seed}/train"), config.steps, config.batch)

    with contextlib.closing(RunFolder(config)) as folder:
        async with open_agent(config, [*itertools.chain(*demonstrated, *batches), *held_out], folder.path) as agent:
            log.info("Writing the run to %s.", folder.path)
            with contextlib.closing(Display(len(demonstrated) + len(batches))) as display:
                yield Job(config, agent, folder, display, demonstrated, batches, held_out)
