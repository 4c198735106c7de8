"""A run folder, as Python sees it."""

import html
import os
from pathlib import Path

from agentrl.episode import Episode, Json
from agentrl.errors import InputError
from agentrl.runs.checkpoints import Checkpoints
from agentrl.runs.episodes import read_episodes
from agentrl.runs.monitor.summary import summary
from agentrl.runs.records import episode_files, read_info, read_metrics

FRAME_PIXELS = 720


class Run:
    """The run in a folder. Printed, it is the summary, and in a notebook it shows its curves and last episodes."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._named_as = Path(folder)
        read_info(self.folder)  # refuses what is no run

    @property
    def model(self) -> Path:
        """The folder of the trained model or, while the run is unfinished, of its last checkpoint."""
        if read_info(self.folder).get("finished") is not None:
            return self.folder / "model"
        checkpoints = Checkpoints(self.folder / "checkpoints", warm_steps=0).by_position()
        if not checkpoints:
            raise InputError(f"the run in {self.folder} is unfinished, and has no checkpoint")
        return checkpoints[max(checkpoints)]

    @property
    def best(self) -> Path | None:
        """The folder of the model of the best evaluation, if there was one."""
        return self.folder / "best" if (self.folder / "best").is_dir() else None

    @property
    def metrics(self) -> list[Json]:
        """The lines of metrics.jsonl."""
        return read_metrics(self.folder)

    def episodes(self, phase: str | None = None, step: int | None = None) -> list[Episode]:
        """The stored episodes, in the order of the run. `phase` is "train" or "eval"."""
        if phase not in (None, "train", "eval"):
            raise InputError(f'phase must be "train" or "eval", not {phase!r}')
        files = [file for file in episode_files(self.folder) if phase in (None, file.phase)]
        return [episode for file in files if step in (None, file.step) for episode in read_episodes(file.path)]

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def __str__(self) -> str:
        files = episode_files(self.folder)
        episodes = read_episodes(files[-1].path) if files else ()
        sample = max(episodes, key=lambda episode: bool(episode.calls), default=None)
        return summary(self.metrics, sample, self._named_as, read_info(self.folder).get("finished") is not None)

    def _repr_html_(self) -> str:
        """The report, in a frame that can't reach the notebook. All episodes would make the notebook's file huge."""
        from agentrl.report.pages import run_page
        from agentrl.report.replay.selection import Selection
        from agentrl.report.run_data import file_data

        last_step = max((file.step for file in episode_files(self.folder)), default=None)
        page = run_page(file_data(self.folder, Selection(step=last_step)))
        page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)  # or its links would lead to the notebook
        style = f"width: 100%; height: {FRAME_PIXELS}px; border: 0; resize: vertical"
        return f'<iframe title="The run" sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
