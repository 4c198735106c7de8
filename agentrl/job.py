"""A training job: its agent, its tasks, how far it is, and its records."""

import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from rich.text import Text
from safetensors import SafetensorError

from agentrl.assembly import Agent, check_objective, load_environment, open_agent
from agentrl.config import Config
from agentrl.curriculum import Curriculum, plan
from agentrl.data.dealer import Dealt
from agentrl.episode import Episode, Json
from agentrl.errors import RunError
from agentrl.learn.advantages import Advantages
from agentrl.run import health, interrupts, transcript
from agentrl.run.checkpoints import Checkpoints, Position
from agentrl.run.display import Display, printable, sample_lines
from agentrl.run.episodes import read_episodes
from agentrl.run.folder import RunFolder
from agentrl.run.inputs import digests, with_full_paths
from agentrl.run.record import episode_file
from agentrl.run.resume import Start, find_start
from agentrl.run.trackers import Tracker, check_installed, open_trackers

if TYPE_CHECKING:
    from agentrl.learn.trainer import Trainer

log = logging.getLogger(__name__)


@dataclass
class Job:
    config: Config
    agent: Agent
    tasks: Curriculum
    folder: RunFolder
    checkpoints: Checkpoints
    display: Display
    trackers: Sequence[Tracker]
    start: Start
    position: Position
    dealt: Dealt
    trainer: "Trainer | None" = None  # whose state belongs to `position`. None while an update is under way.
    _began: float = 0.0

    def resume(self, trainer: "Trainer", here: bool) -> None:
        """`here` says that the checkpoint, if there is one, holds this trainer's state."""
        if self.start.checkpoint and here:
            from safetensors.torch import load_file

            trainer.restore(load_file(self.start.checkpoint / "trainer" / "state.safetensors"))
            self.trainer = trainer

    def begin(self, phase: str, step: int) -> None:
        """Seeds the global generators from the step, so that environments and rewards that use them resume too."""
        import torch

        random.seed(f"{self.config.seed}/{phase}/{step}")
        np.random.seed(random.getrandbits(32))
        torch.manual_seed(random.getrandbits(32))
        self.display.doing(phase.replace("_", " "))
        self._began = time.perf_counter()

    def seconds(self) -> float:
        return time.perf_counter() - self._began

    @contextlib.contextmanager
    def updating(self, trainer: "Trainer", position: Position, dealt: Dealt) -> Iterator[None]:
        """For the block that changes the weights and records it. Halfway through, there is nothing to save."""
        with interrupts.held():
            self.trainer = None
            yield
            self.trainer, self.position, self.dealt = trainer, position, dealt

    def record(
        self,
        phase: str,
        step: int,
        metrics: Json,
        groups: Sequence[Sequence[Episode]] = (),
        advantages: Advantages | None = None,
    ) -> None:
        if groups:
            self.folder.save_episodes(phase, step, groups, advantages)
        self.display.show(line := self.folder.log(phase, step, metrics | {"seconds": self.seconds()}))
        for tracker in self.trackers:
            tracker.send(line)
        for warning in health.warnings(self.folder.history, self.folder.info["half_precision"]):
            log.warning("%s", warning)
        if self.config.show_sample and (first := next((group[0] for group in groups if group), None)):
            self.display.print(Text(printable("\n".join(sample_lines(first))), "dim"))
        if advantages and self.config.debug and (step == 1 or step % self.config.debug_every == 0):
            slot = max(range(len(groups)), key=lambda i: len({episode.reward for episode in groups[i]}))
            for member, episode in enumerate(groups[slot]):
                name, after = f"{phase}-{step}-{slot}-{member}", groups[slot][0] if member else None
                decode = self.agent.rollouts.chat.codec.decode
                self.display.print(*transcript.parts(name, episode, decode, advantages[slot][member], after))

    def checkpoint(self) -> Path | None:
        """Old ones go only once the new one is whole."""
        if not self.trainer:
            return None
        path = self.checkpoints.save(self.position, self.dealt, self.trainer, self.agent.rollouts.chat.tokenizer)
        self.checkpoints.prune(self.config.checkpoint.keep, health.best_step(self.folder.history))
        return path

    @contextlib.contextmanager
    def keeping_work(self) -> Iterator[None]:
        """Whatever ends the block early, a signal or a failure, the steps that were completed are saved."""
        try:
            yield
        except BaseException as error:
            try:
                self.checkpoint()
            except (OSError, SafetensorError) as second:
                log.warning("Could not save %s: %s", self.position, second)
            saved = list(self.checkpoints.found().values())[-1:]
            advice = "".join(f"The last checkpoint is {path}. To go on, add --resume." for path in saved)
            if isinstance(error, RunError | OSError | SafetensorError):
                raise RunError(f"{error}\n{advice}".strip()) from error
            log.info("Stopped. %s", advice)
            raise


@contextlib.asynccontextmanager
async def open_job(config: Config, folder: RunFolder) -> AsyncIterator[Job]:
    config = with_full_paths(config)
    for source in config.sources().values():
        load_environment(source.env)
    check_installed(config.track)
    tasks = plan(config)
    check_objective(config)
    loss = config.loss
    if config.group == 1 and config.steps and not (loss.offline or loss.has_critic or loss.advantage):
        log.warning("With --group 1 every advantage is 0, so RL has nothing to learn from.")
    if loss.has_critic and 0 < config.steps <= config.critic.warmup:
        log.warning("Every step is within critic.warmup, so the policy will not change.")
    checkpoints, inputs = Checkpoints(folder.path / "checkpoints", len(tasks.demonstrated)), digests(config)
    start = find_start(folder, checkpoints, config, inputs)
    folder.sweep()
    async with open_agent(config, tasks.tasks, folder.path, datetime.fromisoformat(folder.info["started"])) as agent:
        # Only now, when nothing more can be refused, is a stored run touched.
        if start.checkpoint:
            agent.policy.restore(start.checkpoint)
        checkpoints.set_aside_after(start.position)
        folder.roll_back(start.position, len(tasks.demonstrated))
        half = agent.policy.dtype.itemsize < 4
        folder.begin(config, agent.rollouts.chat.tokenizer, half_precision=half, digests=inputs, changes=start.changes)
        if (last := episode_file(folder.path, "train", start.position.step)).exists():
            agent.engine.expect([turn for episode in read_episodes(last) for turn in episode.turns])
        log.info("Writing the run to %s.", folder.path)
        done, total = start.position.step + start.position.warm_step, len(tasks.demonstrated) + config.steps
        with (
            open_trackers(config, folder.path, folder.info["id"], folder.history) as trackers,
            contextlib.closing(Display(total, done)) as display,
        ):
            yield Job(config, agent, tasks, folder, checkpoints, display, trackers, start, start.position, start.dealt)
