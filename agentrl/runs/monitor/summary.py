"""The summary that is printed when a run ends."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from agentrl.episode import Episode, Json
from agentrl.runs.best import best_step, on_latest_tasks
from agentrl.runs.monitor.headline import headline_metrics
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.sample import sample_lines

_BLOCKS = " ▁▂▃▄▅▆▇█"  # a character cell, filled from 0 to 8 eighths
_MAX_BAR_WIDTH = 2
_MIN_COLUMN_WIDTH = 7


def summary(history: Sequence[Json], sample: Episode | None, path: Path, is_finished: bool = True) -> str:
    """The learning curve, the evaluations, a sample episode, and where in the run folder `path` the model is."""
    steps = [line for line in history if line["phase"] == "train"]
    evals = on_latest_tasks(history)

    lines = []
    if steps:
        lines += _training_section(steps)
    if evals:
        lines += _evaluation_section(evals)
    if sample:
        lines += [*sample_lines(sample), ""]
    lines.append(f"The model is in {path / 'model'}" if is_finished else f"The run in {path} is unfinished.")
    best = best_step(history)
    if best is not None and best != history[-1]["step"] and (path / "best").is_dir():
        lines.append(f"That of the best evaluation, at step {best}, is in {path / 'best'}")
    return printable("\n".join(lines))


def _training_section(steps: Sequence[Json]) -> list[str]:
    metric = "loss" if steps[-1]["reward"] is None else "reward"  # SFT and DPO have no rewards
    values = [line[metric] or 0 for line in steps]
    lines = [f"Mean {metric}, steps 1 to {steps[-1]['step']}", *curve(values), ""]

    flat = sum(line["tokens_flat"] for line in steps)
    computed = sum(line["tokens_computed"] for line in steps)
    saving = flat / max(computed, 1)
    lines.append(f"Updates computed {computed:,} tokens in place of {flat:,} ({saving:.1f} times fewer).")

    gaps = [line["logprob_gap"] for line in steps if line["logprob_gap"] is not None]
    if gaps:
        lines += [f"Largest log-prob gap between sampler and trainer: {max(gaps):.1e}", ""]
    return lines


def _evaluation_section(evals: Sequence[Json]) -> list[str]:
    """A table with a row for each evaluation."""
    rows = [{"step": str(line["step"]), **headline_metrics(line)} for line in evals]
    headings = {}
    for row in rows:
        for name in row:
            headings[name] = name.removesuffix("_accuracy")

    tasks = evals[-1]["rows"]
    lines = [f"On {tasks} held-out task{'' if tasks == 1 else 's'}"]
    for row in [headings, *rows]:
        cells = []
        for name, heading in headings.items():
            width = max(_MIN_COLUMN_WIDTH, len(heading))
            cells.append(row.get(name, "-").rjust(width))
        lines.append(" ".join(cells))
    return [*lines, ""]


def curve(values: Sequence[float], width: int = 60, height: int = 6) -> list[str]:
    """The lines of a bar chart in block characters. With more values than columns, a bar is the mean of several."""
    bars = _bucket_means(values, min(len(values), width))
    bar_width = min(_MAX_BAR_WIDTH, width // len(bars))
    low = min(bars)
    high = max(bars)
    spread = (high - low) or 1

    # Heights are in eighths of a row. The lowest bar has one, so that it shows.
    heights = [1 + round((8 * height - 1) * (bar - low) / spread) for bar in bars]
    labels = {height - 1: f"{high:+.2f}", 0: f"{low:+.2f}"}

    lines = []
    for row in reversed(range(height)):
        line = f"{labels.get(row, ''):>7} │"
        for eighths in heights:
            eighths_in_row = max(0, min(8, eighths - 8 * row))
            line += _BLOCKS[eighths_in_row] * bar_width
        lines.append(line)
    return lines


def _bucket_means(values: Sequence[float], count: int) -> list[float]:
    """Cuts the values into `count` stretches of about equal length, and gives the mean of each."""
    means = []
    for index in range(count):
        start = index * len(values) // count
        end = (index + 1) * len(values) // count
        means.append(fmean(values[start:end]))
    return means
