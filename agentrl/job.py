"""A training job: its agent, its tasks and its records."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentrl.assembly import Agent, load_environment, open_agent
from agentrl.config import Config
from agentrl.curriculum import Curriculum, plan
from agentrl.episode import Json
from agentrl.run.display import Display
from agentrl.run.folder import RunFolder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    config: Config
    agent: Agent
    folder: RunFolder
    display: Display
    tasks: Curriculum

    @contextlib.contextmanager
    def recording(self, phase: str, step: int) -> Iterator[Json]:
        """Times the block, then logs and shows the metrics that it filled in."""
        self.display.doing(phase.replace("_", " "))
        metrics: Json = {}
        start = time.perf_counter()
        yield metrics
        self.display.show(self.folder.log(phase, step, metrics | {"seconds": time.perf_counter() - start}))


def _with_full_paths(config: Config) -> Config:
    """So that config.yaml repeats the run from any folder. Names stay names."""

    def full(name: str, found: Callable[[Path], bool] = Path.is_file) -> str:
        path = Path(name).expanduser()
        return str(path.resolve()) if found(path) else name

    def function(spec: str) -> str:
        where, _, name = spec.rpartition(":")
        return f"{full(where)}:{name}" if where else spec

    replace, reward = dataclasses.replace, config.reward
    return replace(
        config,
        env=full(config.env),
        model=full(config.model, Path.is_dir),
        data=full(config.data),
        tools=[full(path, Path.exists) for path in config.tools],
        mix=[replace(s, env=full(s.env), data=full(s.data), eval=full(s.eval)) for s in config.mix],
        template=config.template and full(config.template),
        warm_start=replace(config.warm_start, data=config.warm_start.data and full(config.warm_start.data)),
        eval=replace(config.eval, data=full(config.eval.data)),
        reward=replace(
            reward,
            model=reward.model and full(reward.model, Path.is_dir),
            functions=[function(spec) for spec in reward.functions],
        ),
    )


@contextlib.asynccontextmanager
async def open_job(config: Config) -> AsyncIterator[Job]:
    config = _with_full_paths(config)
    for source in config.sources().values():
        load_environment(source.env)
    tasks = plan(config)
    if config.group == 1 and config.steps:
        log.warning("With --group 1 every advantage is 0, so RL has nothing to learn from.")
    with contextlib.closing(RunFolder(config)) as folder:
        async with open_agent(config, tasks.tasks, folder.path) as agent:
            log.info("Writing the run to %s.", folder.path)
            with contextlib.closing(Display(len(tasks.demonstrated) + len(tasks.batches))) as display:
                yield Job(config, agent, folder, display, tasks)
