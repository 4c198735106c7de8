"""One set of defaults on six tasks: held-out success at the start, after RL, and after rejection sampling.

The last line is JSON. docs/reference/results.md has the method. Run it again to go on: what is done is not repeated.
Other flags are settings for every run.
"""

import argparse
import asyncio
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from trials import COLOURS, Benchmark, Trial, train_steps

from agentrl.cli.process import prepare_process
from agentrl.config.config import Config
from agentrl.config.parsing import parse_config
from agentrl.episode import Groups, Json, Task
from agentrl.report.replay.export_data import StoredGroup, training_groups, write_sft
from agentrl.rollout.rewards.terms import solves
from agentrl.rollout.sources import Aid
from agentrl.runs.episodes import encode
from agentrl.system.files.atomic import write_lines
from agentrl.training.curriculum import hint_of
from agentrl.training.evaluation.evaluate import EPISODES_FILE
from agentrl.training.setup.sampling import open_inference

METHODS = ("rl", "rejection")  # RL first, since it decides the other's tasks and rollouts
LABELS = {"start": "At the start", "rejection": "After rejection sampling", "rl": "After RL"}
REJECTION_ROUNDS = 2  # the second samples from the model of the first
SUPPORT_HINT = (
    "Find the order number with list_orders, and read it with get_order. "
    "Then call the one action that the policy gives for that record. Do not reply in words."
)

# They were fixed before any was run as part of this suite. Two have fewer steps, to fit in an hour on 2 cores.
TASKS = {
    "tools": Benchmark("tools"),
    "support": Benchmark("support", hint=SUPPORT_HINT),
    "sql": Benchmark("sql"),
    "workspace": Benchmark("workspace"),
    "gsm8k": Benchmark("gsm8k", "hf:openai/gsm8k:main@train", "hf:openai/gsm8k:main@test", limit=300, steps=12),
    "reasoning": Benchmark("reasoning", steps=12),
}


def run_rl(trial: Trial) -> Json:
    run = trial.train("rl")
    steps = train_steps(run)
    report = trial.evaluate("rl", run / "model", against="start")
    return {
        "rl": report["accuracy"],
        "rl_against_start": report["against"]["accuracy"],
        "rl_rollouts": sum(step["episodes"] + step["dropped"] for step in steps),
        "rl_minutes": round(sum(step["seconds"] for step in steps) / 60, 1),
    }


async def sample_evenly(config: Config, tasks: Sequence[Task], rollouts: int, seed: str) -> Groups:
    """So many `rollouts` of each task. As in RL, a task gets its hint once the first `config.group` have failed."""
    async with open_inference(config, tasks) as inference:
        runner, engine = inference.runner, inference.engine
        first = await runner.sample(engine, tasks, min(config.group, rollouts), seed)
        aids = {
            slot: Aid(hint=None if any(map(solves, group)) else hint_of(tasks[slot], config))
            for slot, group in enumerate(first)
        }
        members = range(config.group, rollouts)
        later = await runner.play_groups(engine, dict(enumerate(tasks)), members, seed, greedy=False, aids=aids)
        return [[*early, *late] for early, late in zip(first, runner.without_failures(later), strict=True)]


