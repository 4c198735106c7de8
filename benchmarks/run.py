"""agentrl against TRL and plain transformers on a CPU. The last line is JSON. docs/reference/speed.md has the method.

Each measurement runs in a process of its own, with the same threads and allocator settings. That process is this
script again: `run.py --call MODULE.FUNCTION ARGUMENTS` calls a function of this folder with a JSON list of arguments.
"""

import argparse
import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from agentrl.cli.process import NO_THREAD_CACHE, prepare_process

Figures = dict[str, float]  # what one measurement printed


class TrlSetting(NamedTuple):
    micro_batch: int  # of the update
    continuous_batching: bool  # while sampling

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch}, continuous {self.continuous_batching}"


class Contest(NamedTuple):
    """A workload, and how much of it each contender gets."""

    workload: str
    tasks: int  # in a step
    steps: int
    trials: tuple[TrlSetting, ...]
    trial_tasks: int  # in a trial's one step
    trial_group: int


class Result(NamedTuple):
    """Of one part of the benchmark."""

    figures: Figures
    faults: Sequence[str] = ()  # why its times can't be compared


MODEL = "ibm-granite/granite-4.0-350m"
GROUP = 8
TOOLS = Contest("tools", 6, 1, (TrlSetting(1, False), TrlSetting(4, True)), 1, 4)
# One episode fills the processor, and already takes 10 GB. Only continuous batching shares the long prompt.
AGENT = Contest("agent", 2, 1, (TrlSetting(1, True),), 1, 2)
MIN_AGENT_TURNS = 4
MIN_AGENT_PROMPT_TOKENS = 1500

# The workload in which no two episodes share a prefix.
UNSHARED_PROMPTS = 48
UNSHARED_PROMPT_TOKENS = 128
UNSHARED_REPLY_TOKENS = 32

# By what share agentrl's work may differ from TRL's, for their times to be comparable.
WORK_TOLERANCES = {"prompt_tokens": 0.0, "tokens_sampled": 0.25, "calls": 0.25}

LABEL_WIDTH = 50
TRIAL_ERROR_CHARS = 200


