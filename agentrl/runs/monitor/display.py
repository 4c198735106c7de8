"""A run's progress on stderr."""

from rich import progress
from rich.console import Console
from rich.text import Text

from agentrl.episode import Json
from agentrl.runs.best import AGAIN
from agentrl.runs.monitor.headline import headline_metrics


class Display:
    """Prints one line for each line of metrics and, on a terminal or in a notebook, keeps a progress bar."""

    def __init__(self, total: int, done: int = 0) -> None:
        """The bar counts to `total` steps, of which a resumed run has already `done` some."""
        self._console = Console(stderr=True)
        self._bar = _NotebookBar(total) if self._console.is_jupyter else _TerminalBar(total, self._console)
        self._done = done
        self.set_activity("starting")

    def set_activity(self, activity: str) -> None:
        """Labels the bar with what the run is doing."""
        self._activity = activity
        self._bar.show(activity, self._done)

    def show(self, line: Json) -> None:
        """Prints a line of metrics. A training step also advances the bar."""
        is_eval = line["phase"] in ("eval", AGAIN)
        self._done += not is_eval
        self._bar.show(self._activity, self._done)

        values = "  ".join(f"{name} {value}" for name, value in headline_metrics(line).items())
        text = f"{line['phase']:<10} {line['step']:>4}  {values}  {line['seconds']:.1f}s"
        self.print(Text(text, style="bold" if is_eval else ""))

    def print(self, *texts: Text) -> None:
        """Prints the texts, each on a new line."""
        self._console.print(*texts, sep="\n", soft_wrap=True)

    def close(self) -> None:
        self._bar.close()


class _TerminalBar:
    """It stays below the lines, and goes when the run ends."""

    def __init__(self, total: int, console: Console) -> None:
        self._progress = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=1,
            disable=not console.is_terminal,
        )
        self._task = self._progress.add_task("", total=total)
        self._progress.start()

    def show(self, activity: str, done: int) -> None:
        self._progress.update(self._task, description=activity, completed=done, refresh=True)

    def close(self) -> None:
        if not self._progress.disable:
            self._progress.stop()


class _NotebookBar:
    """Plain HTML, since rich's bar needs widgets, which not every notebook has."""

    def __init__(self, total: int) -> None:
        from IPython.display import display

        self._total = total
        self._done = 0
        self._output = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, activity: str, done: int) -> None:
        self._done = done
        text = f"{done}/{self._total} {activity}"
        bar = f'<progress value="{done}" max="{self._total}" style="width: 20em"></progress> {text}'
        self._output.update({"text/html": bar, "text/plain": text}, raw=True)

    def close(self) -> None:
        self.show("", self._done)
