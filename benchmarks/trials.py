"""The runs and evaluations of one task, through the command line. What is done is not repeated."""

import json
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agentrl.config.config import Config
from agentrl.episode import Json
from agentrl.runs.records import read_metrics

SFT_BATCH = 4  # as many episodes as an update of RL has
COLOURS = {"start": "#999999", "control": "#d55e00", "rl": "#0072b2"}


@dataclass(frozen=True)
class Benchmark:
    """All that may differ between tasks."""

    env: str
    train: str = "train"
    held_out: str = "heldout"
    limit: int | None = None  # of the held-out tasks
    steps: int = Config.steps
    hint: str | None = None  # for tasks whose rows have none


def run_agentrl(*flags: object) -> None:
    subprocess.run([sys.executable, "-m", "agentrl", *map(str, flags)], check=True, stdout=subprocess.DEVNULL)


def train_steps(run: Path) -> list[Json]:
    return [line for line in read_metrics(run) if line["phase"] == "train"]


@dataclass(frozen=True)
class Trial:
    """One task and one seed. Each method is judged by its last model, and nothing is chosen by a score."""

    benchmark: Benchmark
    folder: Path
    settings: Sequence[str]
    model: str

    @property
    def flags(self) -> list[str]:
        limit = ["--eval.limit", str(self.benchmark.limit)] if self.benchmark.limit else []
        hint = ["--curriculum.hint", self.benchmark.hint] if self.benchmark.hint else []
        return ["--env", self.benchmark.env, "--steps", str(self.benchmark.steps), *limit, *hint, *self.settings]

    def claim_folder(self, *variant: object) -> None:
        """Exits if the folder holds another trial, whose results would pass for this one's."""
        own = " ".join(map(str, [self.model, self.benchmark.train, self.benchmark.held_out, *self.flags, *variant]))
        record = self.folder / "trial.txt"
        if not record.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            record.write_text(own)
        elif record.read_text() != own:
            sys.exit(f"{self.folder} holds a trial with other settings: {record.read_text()}. Pass another --out.")

    def train(self, name: str, *flags: object) -> Path:
        """Without `flags`, this is RL."""
        out = self.folder / name
        start = ["--model", self.model, "--data", self.benchmark.train]
        unevaluated = ["--eval.every", 0, "--eval.split", 0]
        run_agentrl("train", *self.flags, *start, *unevaluated, *flags, "--out", out, "--resume")
        return out

    def imitate(self, name: str, rows: Path, count: int) -> Path:
        """One pass of SFT over a file of so many rows."""
        steps = -(-count // SFT_BATCH)
        sft = ["--config", "sft", "--curriculum.hint", "null"]
        return self.train(name, *sft, "--data", rows, "--batch", SFT_BATCH, "--steps", steps)

    def evaluate(self, name: str, model: object, against: str | None = None) -> Json:
        """The report on the held-out tasks, with a paired comparison `against` an earlier evaluation."""
        out = self.folder / f"{name}-heldout"
        if not (out / "report.json").exists():
            shutil.rmtree(out, ignore_errors=True)  # of an evaluation that was stopped
            baseline = ["--against", self.folder / f"{against}-heldout"] if against else []
            run_agentrl(
                "eval", *self.flags, "--model", model, "--data", self.benchmark.held_out, *baseline, "--out", out
            )
        return json.loads((out / "report.json").read_text())
