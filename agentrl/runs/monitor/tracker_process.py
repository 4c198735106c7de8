"""The process that feeds one tracker.

It gets a `TrackerSetup` and then the lines of metrics.jsonl. At the end it sends {"error"}, with null if all went well.
"""

import contextlib
import os
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from agentrl.episode import Json
from agentrl.runs.episodes import read_episodes
from agentrl.runs.monitor.safe_text import printable
from agentrl.runs.monitor.sample import sample_lines
from agentrl.runs.monitor.trackers import TrackerSetup
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import remove
from agentrl.system.workers import ParentPipe


@dataclass(frozen=True)
class TrackerEntry:
    """One line of metrics.jsonl, as a tracker gets it."""

    index: int  # the line's number in the file, from 0
    phase: str
    step: int
    values: dict[str, float]  # by PHASE/NAME
    sample: str | None  # an episode as text, if one is due


WriteEntry = Callable[[TrackerEntry], None]


@contextlib.contextmanager
def open_swanlab(setup: TrackerSetup, folder: Path) -> Iterator[WriteEntry]:
    """Starts or continues a SwanLab run, with its files in `folder`."""
    import swanlab

    no_probes = dict.fromkeys(("hardware", "runtime", "requirements", "git", "monitor"), False)
    settings = swanlab.Settings(interactive=False, terminal={"proxy_type": "none"}, probe=no_probes)
    mode: Json = {"mode": "offline"}
    if setup.online:
        mode = {"mode": "online", "resume": "allow", "on_online_error": "raise"}
    run = swanlab.init(
        id=setup.run_id,
        project=setup.project,
        name=Path(setup.run_folder).name,
        config=setup.config,
        log_dir=str(folder),
        settings=settings,
        **mode,
    )

    def write(entry: TrackerEntry) -> None:
        values: Json = dict(entry.values)
        if entry.sample:
            values[f"{entry.phase}/sample"] = swanlab.Text(entry.sample)
        run.log(values, step=entry.step)

    yield write
    run.finish()


@contextlib.contextmanager
def open_wandb(setup: TrackerSetup, folder: Path) -> Iterator[WriteEntry]:
    """Starts or continues a Weights & Biases run, with its files in `folder`."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    import wandb

    settings = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, x_disable_stats=True)
    mode: Json = {"mode": "offline"}
    if setup.online:
        mode = {"mode": "online", "resume": "allow"}
    run = wandb.init(
        id=setup.run_id,
        project=setup.project,
        name=Path(setup.run_folder).name,
        config=setup.config,
        dir=folder,
        settings=settings,
        **mode,
    )
    for phase in ("warm_start", "train", "eval"):
        run.define_metric(f"{phase}/*", step_metric=f"{phase}/step")

    def write(entry: TrackerEntry) -> None:
        values: Json = {**entry.values, f"{entry.phase}/step": entry.step}
        if entry.sample:
            values[f"{entry.phase}/sample"] = entry.sample
        # wandb's step must only rise, and it drops those that it has had. Ours repeat from phase to phase.
        run.log(values, step=entry.index)

    yield write
    run.finish()


@contextlib.contextmanager
def open_tensorboard(setup: TrackerSetup, folder: Path) -> Iterator[WriteEntry]:
    """Starts a TensorBoard event file in `folder`."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    writer = EventFileWriter(str(folder))

    def write(entry: TrackerEntry) -> None:
        scalars = [Summary.Value(tag=name, simple_value=value) for name, value in entry.values.items()]
        summary = Summary(value=scalars)
        if entry.sample:
            # TensorBoard reads text as Markdown, in which indented lines are shown as they are.
            code_block = textwrap.indent(entry.sample, "    ", predicate=lambda line: True)
            summary.MergeFrom(text_pb(f"{entry.phase}/sample", code_block))
        writer.add_event(Event(wall_time=time.time(), step=entry.step, summary=summary))
        writer.flush()

    with contextlib.closing(writer):
        yield write


BACKENDS = {"swanlab": open_swanlab, "wandb": open_wandb, "tensorboard": open_tensorboard}


def _mirror(setup: TrackerSetup, lines: Iterable[Json]) -> None:
    run = Path(setup.run_folder)
    folder = run / "trackers" / setup.tracker
    remove(folder)  # a resumed run sends all of its lines again
    folder.mkdir(parents=True)

    open_backend = BACKENDS[setup.tracker]
    with open_backend(setup, folder) as write:
        for index, metrics in enumerate(lines):
            phase = metrics.pop("phase")
            step = metrics.pop("step")
            values = {f"{phase}/{name}": value for name, value in metrics.items() if isinstance(value, int | float)}
            sample = _sample_if_due(run, phase, step, setup.sample_every)
            write(TrackerEntry(index, phase, step, values, sample))


def _sample_if_due(run: Path, phase: str, step: int, every: int) -> str | None:
    """The first episode of each evaluation, of training step 1, and of one step in `every`. None at all for 0."""
    if every == 0:
        return None
    if phase == "train" and step > 1 and step % every != 0:
        return None
    path = episode_file(run, phase, step)
    if not path.exists():
        return None
    episode = next(read_episodes(path))
    return printable("\n".join(sample_lines(episode)))


def main() -> None:
    """Feeds the tracker until the lines end."""
    # The library's output may show a key, and would break the progress display.
    trainer = ParentPipe(quiet=True, may_finish=True)
    setup = TrackerSetup(**next(trainer))
    try:
        _mirror(setup, trainer)
    except Exception as error:
        trainer.send({"error": f"{type(error).__name__} {error}"})
        os._exit(1)  # the library's exit hooks may hang
    trainer.send({"error": None})


if __name__ == "__main__":
    main()
