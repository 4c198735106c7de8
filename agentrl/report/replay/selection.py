"""Chooses among a run's stored episodes."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.errors import InputError
from agentrl.runs.episodes import StoredEpisode, read_stored
from agentrl.runs.records import episode_files

_EPISODE_OR_GROUP_ID = re.compile(r"(?P<phase>train|eval)-(?P<step>\d+)-\d+(-\d+)?")


@dataclass(frozen=True)
class Selection:
    """The filters of `agentrl replay`. An episode must pass all of them, and one that is None lets all through."""

    step: int | None = None
    phase: str | None = None
    episode: str | None = None  # the id of an episode (train-3-0-1), a group (train-3-0) or a task
    tool: str | None = None  # the name of one that was called
    stop: str | None = None  # of the episode, or of one of its branches
    min_reward: float = -math.inf
    max_reward: float = math.inf

    def files(self, run: Path) -> list[Path]:
        """The run's episode files that can hold a match, in the order of the run."""
        files = episode_files(run)
        if self.phase is not None:
            files = [file for file in files if file.phase == self.phase]
        if self.step is not None:
            files = [file for file in files if file.step == self.step]

        # Such an id names its file. If there is no such file, it may still be the id of a task.
        match = _EPISODE_OR_GROUP_ID.fullmatch(self.episode or "")
        if match:
            named = [file for file in files if file.phase == match["phase"] and file.step == int(match["step"])]
            files = named or files
        return [file.path for file in files]

    def matches(self, stored: StoredEpisode) -> bool:
        """Whether an episode from one of `files` passes the other filters."""
        line = stored.line
        if self.episode is not None and self.episode not in (stored.id, stored.group_id, line["task"]["id"]):
            return False
        if self.tool is not None and self.tool not in stored.tools_called:
            return False
        if self.stop is not None and self.stop not in (line["stop"], *stored.branch_stops):
            return False
        return self.min_reward <= line["reward"] <= self.max_reward

    def batches(self, run: Path) -> Iterator[list[StoredEpisode]]:
        """The matches, as a list for each file that has any, so that memory does not grow with the run."""
        for path in self.files(run):
            batch = [stored for stored in read_stored(path) if self.matches(stored)]
            if batch:
                yield batch


def select_batches(run: Path, selection: Selection, allow_empty: bool = False) -> Iterator[list[StoredEpisode]]:
    """The selection's batches. If there are none, an InputError says at once what the run has to choose from."""
    batches = selection.batches(run)
    first = next(batches, None)
    if first is not None:
        return itertools.chain([first], batches)
    if allow_empty:
        return iter(())
    raise InputError(f"no episode matches. The run has {_describe_choices(run, selection)}.")


def _describe_choices(run: Path, selection: Selection) -> str:
    files = episode_files(run)
    if not files:
        return "none"

    choices = f"steps {files[0].step} to {files[-1].step}"
    if selection.tool:
        batch = next(Selection().batches(run), None)
        if batch:
            names = [tool["function"]["name"] for tool in batch[0].line["tools"]]
            choices += f", and the tools {', '.join(names)}"
    return choices


def episode_to_resample(batches: Iterable[Sequence[StoredEpisode]]) -> StoredEpisode:
    """The one episode in the batches. Raises InputError if there are more."""
    episodes = itertools.chain.from_iterable(batches)
    first = next(episodes)
    if next(episodes, None) is not None:
        raise InputError(f"--model samples one episode again. Choose it, as in --episode {first.id}.")
    return first
