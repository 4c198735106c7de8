"""RL against its two controls on the `support` environment: SFT on the demonstrations, and rejection sampling.

Each method keeps the model that does best on the tuning tasks, and only that one sees the held-out tasks.
docs/reference/results.md has the method. Run it again to go on: what is done is not repeated. Other flags are settings
for every run.
"""

import argparse
import itertools
import json
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import fixed_policies
from objectives import run_agentrl

from agentrl import Episode
from agentrl.algorithms.imitation import Ranking
from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.data.native import call_to_json, task_to_row
from agentrl.report.replay.export_data import training_groups
from agentrl.rollout.rewards.terms import solves
from agentrl.runs.records import read_metrics
from agentrl.training.setup.tasks import load_tasks

NAMES = {"sft": "SFT on 32 demonstrations", "rejection": "Rejection sampling", "rl": "RL"}
COLOURS = {"sft": "#999999", "rejection": "#d55e00", "rl": "#0072b2"}
SUPERVISED = (
    "--loss.name sft --loss.advantage null --loss.max_surprise null --loss.average tokens --curriculum.max_group null "
    "--warm_start.steps 0 --optim.minibatch 0 --optim.warmup 2"
)
LONGER_SFT = 5 / 3  # times the warm start's steps
REJECTION_ROUNDS = 2  # the second samples from the model of the first
REJECTION_LR = 7e-4


@dataclass(frozen=True)
class Outcome:
    """What one method did with one seed."""

    model: Path
    curve: dict[int, float]  # success on the tuning tasks, by the rollouts sampled so far


@dataclass(frozen=True)
class Trial:
    """The runs of one seed."""

    folder: Path
    flags: Sequence[str]

    @property
    def config(self) -> Config:
        return parse_config(self.flags)

    def train(self, name: str, *flags: object) -> Path:
        run_agentrl("train", *self.flags, *flags, "--out", self.folder / name, "--resume")
        return self.folder / name

    def warm_start(self) -> Path:
        return self.train("warm-start", "--steps", 0)

    def go_on(self, name: str, *flags: object) -> Path:
        """A run that resumes from a copy of the warm start, which all methods share."""
        if not (self.folder / name).exists():
            shutil.copytree(self.warm_start(), self.folder / name)
        return self.train(name, *flags)

    def evaluate(self, name: str, model: Path, *flags: object) -> Path:
        out = self.folder / name
        if not (out / "report.json").exists():
            run_agentrl("eval", *self.flags, "--model", model, *flags, "--out", out)
        return out

    def held_out_success(self, method: str, model: Path, limit: int) -> float:
        out = self.evaluate(f"{method}-heldout", model, "--data", "heldout", "--eval.limit", limit)
        return json.loads((out / "report.json").read_text())["accuracy"]


def tuning_successes(run: Path) -> dict[int, float]:
    return {line["step"]: line["accuracy"] for line in read_metrics(run) if line["phase"] == "eval"}


def rollouts_by_step(run: Path) -> list[int]:
    """The rollouts sampled so far, from step 0 on."""
    rollouts = [line["episodes"] for line in read_metrics(run) if line["phase"] == "train"]
    return [0, *itertools.accumulate(rollouts)]


def run_rl(trial: Trial) -> Outcome:
    run = trial.go_on("rl")
    sampled = rollouts_by_step(run)
    return Outcome(run / "best", {sampled[step]: success for step, success in tuning_successes(run).items()})


def run_sft(trial: Trial) -> Outcome:
    """The better of RL's own warm start and a longer one."""
    steps = math.ceil(LONGER_SFT * trial.config.warm_start.num_steps)
    runs = [trial.warm_start(), trial.go_on("sft", "--steps", 0, "--warm_start.steps", steps)]
    best = max(runs, key=lambda run: tuning_successes(run)[0])
    return Outcome(
        best / "best", dict.fromkeys([0, rollouts_by_step(trial.folder / "rl")[-1]], tuning_successes(best)[0])
    )


def as_demonstration(episode: Episode) -> dict[str, Any]:
    calls = [call_to_json(call) for call in episode.calls]
    return task_to_row(episode.task) | {"calls": calls, "notes": [reply.content for reply in episode.replies]}