def run_process(function: str, *arguments: object) -> "subprocess.CompletedProcess[str]":
    command = [sys.executable, __file__, "--call", function, json.dumps(arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | NO_THREAD_CACHE)


def print_row(label: str, text: str) -> None:
    print(label.ljust(LABEL_WIDTH) + text, flush=True)


def report_figures(label: str, stdout: str) -> Figures:
    """Prints and returns the figures in the last line of a measurement's output."""
    figures = json.loads(stdout.splitlines()[-1])
    print_row(label, "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    return figures


def measure(label: str, function: str, *arguments: object) -> Figures:
    """Runs a measurement. If it fails, the benchmark ends."""
    process = run_process(function, *arguments)
    if process.returncode != 0:
        print_row(label, f"failed: {process.stderr}")
        sys.exit(1)
    return report_figures(label, process.stdout)


@functools.cache
def try_trl(contest: Contest, model: str, setting: TrlSetting, precision: str) -> Figures | None:
    """A short run, or None if it fails."""
    label = f"TRL trial, {precision}, {setting}"
    size = (contest.trial_tasks, contest.trial_group, 1)
    process = run_process("with_trl.tool_tasks", contest.workload, model, *size, *setting, precision)
    if process.returncode != 0:
        print_row(label, f"failed: {process.stderr.strip()[-TRIAL_ERROR_CHARS:]}")
        return None
    return report_figures(label, process.stdout)


@functools.cache
def fastest_trl_precision(model: str = MODEL) -> str:
    """Without instructions for it, bf16 is many times slower than fp32, and is not tried."""
    if not measure("this processor", "run.processor")["has_bf16"]:
        return "fp32"
    trials = {precision: try_trl(TOOLS, model, TOOLS.trials[0], precision) for precision in ("bf16", "fp32")}
    seconds = {precision: figures["seconds"] for precision, figures in trials.items() if figures}
    return min(seconds, key=seconds.__getitem__)


def fastest_trl_setting(contest: Contest, model: str, precision: str) -> TrlSetting:
    """Sampling and the update have a setting each, so each is chosen by the time of its own phase in a trial."""
    if len(contest.trials) == 1:
        return contest.trials[0]
    trials = {
        setting: figures for setting in contest.trials if (figures := try_trl(contest, model, setting, precision))
    }
    fastest_update = min(trials, key=lambda setting: trials[setting]["seconds"] - trials[setting]["seconds_sampling"])
    fastest_sampling = min(trials, key=lambda setting: trials[setting]["seconds_sampling"])
    return TrlSetting(fastest_update.micro_batch, fastest_sampling.continuous_batching)


def measure_agentrl(contest: Contest, model: str) -> Figures:
    """agentrl on the workload, and the machine's matrix throughput just afterwards."""
    figures = measure("agentrl", "ours.tool_tasks", contest.workload, model, contest.tasks, contest.steps)
    return figures | measure("matrix throughput", "run.matrix_throughput")


def measure_agentrl_and_trl(contest: Contest, model: str) -> tuple[Figures, Figures]:
    """agentrl is over in a minute, and a shared machine's speed drifts. So it runs before and after TRL."""
    precision = fastest_trl_precision()
    before = measure_agentrl(contest, model)
    setting = fastest_trl_setting(contest, model, precision)
    size = (contest.tasks, GROUP, contest.steps)
    trl = measure(
        f"TRL, {precision}, {setting}", "with_trl.tool_tasks", contest.workload, model, *size, *setting, precision
    )
    after = measure_agentrl(contest, model)
    return {name: fmean([before[name], after[name]]) for name in before}, trl


def warm_start(contest: Contest, scratch: str) -> str:
    """Returns the folder of a model that can play the workload."""
    measure(
        f"warm start: {contest.workload}", "ours.warm_start", contest.workload, MODEL, f"{scratch}/{contest.workload}"
    )
    return f"{scratch}/{contest.workload}/model"


def ratios(suffix: str, ours: Figures, baseline: Figures) -> Figures:
    """The speedup's bound is that of a step which does only the needed arithmetic, at the machine's rate."""
    least_seconds = ours["operations"] / ours["rate"]
    return {
        f"speedup{suffix}": baseline["seconds"] / ours["seconds"],
        f"speedup{suffix}_bound": baseline["seconds"] / least_seconds,
        f"matmul_share{suffix}": least_seconds / ours["seconds"],
        f"memory_ratio{suffix}": ours["peak_gb"] / baseline["peak_gb"],
    }


def differences(contest: Contest, ours: Figures, trl: Figures) -> list[str]:
    """The measures of work in which the two are too far apart for their times to be compared."""
    return [
        f"on the workload {contest.workload}, agentrl and TRL differ in {name}"
        for name, tolerance in WORK_TOLERANCES.items()
        if abs(ours[name] / trl[name] - 1) > tolerance
    ]


def short_part() -> Result:
    ours, trl = measure_agentrl_and_trl(TOOLS, MODEL)
    return Result(ratios("", ours, trl), differences(TOOLS, ours, trl))


def agent_part() -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        ours, trl = measure_agentrl_and_trl(AGENT, warm_start(AGENT, scratch))
    faults = differences(AGENT, ours, trl)
    if ours["turns"] < MIN_AGENT_TURNS:
        faults.append(f"the agent's episodes had {ours['turns']:.1f} turns, and its workload needs {MIN_AGENT_TURNS}")
    if ours["prompt_tokens"] < MIN_AGENT_PROMPT_TOKENS * AGENT.tasks * GROUP:
        faults.append(f"the agent's prompts had under {MIN_AGENT_PROMPT_TOKENS} tokens")
    return Result(ratios("_agent", ours, trl), faults)


def unshared_part() -> Result:
    work = (MODEL, UNSHARED_PROMPTS, UNSHARED_PROMPT_TOKENS, UNSHARED_REPLY_TOKENS)
    ours = measure("nothing shared: agentrl", "ours.token_tasks", *work)
    ours |= measure("matrix throughput", "run.matrix_throughput")
    padded = measure("nothing shared: padded", "plain.token_tasks", *work, fastest_trl_precision())
    return Result(ratios("_unshared", ours, padded))


def operations_part() -> Result:
    counts = measure("operations of a sampling pass", "operations.main", MODEL)
    return Result({name: count for name, count in counts.items() if name.startswith("ops_per_pass")})


PARTS = {"short": short_part, "unshared": unshared_part, "operations": operations_part, "agent": agent_part}


def main(parts: Iterable[str]) -> None:
    results = [PARTS[part]() for part in parts]
    summary = {name: round(value, 3) for result in results for name, value in result.figures.items()}
    faults = [fault for result in results for fault in result.faults]
    print(json.dumps(summary | {"like_work": not faults}))
    if faults:
        sys.exit(f"The times can't be compared: {'; '.join(faults)}")


def processor() -> None:
    from agentrl.model.cpu import bf16  # late, since it imports torch

    print(json.dumps({"has_bf16": bf16.is_fast()}))


def matrix_throughput() -> None:
    """In the precision of agentrl's products."""
    import torch
    from arithmetic import throughput

    from agentrl.model.cpu import bf16

    print(json.dumps({"rate": throughput(dtype=torch.bfloat16 if bf16.is_fast() else torch.float32)}))


def call_function(qualified_name: str, arguments: str) -> None:
    """The other end of `run_process`."""
    module, name = qualified_name.split(".")
    function = getattr(importlib.import_module(module), name)
    function(*json.loads(arguments))


if __name__ == "__main__":
    prepare_process()  # before torch is imported, and for every contender
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", action="append", choices=PARTS, help="run only this part; by default, all")
    parser.add_argument("--call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.call:
        call_function(*options.call)
    else:
        main(options.part or PARTS)
