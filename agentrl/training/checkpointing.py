"""When a run is saved: at intervals, at its best evaluation, and when it stops early."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from agentrl.algorithms.trainer import Trainer
from agentrl.config.config import Config
from agentrl.data.sampler import SamplerState
from agentrl.errors import RunError
from agentrl.model.distributed import interrupts
from agentrl.model.distributed.saving import SaveCoordinator
from agentrl.model.distributed.state import read_state
from agentrl.model.policy import Policy
from agentrl.runs.best import best_step
from agentrl.runs.checkpoints import Checkpoints, Position
from agentrl.training.batches import write_batches
from agentrl.training.guard import Guard
from agentrl.training.rollout_queue import RolloutQueue
from agentrl.training.state import TrainState, falls_due

log = logging.getLogger(__name__)


class Checkpointer:
    """Moves a run's `state` from one completed step to the next, and saves it. A half-done step is never saved."""

    def __init__(
        self, config: Config, state: TrainState, checkpoints: Checkpoints, tokenizer: Any, coordinator: SaveCoordinator
    ) -> None:
        self._config = config
        self._state = state
        self._checkpoints = checkpoints
        self._tokenizer = tokenizer
        self._coordinator = coordinator
        self._trainer: Trainer | None = None  # whose weights belong to the state. None while an update is under way.
        self._update = contextlib.ExitStack()
        self.guard: Guard | None = None  # in RL, it is saved with the trainer
        self.rollouts: RolloutQueue | None = None  # and so are the batches that this has sampled ahead

    def restore(self, trainer: Trainer, checkpoint: Path) -> None:
        """Gives the trainer the optimizer, reference and critic that the checkpoint holds."""
        state = read_state(checkpoint / "trainer", trainer.optimizer.parameters)
        trainer.restore(state)
        if self.guard:
            self.guard.restore(state)
        self._trainer = trainer

    def begin_update(self) -> None:
        """The weights are about to change. A signal waits for `end_update`, since until then nothing can be saved."""
        self._update.enter_context(interrupts.held())
        self._trainer = None

    def end_update(self, trainer: Trainer, position: Position, sampler_state: SamplerState) -> None:
        """The update is made and recorded, and the run stands at `position`."""
        self._trainer = trainer
        self._state.position = position
        self._state.sampler_state = sampler_state
        self._update.close()
        self._coordinator.stop_if_signalled()

    def is_due(self, is_notable: bool = False) -> bool:
        """A step `is_notable` if its evaluation is the best so far, or if the run stops early there."""
        every = self._config.checkpoint.every
        position = self._state.position
        if is_notable:
            return every > 0
        if position.step:
            return falls_due(position.step, every, self._config.steps)
        return falls_due(position.warm_step, every, self._config.warm_start.num_steps)

    def save(self) -> None:
        """Saves the last completed step. Old checkpoints go only once the new one is whole."""
        if self._trainer is None:
            return
        position = self._state.position
        if position not in self._coordinator.once(self._checkpoints.by_position):
            policy = self._trainer.policy.gather_full()
            self._coordinator.write(
                self._trainer.state() | (self.guard.state() if self.guard else {}),
                lambda: self._writing(position, policy),
            )
        best = best_step(self._state.history)
        self._coordinator.once(lambda: self._checkpoints.prune(self._config.checkpoint.keep, best))

    @contextlib.contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Whatever ends the block early, a signal or a failure, the steps that were completed are saved."""
        try:
            with self._coordinator.deferring_signals(), self._update:
                yield
        except BaseException as error:
            if self._coordinator.can_save_after(error):
                self._try_to_save()
            advice = self._resume_advice()
            if isinstance(error, RunError | OSError | SafetensorError):
                raise RunError(f"{error}\n{advice}".strip()) from error
            log.info("Stopped. %s", advice)
            raise

    @contextlib.contextmanager
    def _writing(self, position: Position, policy: Policy) -> Iterator[Path]:
        with self._checkpoints.writing(position, self._state.sampler_state, policy, self._tokenizer) as trainer_folder:
            if self.rollouts:
                write_batches(trainer_folder, self.rollouts.sampled_ahead(position.step))
            yield trainer_folder

    def _try_to_save(self) -> None:
        try:
            self.save()
        except (OSError, SafetensorError) as error:
            self._coordinator.abandon_save()
            log.warning("Could not save %s: %s", self._state.position, error)

    def _resume_advice(self) -> str:
        paths = list(self._checkpoints.by_position().values())
        if not paths:
            return ""
        return f"The last checkpoint is {paths[-1]}. To go on, add --resume."
