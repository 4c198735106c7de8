"""CISPO, GRPO and PPO on `tools`, from one warm start and with one rollout budget.

docs/reference/results.md has the method. Run it again to go on: what is done is not repeated.
"""

import argparse
import itertools
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from agentrl.runs.records import read_metrics

RECIPES = {"CISPO": "cispo", "GRPO": "grpo", "PPO": "ppo"}
COLOURS = {"CISPO": "#0072b2", "GRPO": "#d55e00", "PPO": "#009e73"}
BUDGET = "--steps 8 --batch 12 --group 8 --optim.minibatch 4 --loss.beta 0 --warm_start.steps 0 --eval.every 0"


@dataclass(frozen=True)
class TrainingOutcome:
    """What one objective did with one seed."""

    episodes: list[int]  # sampled up to each step
    rewards: list[float]  # each step's mean
    tokens_computed: int  # in all updates
    accuracy: float  # of the final model's held-out answers


Outcomes = dict[str, list[TrainingOutcome]]  # by objective, one for each seed


def run_agentrl(*flags: object) -> None:
    subprocess.run([sys.executable, "-m", "agentrl", *map(str, flags)], check=True, stdout=subprocess.DEVNULL)


def answer_accuracy(model: Path, out: Path) -> float:
    """Evaluates the model on the held-out tasks, unless `out` has the report already."""
    report = out / "report.json"
    if not report.exists():
        run_agentrl("eval", "--model", model, "--data", "heldout", "--out", out)
    return json.loads(report.read_text())["answer_accuracy"]


def train_and_evaluate(folder: Path, recipe: str, seed: int) -> TrainingOutcome:
    run = folder / f"{recipe}-{seed}"
    flags = ["--config", recipe, "--model", folder / "start", "--seed", seed, *BUDGET.split()]
    run_agentrl("train", *flags, "--out", run, "--resume")

    steps = read_metrics(run)
    return TrainingOutcome(
        episodes=list(itertools.accumulate(step["episodes"] for step in steps)),
        rewards=[step["reward"] for step in steps],
        tokens_computed=sum(step["tokens_computed"] for step in steps),
        accuracy=answer_accuracy(run / "model", folder / f"{recipe}-{seed}-eval"),
    )


def plot_rewards(axes: Any, outcomes: Outcomes) -> None:
    for objective, runs in outcomes.items():
        episodes = runs[0].episodes
        rewards_by_step = list(zip(*(run.rewards for run in runs), strict=True))
        means = [fmean(rewards) for rewards in rewards_by_step]
        lows = [min(rewards) for rewards in rewards_by_step]
        highs = [max(rewards) for rewards in rewards_by_step]
        axes.plot(episodes, means, color=COLOURS[objective], label=objective)
        axes.fill_between(episodes, lows, highs, color=COLOURS[objective], alpha=0.15)

    seed_count = len(outcomes["CISPO"])
    axes.set(title=f"Training reward: mean and range of {seed_count} seeds", xlabel="Episodes sampled")
    axes.legend(frameon=False)


def plot_accuracies(axes: Any, outcomes: Outcomes, start_accuracy: float) -> None:
    for position, (objective, runs) in enumerate(outcomes.items()):
        accuracies = [run.accuracy for run in runs]
        axes.plot([position] * len(accuracies), accuracies, "o", color=COLOURS[objective], alpha=0.6)
        axes.hlines(fmean(accuracies), position - 0.25, position + 0.25, color=COLOURS[objective])

    axes.axhline(start_accuracy, color="grey", linestyle="--")
    axes.annotate("the warm start", (0, start_accuracy), (0, 4), textcoords="offset points", ha="left", color="grey")
    axes.set(title="Held-out answer accuracy, by seed", xticks=range(len(outcomes)), xticklabels=list(outcomes))


def save_plot(outcomes: Outcomes, start_accuracy: float, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.6), layout="constrained")
    reward_axes, accuracy_axes = figure.subplots(1, 2, width_ratios=(3, 2))
    plot_rewards(reward_axes, outcomes)
    plot_accuracies(accuracy_axes, outcomes, start_accuracy)
    figure.savefig(path, dpi=110)


def print_summary(outcomes: Outcomes, start_accuracy: float) -> None:
    print(f"warm start {start_accuracy:.3f}")
    for objective, runs in outcomes.items():
        accuracies = [run.accuracy for run in runs]
        by_seed = " ".join(f"{accuracy:.3f}" for accuracy in accuracies)
        deviation = stdev(accuracies) if len(accuracies) > 1 else 0.0
        tokens = fmean(run.tokens_computed for run in runs)
        print(f"{objective} {by_seed} mean {fmean(accuracies):.3f} ± {deviation:.3f} tokens in updates {tokens:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/objectives"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()

    start_model = args.out / "start"
    if not start_model.exists():
        warm_start = ["--config", "smollm2", "--steps", 0, "--eval.every", 0]
        run_agentrl("train", *warm_start, "--out", args.out / "warm", "--resume")
        run_agentrl("export", args.out / "warm", "--model", start_model)

    outcomes: Outcomes = {objective: [] for objective in RECIPES}
    for seed in args.seeds:
        for objective, recipe in RECIPES.items():
            outcomes[objective].append(train_and_evaluate(args.out, recipe, seed))

    start_accuracy = answer_accuracy(start_model, args.out / "start-eval")
    save_plot(outcomes, start_accuracy, args.out / "objectives.png")
    print_summary(outcomes, start_accuracy)


if __name__ == "__main__":
    main()
