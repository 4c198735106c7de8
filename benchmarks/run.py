"""agentrl against TRL and plain transformers on a CPU. The last line is JSON. docs/reference/speed.md has the method.

Each measurement runs in a process of its own, with the same threads and allocator settings. That process is this
script again: `run.py MODULE.FUNCTION ARGUMENTS` calls a function of this folder with a JSON list of arguments.
"""

import asyncio
import functools
import importlib
import json
import subprocess
import sys
import tempfile
from statistics import fmean
from typing import NamedTuple

from agentrl.cli.process import prepare_process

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


MODEL = "ibm-granite/granite-4.0-350m"
GROUP = 8
TOOLS = Contest("tools", 6, 1, (TrlSetting(1, False), TrlSetting(4, True)), 1, 4)
AGENT = Contest("agent", 2, 1, (TrlSetting(1, False), TrlSetting(2, True)), 1, 2)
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
    command = [sys.executable, __file__, function, json.dumps(arguments)]
    return subprocess.run(command, capture_output=True, text=True)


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


def fastest_trl_precision(contest: Contest, model: str) -> str:
    """Without instructions for it, bf16 is many times slower than fp32, and is not tried."""
    if not measure("this processor", "run.processor")["has_bf16"]:
        return "fp32"
    trials = {precision: try_trl(contest, model, contest.trials[0], precision) for precision in ("bf16", "fp32")}
    seconds = {precision: figures["seconds"] for precision, figures in trials.items() if figures}
    return min(seconds, key=seconds.__getitem__)


def fastest_trl_setting(contest: Contest, model: str, precision: str) -> TrlSetting:
    """Sampling and the update have a setting each, so each is chosen by the time of its own phase in a trial."""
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


def measure_agentrl_and_trl(contest: Contest, model: str, precision: str) -> tuple[Figures, Figures]:
    """agentrl is over in a minute, and a shared machine's speed drifts. So it runs before and after TRL."""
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


def speedups(key: str, ours: Figures, baseline: Figures, rate: float) -> Figures:
    """The speedup, and its bound: that of a step which does only the needed arithmetic, at the machine's `rate`."""
    least_seconds = ours["operations"] / rate
    return {key: baseline["seconds"] / ours["seconds"], f"{key}_bound": baseline["seconds"] / least_seconds}


def differences(ours: Figures, trl: Figures) -> list[str]:
    """The measures of work in which the two are too far apart for their times to be compared."""
    return [name for name, tolerance in WORK_TOLERANCES.items() if abs(ours[name] / trl[name] - 1) > tolerance]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        precision = fastest_trl_precision(TOOLS, MODEL)
        ours, trl = measure_agentrl_and_trl(TOOLS, MODEL, precision)
        agent, trl_agent = measure_agentrl_and_trl(AGENT, warm_start(AGENT, scratch), precision)
        operations = measure("operations of a sampling pass", "operations.main", MODEL)

        lengths = (UNSHARED_PROMPT_TOKENS, UNSHARED_REPLY_TOKENS)
        ours_unshared = measure("nothing shared: agentrl", "ours.token_tasks", MODEL, UNSHARED_PROMPTS, 1, *lengths)
        plain_unshared = measure(
            "nothing shared: padded", "plain.token_tasks", MODEL, UNSHARED_PROMPTS, *lengths, precision
        )

        large_batch = measure("10 times the batch", "ours.tool_tasks", TOOLS.workload, MODEL, 10 * TOOLS.tasks, 1)
        # One prompt with 4 replies. The last two numbers are the tokens of the prompt and of a reply.
        short_episodes = measure("episodes of 320 tokens", "ours.token_tasks", MODEL, 1, 4, 260, 60)
        long_episodes = measure("episodes of 3,200 tokens", "ours.token_tasks", MODEL, 1, 4, 2600, 600)
        loop = measure("rollout loop", "run.rollout_loop", MODEL)

    def matmul_share(figures: Figures) -> float:
        """The share of the machine's matrix throughput that went into needed operations."""
        return figures["operations"] / figures["seconds"] / ours["rate"]

    ratios = {
        **speedups("speedup", ours, trl, ours["rate"]),
        **speedups("speedup_agent", agent, trl_agent, ours["rate"]),
        **speedups("speedup_unshared", ours_unshared, plain_unshared, ours["rate"]),
        "memory_ratio": ours["peak_gb"] / trl["peak_gb"],
        "memory_ratio_agent": agent["peak_gb"] / trl_agent["peak_gb"],
        "matmul_share": matmul_share(ours),
        "matmul_share_agent": matmul_share(agent),
        "matmul_share_batch": matmul_share(large_batch),
        "matmul_share_short": matmul_share(short_episodes),
        "matmul_share_long": matmul_share(long_episodes),
        "cpu_ms_per_turn": loop["cpu_ms_per_turn"],
    }
    ratios |= {name: value for name, value in operations.items() if name.startswith("ops_per_pass")}
    differing = differences(ours, trl) + [f"the agent's {name}" for name in differences(agent, trl_agent)]

    summary = {name: round(value, 3) for name, value in ratios.items()}
    summary["like_work"] = not differing
    print(json.dumps(summary))
    if differing:
        sys.exit(f"agentrl and TRL did not do like work: they differ in {', '.join(differing)}")
    if agent["turns"] < MIN_AGENT_TURNS:
        sys.exit(f"the agent's episodes had {agent['turns']:.1f} turns, and its workload needs {MIN_AGENT_TURNS}")
    if agent["prompt_tokens"] < MIN_AGENT_PROMPT_TOKENS * AGENT.tasks * GROUP:
        sys.exit(f"the agent's prompts had under {MIN_AGENT_PROMPT_TOKENS} tokens")


def processor() -> None:
    from agentrl.model.cpu import bf16  # late, since it imports torch

    print(json.dumps({"has_bf16": bf16.is_fast()}))


def matrix_throughput() -> None:
    """In the precision of agentrl's products."""
    import torch
    from arithmetic import throughput

    from agentrl.model.cpu import bf16

    print(json.dumps({"rate": throughput(dtype=torch.bfloat16 if bf16.is_fast() else torch.float32)}))


def rollout_loop(model: str) -> None:
    import rollouts  # late, since it imports torch

    print(json.dumps(asyncio.run(rollouts.measure(model))))


def call_function(qualified_name: str, arguments: str) -> None:
    """The other end of `run_process`."""
    module, name = qualified_name.split(".")
    function = getattr(importlib.import_module(module), name)
    function(*json.loads(arguments))


if __name__ == "__main__":
    prepare_process()  # before torch is imported, and for every contender
    if len(sys.argv) > 1:
        call_function(sys.argv[1], sys.argv[2])
    else:
        main()
