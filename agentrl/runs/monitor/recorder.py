"""Where a step's results go: the run folder first, then the terminal, the trackers and the warnings."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rich.text import Text

from agentrl.algorithms.advantages import Advantages
from agentrl.config.config import Config
from agentrl.episode import Episode, Groups, Json
from agentrl.runs.folder import RunFolder
from agentrl.runs.monitor import health, transcript
from agentrl.runs.monitor.display import Display
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.sample import sample_lines
from agentrl.runs.monitor.trackers import Tracker
from agentrl.runs.records import Decode

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)


class Recorder:
    """Records and shows what a run does, and knows its history."""

    def __init__(
        self, config: Config, folder: RunFolder, display: Display, trackers: Sequence[Tracker], decode: Decode
    ) -> None:
        self._config = config
        self._folder = folder
        self._display = display
        self._trackers = trackers
        self._decode = decode
        self._step_began = 0.0

    def begin(self, phase: str) -> None:
        """A step of this phase begins. Its time counts from here."""
        self._display.set_activity(phase.replace("_", " "))
        self._step_began = time.perf_counter()

    def log(
        self, phase: str, step: int, metrics: Json, groups: Groups = (), advantages: Advantages | None = None
    ) -> None:
        """Stores the step's episodes and its line of metrics, and shows them."""
        metrics = metrics | {"seconds": time.perf_counter() - self._step_began}
        if groups:
            self._folder.save_episodes(phase, step, groups, advantages)
        line = self._folder.log(phase, step, metrics)

        self._display.show(line)
        for tracker in self._trackers:
            tracker.send(line)
        for warning in health.warnings(self._folder.history, self._folder.info["half_precision"]):
            log.warning("%s", warning)
        if self._config.show_sample:
            self._show_sample(groups)
        if advantages and self._config.debug and (step == 1 or step % self._config.debug_every == 0):
            self._show_group(f"{phase}-{step}", groups, advantages)

    def was_evaluated(self, step: int) -> bool:
        """Whether the history ends with this step's evaluation, as it may in a resumed run."""
        history = self._folder.history
        return bool(history) and history[-1]["phase"] == "eval" and history[-1]["step"] == step

    def best_step(self) -> int | None:
        """The step of the best evaluation so far."""
        return health.best_step(self._folder.history)

    def is_out_of_patience(self) -> bool:
        """Whether the run should stop, since its evaluations show no gain."""
        return health.is_out_of_patience(self._folder.history, self._config.eval.patience)

    def save_best(self, step: int, policy: "Policy", tokenizer: Any) -> None:
        self._folder.save_best(step, policy, tokenizer)

    def finish(self, step: int, policy: "Policy", tokenizer: Any) -> None:
        """Saves the final model, and marks the run as finished."""
        stopped_early = step < self._config.steps
        if stopped_early:
            log.info("Stopping at step %d, since evaluations show no gain (--eval.patience).", step)
        self._folder.finish(step, policy, tokenizer, stopped_early)

    def _show_sample(self, groups: Groups) -> None:
        for group in groups:
            if group:
                self._display.print(Text(printable("\n".join(sample_lines(group[0]))), "dim"))
                return

    def _show_group(self, step_name: str, groups: Groups, advantages: Advantages) -> None:
        """Shows the group whose rewards differ most. What a member shares with the first one is left out."""
        slot = max(range(len(groups)), key=lambda index: _count_rewards(groups[index]))
        group = groups[slot]
        for member, episode in enumerate(group):
            shown_before = group[0] if member else None
            name = f"{step_name}-{slot}-{member}"
            self._display.print(
                *transcript.render_episode(name, episode, self._decode, advantages[slot][member], shown_before)
            )


def _count_rewards(group: Sequence[Episode]) -> int:
    return len({episode.reward for episode in group})
