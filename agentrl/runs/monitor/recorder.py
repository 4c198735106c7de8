"""Where a step's results go: the run folder first, then the terminal, the trackers and the warnings."""

import logging
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from agentrl.algorithms.advantages import Advantages
from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.episode import Episode, Groups, Json
from agentrl.runs.folder import RunFolder
from agentrl.runs.monitor import health, transcript
from agentrl.runs.monitor.display import Display
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.sample import sample_lines
from agentrl.runs.monitor.trackers import Tracker

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

log = logging.getLogger(__name__)

DEBUG_EVERY = 5  # steps


class Recorder:
    """Records and shows what a run does. Of several ranks, only the lead has one."""

    def __init__(
        self, config: Config, folder: RunFolder, display: Display, trackers: Sequence[Tracker], chat: Chat
    ) -> None:
        self._config = config
        self._folder = folder
        self._display = display
        self._trackers = trackers
        self._chat = chat
        self._step_began = 0.0

    @property
    def history(self) -> Sequence[Json]:
        return self._folder.history

    def begin(self, phase: str) -> None:
        """A step of this phase begins. Its time counts from here."""
        self._display.set_activity(phase.replace("_", " "))
        self._step_began = time.perf_counter()

    def log(
        self, phase: str, step: int, metrics: Json, groups: Groups = (), advantages: Advantages | None = None
    ) -> Json:
        """Stores the step's episodes and its line of metrics, and shows them. Returns the line."""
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
        if advantages and self._config.debug and (step == 1 or step % DEBUG_EVERY == 0):
            self._show_group(f"{phase}-{step}", groups, advantages)
        return line

    def save_best(self, step: int, policy: "Policy") -> None:
        self._folder.save_best(step, policy, self._chat.tokenizer)

    def finish(self, step: int, policy: "Policy") -> None:
        """Saves the final model, and marks the run as finished."""
        stopped_early = step < self._config.steps
        if stopped_early:
            log.info("Stopping at step %d, since evaluations show no gain (--eval.patience).", step)
        self._folder.finish(step, policy, self._chat.tokenizer, stopped_early)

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
                *transcript.render_episode(
                    name, episode, self._chat.codec.decode, advantages[slot][member], shown_before
                )
            )


def _count_rewards(group: Sequence[Episode]) -> int:
    return len({episode.reward for episode in group})