def run_rejection(trial: Trial) -> Json:
    """On RL's tasks, with its rollouts shared out evenly and rounded up.

    Each round trains the start model anew, for one pass over the best success of each task so far.
    """
    rl_groups = list(training_groups(trial.folder / "rl", None))
    tasks = [group.episodes[0].task for group in rl_groups]
    rollouts = math.ceil(sum(len(group.episodes) for group in rl_groups) / len(tasks))

    model = trial.model
    groups: list[StoredGroup] = []
    for number in range(REJECTION_ROUNDS):
        name = f"rejection-{number + 1}"
        samples = trial.folder / f"{name}-samples"
        if not (samples / EPISODES_FILE).exists():
            config = parse_config([*trial.flags, "--model", model])
            own_tasks = tasks[number::REJECTION_ROUNDS]
            sampled = asyncio.run(sample_evenly(config, own_tasks, rollouts, f"{config.seed}/{name}"))
            samples.mkdir(exist_ok=True)
            write_lines(samples / EPISODES_FILE, encode(sampled, None, name))
        groups += training_groups(samples, None)

        if solved := [group for group in groups if any(map(solves, group.episodes))]:
            rows = trial.folder / f"{name}.jsonl"
            model = str(trial.imitate(name, rows, write_sft(solved, rows, min_reward=None)) / "model")

    report = trial.evaluate("rejection", model, against="rl")
    return {
        "rejection": report["accuracy"],
        "rejection_against_rl": report["against"]["accuracy"],
        "rejection_rollouts": sum(len(group.episodes) for group in groups),
    }


def run_trial(trial: Trial, methods: Sequence[str], warm_start: int) -> Json:
    trial.claim_folder(*(["--warm-start", warm_start] if warm_start else []))
    if warm_start:
        run = trial.train("warm-start", "--steps", 0, "--warm_start.steps", warm_start)
        trial = replace(trial, model=str(run / "model"))
    figures = {"start": trial.evaluate("start", trial.model)["accuracy"]} | run_rl(trial)
    return figures | (run_rejection(trial) if "rejection" in methods else {})


def save_plot(tasks: Mapping[str, Json], methods: Sequence[str], path: Path) -> None:
    """A bar for each method on each task."""
    from matplotlib.figure import Figure

    figure = Figure((7, 3.2), layout="constrained")
    axes = figure.subplots()
    keys = ["start", *methods[::-1]]
    width = 0.8 / len(keys)
    for index, key in enumerate(keys):
        places = [place + (index + 0.5) * width - 0.4 for place in range(len(tasks))]
        bars = axes.bar(
            places,
            [task[key] for task in tasks.values()],
            width,
            color=COLOURS.get(key, COLOURS["control"]),
            label=LABELS[key],
        )
        axes.bar_label(bars, fmt="%.3f", fontsize=8)
    axes.set_xticks(range(len(tasks)), list(tasks))
    axes.set(ylabel="Success on held-out tasks", ylim=(0, 1.08))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(keys))
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--task", action="append", choices=TASKS, help="run only this one; by default, all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--model", default=Config.model)
    parser.add_argument("--warm-start", type=int, default=0, help="supervised steps that make each task's start model")
    parser.add_argument("--no-control", action="store_true", help="leave rejection sampling out")
    parser.add_argument("--gsm8k", type=Path, help="a folder with train.jsonl and test.jsonl; by default, the hub")
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    args, settings = parser.parse_known_args()

    benchmarks = dict(TASKS)
    if args.gsm8k:
        train, test = (str(args.gsm8k.resolve() / f"{split}.jsonl") for split in ("train", "test"))
        benchmarks["gsm8k"] = replace(TASKS["gsm8k"], train=train, held_out=test)
    methods = METHODS[:1] if args.no_control else METHODS

    tasks: dict[str, Json] = {}
    for name in args.task or TASKS:
        by_seed = {}
        for seed in args.seeds:
            trial = Trial(benchmarks[name], args.out / f"{name}-{seed}", [*settings, "--seed", str(seed)], args.model)
            by_seed[seed] = run_trial(trial, methods, args.warm_start)
            successes = "  ".join(f"{key} {by_seed[seed][key]:.3f}" for key in ("start", *methods))
            print(f"{name}, seed {seed}:  {successes}", flush=True)
        means = {key: fmean(figures[key] for figures in by_seed.values()) for key in ("start", *methods)}
        tasks[name] = means | {"by_seed": by_seed}
    save_plot(tasks, methods, args.out / "learning.png")
    print(json.dumps({"tasks": tasks, "mean_gain": fmean(task["rl"] - task["start"] for task in tasks.values())}))


if __name__ == "__main__":
    prepare_process()
    main()
