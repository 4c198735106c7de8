"""The demo against TRL's GRPOTrainer, with the same model, tasks, rewards and wall time: held-out accuracy by minute.

The last line is JSON. docs/reference/results.md has the method. Run it again to go on: a run that is done is not
repeated. Other flags are settings for both sides.
"""

import argparse
import itertools
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from run import fastest_trl_precision, run_process
from trials import COLOURS, Benchmark, Trial, train_steps

from agentrl.config.config import Config
from agentrl.system.files.atomic import write_lines

RATES = (1e-6, 1e-5, 5e-5)  # TRL's default, and two that are usual for LoRA
SHARES = (0.5, 1.0)  # of the time, after which TRL's model is evaluated


class Point(NamedTuple):
    minutes: float  # of steps, without start-up and evaluations
    accuracy: float


def our_curve(trial: Trial) -> list[Point]:
    """After steps 1, 2, 4 and so on, and after the last."""
    run = trial.train("rl", "--checkpoint.every", 1, "--checkpoint.keep", 0)
    minutes = list(itertools.accumulate(step["seconds"] / 60 for step in train_steps(run)))
    early_steps = [2**power for power in range((len(minutes) - 1).bit_length())]
    models = {f"rl-{step}": (step, run / "checkpoints" / f"{step:06d}") for step in early_steps}
    models["rl"] = (len(minutes), run / "model")
    return [
        Point(minutes[step - 1], trial.evaluate(name, model, against="start")["accuracy"])
        for name, (step, model) in models.items()
    ]


def trl_curve(trial: Trial, rate: float, minutes: float) -> list[Point]:
    """TRL may finish the step in which its time runs out."""
    name = f"trl-{rate:g}"
    record = trial.folder / f"{name}.jsonl"
    if not record.exists():
        marks = [share * minutes * 60 for share in SHARES]
        precision = fastest_trl_precision(trial.model)
        arguments = [[*trial.flags, "--model", trial.model], rate, marks, str(trial.folder / name), precision]
        process = run_process("with_trl.against_the_clock", *arguments)
        if process.returncode != 0:
            sys.exit(process.stderr)
        write_lines(record, [json.loads(process.stdout.splitlines()[-1])])
    return [
        Point(saved["minutes"], trial.evaluate(f"{name}-{saved['step']}", saved["model"], against="start")["accuracy"])
        for saved in json.loads(record.read_text())["saved"]
    ]


def save_plot(start: Point, ours: Sequence[Point], by_rate: Mapping[float, Sequence[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(start, *ours, strict=True), "o-", color=COLOURS["rl"], label="agentrl, with its defaults")
    for (rate, curve), style in zip(by_rate.items(), itertools.cycle(("s:", "^--", "v-.")), strict=False):
        axes.plot(*zip(start, *curve, strict=True), style, color=COLOURS["control"], label=f"TRL at a rate of {rate:g}")
    axes.set(xlabel="Minutes of training", ylabel="Accuracy on held-out tasks", ylim=(0, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rates", type=float, nargs="+", default=RATES)
    parser.add_argument("--out", type=Path, default=Path("runs/race"))
    args, settings = parser.parse_known_args()

    folder = args.out.resolve() / f"tools-{args.seed}"
    trial = Trial(Benchmark("tools"), folder, [*settings, "--seed", str(args.seed)], args.model)
    trial.claim_folder()
    start = Point(0.0, trial.evaluate("start", trial.model)["accuracy"])
    ours = our_curve(trial)
    by_rate = {rate: trl_curve(trial, rate, ours[-1].minutes) for rate in args.rates}
    save_plot(start, ours, by_rate, args.out / "race.png")

    best = max(itertools.chain(*by_rate.values()), key=lambda point: (point.accuracy, -point.minutes))
    reached = next((point for point in [start, *ours] if point.accuracy >= best.accuracy), None)
    figures = {"start": start.accuracy, "agentrl": ours, "trl": by_rate, "trl_best": best}
    print(json.dumps(figures | {"share_of_time": reached.minutes / best.minutes if reached else None}))


if __name__ == "__main__":
    main()
