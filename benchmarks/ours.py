"""agentrl's side of the benchmark. The tool tasks go through `agentrl train` itself, records included."""

import asyncio
import contextlib
import dataclasses
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from arithmetic import needed_flops
from workload import (
    GROUP,
    RECIPE,
    SETTINGS,
    WORKLOAD_FLAGS,
    alternating_advantages,
    one_turn_episode,
    print_result,
    random_prompts,
)

from agentrl import cli
from agentrl.algorithms.losses import make_loss
from agentrl.algorithms.trainer import Trainer
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.engine import LocalEngine
from agentrl.episode import Episode, Json
from agentrl.model.policy import Policy
from agentrl.model.tree.trie import Tree
from agentrl.runs.episodes import read_stored
from agentrl.runs.records import episode_file, read_metrics

TEMPERATURE = SETTINGS.rollout.temperature
SCHEDULE_STEPS = 9  # the length of the learning rate's schedule, which does not affect the time


def warm_start(workload: str, model: str, out: str) -> None:
    """Runs the warm start, and merges it into a plain model in OUT/model, which all contenders load.

    It is stored in bf16, as models are published.
    """
    _train(*WORKLOAD_FLAGS[workload], f"--model={model}", "--steps=0", f"--out={out}/warm")
    adapter = f"{out}/warm/model"
    merged = Path(out, "model")
    Policy(adapter, SETTINGS.lora, SETTINGS.compute).save_merged(merged, torch.bfloat16)
    transformers.AutoTokenizer.from_pretrained(adapter).save_pretrained(merged)
    print("{}")  # a result without figures


def tool_tasks(workload: str, model: str, batch: int, steps: int) -> None:
    """Times RL steps of `batch` tasks each, with one optimizer step each at a constant learning rate."""
    model_config = transformers.AutoConfig.from_pretrained(model)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch)
        _train(
            *WORKLOAD_FLAGS[workload],
            f"--model={model}",
            f"--batch={batch}",
            f"--group={GROUP}",
            f"--steps={steps}",
            f"--out={run}",
            "--warm_start.steps=0",
            "--optim.minibatch=0",
            "--optim.warmup=0",
            "--optim.final_lr_ratio=1",
        )
        results = [_step_figures(run, metrics, model_config) for metrics in read_metrics(run)]
    print_result(results)


def token_tasks(model: str, prompt_count: int, prompt_tokens: int, reply_tokens: int) -> None:
    """Times one step on random prompts of one length, with one reply of one length to each."""
    policy = Policy(model, SETTINGS.lora, SETTINGS.compute)
    policy.halve_frozen_weights()
    engine = LocalEngine(SETTINGS.local)
    prompts = random_prompts(prompt_count, prompt_tokens, policy.config.vocab_size)
    optim = dataclasses.replace(SETTINGS.optim, minibatch=0)
    trainer = Trainer(policy, make_loss(SETTINGS.loss), SETTINGS.loss, optim, SCHEDULE_STEPS, TEMPERATURE)

    async def sample() -> list[Episode]:
        await engine.update_weights(policy, 0)
        requests = []
        for seed, prompt in enumerate(prompts):
            params = SamplingParams(TEMPERATURE, reply_tokens, stop_ids=frozenset(), seed=seed)
            requests.append(engine.generate(prompt, params))
        return [one_turn_episode(turn) for turn in await asyncio.gather(*requests)]

    start = time.perf_counter()
    episodes = asyncio.run(sample())
    engine.idle()
    seconds_sampling = time.perf_counter() - start
    metrics = trainer.update([episodes], [alternating_advantages(len(episodes))], 1).metrics
    seconds = time.perf_counter() - start

    figures = {
        "seconds": seconds,
        "seconds_sampling": seconds_sampling,
        "tokens_sampled": len(prompts) * reply_tokens,
        "tokens_distinct": _distinct_tokens(episodes),
        "tokens_updated": metrics["tokens_computed"],
        "operations": _operations(policy.config, sampled=episodes, trained=episodes),
    }
    print_result([figures])


def _train(*flags: str) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # stdout is for the result
        fixed = [*RECIPE, "--eval.every=0", "--checkpoint.every=0", "--compute.device=cpu"]
        status = cli.main(["train", *fixed, *flags])
    assert status == 0


def _step_figures(run: Path, metrics: Json, model_config: Any) -> Json:
    """The time and the work of one step, from its line of metrics.jsonl and its stored episodes."""
    records = list(read_stored(episode_file(run, "train", metrics["step"])))
    episodes = [record.episode for record in records]

    # A group whose advantages are all 0 is left out of the update.
    trained_groups = {record.line["group"] for record in records if record.line["advantage"]}
    trained = [record.episode for record in records if record.line["group"] in trained_groups]
    return {
        "seconds": metrics["seconds"],
        "seconds_sampling": metrics["seconds_sampling"],
        "tokens_sampled": metrics["tokens_sampled"],
        "reward": metrics["reward"],
        "turns": metrics["turns"],
        "calls": sum(len(episode.calls) for episode in episodes),
        "prompt_tokens": sum(len(episode.turns[0].prompt_ids) for episode in episodes),
        "tokens_distinct": _distinct_tokens(episodes),
        "tokens_updated": metrics["tokens_computed"],
        "operations": _operations(model_config, sampled=episodes, trained=trained),
    }


def _distinct_tokens(episodes: Sequence[Episode]) -> int:
    """The tokens that the model reads, with a shared prefix counted once. An episode's last token is never read."""
    return len(Tree.of([episode.ids[:-1] for episode in episodes]))


def _operations(model_config: Any, sampled: Sequence[Episode], trained: Sequence[Episode]) -> float:
    """The floating-point operations that a step can't do without."""
    return needed_flops(model_config, sampled, "sample") + needed_flops(
        model_config, trained, "update", SETTINGS.lora.rank
    )
