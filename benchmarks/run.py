"""agentrl against TRL and plain transformers on a CPU. The last line is JSON. docs/speed.md has the method.

Each measurement runs in a process of its own, with the same threads and allocator settings.
"""

import asyncio
import importlib
import json
import subprocess
import sys
import tempfile
from statistics import fmean
from typing import Any

from agentrl.cli.process import prepare_process

TASKS, STEPS = 6, 3
TRIALS = [(1, False), (4, True), (8, False)]  # TRL's micro-batch, and its continuous batching
UNSHARED = 48, 128, 32  # prompts, their length, and the replies'
LIKE = {"prompt_tokens": 0.0, "tokens_sampled": 0.25, "calls": 0.25}  # by how much the two may differ


def measure(label: str, function: str, *arguments: object, optional: bool = False) -> Any:
    done = subprocess.run([sys.executable, __file__, function, json.dumps(arguments)], capture_output=True, text=True)
    if done.returncode:
        print(f"{label:<44}failed: {done.stderr.strip()[-200:] if optional else done.stderr}", flush=True)
        return None if optional else sys.exit(1)
    result = json.loads(done.stdout.splitlines()[-1])
    print(f"{label:<44}" + "  ".join(f"{key} {value:.4g}" for key, value in result.items()), flush=True)
    return result


def fastest_trl(model: str) -> tuple[int, bool]:
    """Sampling and the update have a setting each, so each is chosen by its own time for the tokens that it had."""
    trials = {
        t: measure(
            f"TRL trial, micro-batch {t[0]}, continuous {t[1]}", "with_trl.tool_tasks", model, 2, 1, *t, optional=True
        )
        for t in TRIALS
    }
    done = {trial: result for trial, result in trials.items() if result}
    micro_batch = min(done, key=lambda trial: done[trial]["seconds"] - done[trial]["seconds_sampling"])[0]
    return micro_batch, min(done, key=lambda trial: done[trial]["seconds_sampling"])[1]


def our_turn(model: str) -> Any:
    """It is over in a minute, and a shared machine's speed drifts. So it runs before, between and after TRL's runs."""
    return measure("agentrl", "ours.tool_tasks", model, TASKS, STEPS) | measure("matrix throughput", "run.rate")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        measure("warm start", "ours.warm_start", scratch)
        model = f"{scratch}/model"
        turns = [our_turn(model)]
        setting = fastest_trl(model)
        turns.append(our_turn(model))
        trl = measure(
            f"TRL, micro-batch {setting[0]}, continuous {setting[1]}",
            "with_trl.tool_tasks",
            model,
            TASKS,
            STEPS,
            *setting,
        )
        turns.append(our_turn(model))
        ours = {key: fmean(turn[key] for turn in turns) for key in turns[0]}
        plain = measure("plain loop", "plain.tool_tasks", model, TASKS)
        prompts, length, new = UNSHARED
        alone = measure("nothing shared: agentrl", "ours.token_tasks", model, prompts, 1, length, new)
        padded = measure("nothing shared: padded", "plain.token_tasks", model, prompts, length, new)
        larger = {
            "batch": measure("10 times the batch", "ours.tool_tasks", model, 10 * TASKS, 1),
            "short": measure("episodes of 320 tokens", "ours.token_tasks", model, 1, 4, 260, 60),
            "long": measure("episodes of 3,200 tokens", "ours.token_tasks", model, 1, 4, 2600, 600),
        }
        loop = measure("rollout loop", "run.loop", model)

    def share(result: Any) -> float:
        return result["operations"] / result["seconds"] / ours["rate"]

    unlike = [key for key, margin in LIKE.items() if abs(ours[key] / trl[key] - 1) > margin]
    summary = {
        "speedup": trl["seconds"] / ours["seconds"],
        "speedup_unshared": padded["seconds"] / alone["seconds"],
        "matmul_share": share(ours),
        "speedup_plain": plain["seconds"] / ours["seconds"],
        "memory_ratio": ours["peak_gb"] / trl["peak_gb"],
        **{f"matmul_share_{name}": share(result) for name, result in larger.items()},
        "cpu_ms_per_turn": loop["cpu_ms_per_turn"],
    }
    print(json.dumps({key: round(value, 3) for key, value in summary.items()} | {"like_work": not unlike}))
    if unlike:
        sys.exit(f"agentrl and TRL did not do like work: they differ in {', '.join(unlike)}")


def rate() -> None:
    print(json.dumps({"rate": importlib.import_module("arithmetic").throughput()}))


def loop(model: str) -> None:
    print(json.dumps(asyncio.run(importlib.import_module("rollouts").measure(model))))


if __name__ == "__main__":
    prepare_process()  # before torch is imported, and for every contender
    if sys.argv[1:]:
        module, name = sys.argv[1].split(".")
        getattr(importlib.import_module(module), name)(*json.loads(sys.argv[2]))
    else:
        main()