def successes_in(sampled: Path, max_surprise: float | None) -> list[dict[str, Any]]:
    """Each task's best success, chosen as RL does, among those in the demonstrations' form of one call a reply."""
    rows = []
    for group in training_groups(sampled, None):
        episodes = [episode for episode in group.episodes if has_one_call_a_reply(episode)]
        ranking = Ranking([episodes], solves, max_surprise)
        if episodes and not ranking.lacks_success(episodes):
            rows.append(as_demonstration(ranking.best(episodes)))
    return rows


def has_one_call_a_reply(episode: Episode) -> bool:
    return all(len(reply.calls) == 1 and not reply.calls[0].error for reply in episode.replies)


def write_rows(path: Path, rows: Sequence[dict[str, Any]]) -> Path:
    numbered = [row | {"id": str(number)} for number, row in enumerate(rows)]
    path.write_text("".join(json.dumps(row) + "\n" for row in numbered))
    return path


def run_rejection(trial: Trial) -> Outcome:
    """From RL's warm start, on RL's tasks, with its rollouts shared out evenly and rounded up.

    Each round takes one pass over the successes that it found and the demonstrations.
    """
    config = trial.config
    tasks = [group.episodes[0].task for group in training_groups(trial.folder / "rl", None)]
    samples = math.ceil(rollouts_by_step(trial.folder / "rl")[-1] / len(tasks))
    demonstrations = [task_to_row(task) for task in load_tasks("support", "demonstrations", "")]

    run = trial.warm_start()
    curve = {0: tuning_successes(run)[0]}
    for number in range(1, REJECTION_ROUNDS + 1):
        name = f"rejection-{number}"
        prompts = [task_to_row(task) for task in tasks[number - 1 :: REJECTION_ROUNDS]]
        sampling = ["--data", write_rows(trial.folder / f"{name}-tasks.jsonl", prompts), "--eval.limit", len(prompts)]
        sampled = trial.evaluate(f"{name}-samples", run / "best", *sampling, "--samples", samples)
        rows = demonstrations + successes_in(sampled, config.loss.max_surprise)

        steps = math.ceil(len(rows) / config.warm_start.batch)
        data = ["--data", write_rows(trial.folder / f"{name}.jsonl", rows), "--batch", config.warm_start.batch]
        schedule = ["--steps", steps, "--eval.every", steps, "--optim.lr", REJECTION_LR]
        run = trial.train(name, *SUPERVISED.split(), *data, *schedule, "--model", run / "best")
        curve[max(curve) + len(prompts) * samples] = max(tuning_successes(run).values())
    return Outcome(run / "best", curve)


METHODS = {"rl": run_rl, "sft": run_sft, "rejection": run_rejection}  # RL first, since it decides the others' budget


def save_plot(outcomes: dict[str, list[Outcome]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, by_seed in outcomes.items():
        for index, outcome in enumerate(by_seed):
            label = NAMES[method] if index == 0 else None
            axes.plot(list(outcome.curve), list(outcome.curve.values()), "o-", color=COLOURS[method], label=label)
    axes.set(title="Success on the tuning tasks, a line for each seed", xlabel="Rollouts sampled", ylim=(0, 1))
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--held-out", type=int, default=200, help="the number of held-out tasks")
    args, settings = parser.parse_known_args()

    outcomes: dict[str, list[Outcome]] = {method: [] for method in METHODS}
    held_out: dict[str, list[float]] = {method: [] for method in METHODS}
    for seed in args.seeds:
        trial = Trial(args.out / f"seed-{seed}", ["--config", "support", *settings, "--seed", str(seed)])
        for method, run_method in METHODS.items():
            outcome = run_method(trial)
            outcomes[method].append(outcome)
            held_out[method].append(trial.held_out_success(method, outcome.model, args.held_out))
            print(f"seed {seed}  {NAMES[method]}  {held_out[method][-1]:.3f}", flush=True)

    save_plot(outcomes, args.out / "learning.png")
    means = {method: fmean(successes) for method, successes in held_out.items()}
    print(json.dumps(means | {"by_seed": held_out, "fixed_policies": fixed_policies.successes()}))


if __name__ == "__main__":
    main()
