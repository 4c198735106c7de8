"""A run's progress on stderr."""

from rich import progress
from rich.console import Console
from rich.text import Text

from agentrl.episode import Json
from agentrl.runs.monitor.headline import headline_metrics


class Display:
    """Prints one line for each line of metrics and, on a terminal, keeps a progress bar below them."""

    def __init__(self, total: int, done: int = 0) -> None:
        """The bar counts to `total` steps, of which a resumed run has already `done` some."""
        console = Console(stderr=True)
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=1,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("starting", total=total, completed=done)
        self._bar.start()

    def set_activity(self, activity: str) -> None:
        """Labels the bar with what the run is doing."""
        self._bar.update(self._task, description=activity, refresh=True)

    def show(self, line: Json) -> None:
        """Prints a line of metrics. A training step also advances the bar."""
        is_eval = line["phase"] == "eval"
        if not is_eval:
            self._bar.advance(self._task)

        values = "  ".join(f"{name} {value}" for name, value in headline_metrics(line).items())
        text = f"{line['phase']:<10} {line['step']:>4}  {values}  {line['seconds']:.1f}s"
        self.print(Text(text, style="bold" if is_eval else ""))

    def print(self, *texts: Text) -> None:
        """Prints the texts above the bar, each on a new line."""
        self._bar.console.print(*texts, sep="\n", soft_wrap=True)

    def close(self) -> None:
        """Removes the bar."""
        if not self._bar.disable:
            self._bar.stop()
