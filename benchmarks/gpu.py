"""An update on the token tree against padded and packed transformers, on a random model of Qwen3-0.6B's shape.

It downloads nothing. With --tiny it runs on a CPU, which checks the script and measures nothing of note.
"""

import argparse
import dataclasses
import functools
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from arithmetic import needed_flops, throughput
from plain import TEMPERATURE, padded_loss

from agentrl.algorithms.losses import LossInputs
from agentrl.algorithms.trainer import Trainer
from agentrl.config.settings import ComputeSettings, LoraSettings, LossSettings, OptimSettings
from agentrl.episode import Episode, Json, StopReason, Task, Turn
from agentrl.model.policy import Policy

QWEN3 = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128, "vocab_size": 151936}
TINY = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 300}
WAYS = ("tree", "padded", "packed")
BUDGET = 8192  # tokens in a micro-batch, for all three

TASKS = 16
GROUP_SIZE = 8
SYSTEM_PROMPT_TOKENS = 1024
TASK_TOKENS = 64
CALL_TOKENS = 24  # with which all of a group's replies start

# Makes one update from episodes and their advantages, and returns the gradient's norm.
Update = Callable[[Sequence[Episode], Sequence[float]], float]


@dataclasses.dataclass(frozen=True)
class Measurement:
    """How one way of updating did on one batch."""

    way: str
    shared: bool  # whether the batch's episodes share prefixes
    seconds: float
    grad_norm: float
    peak_gb: float | None
    tokens_per_second: float
    share_of_peak: float  # of the device's matrix throughput


def random_episodes(vocab_size: int, tasks: int, shared: bool) -> list[Episode]:
    """Groups of episodes under one system prompt, or episodes of the same lengths that share nothing."""
    rng = random.Random(0)

    def tokens(count: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(vocab_size), k=count))

    episodes = []
    system_prompt = tokens(SYSTEM_PROMPT_TOKENS)
    for _ in range(tasks):
        prompt = system_prompt + tokens(TASK_TOKENS)
        call = tokens(CALL_TOKENS)
        for _ in range(GROUP_SIZE):
            if not shared:
                prompt = tokens(len(prompt))
                call = tokens(CALL_TOKENS)
            output = call + tokens(rng.randint(40, 160))
            turn = Turn(prompt, output, (0.0,) * len(output), "stop", 0)
            episodes.append(Episode(Task("", ()), (), (turn,), StopReason.DONE))
    return episodes


def packed_loss(model: Any, episodes: Sequence[Episode], advantages: Sequence[float]) -> torch.Tensor:
    """The summed policy-gradient loss, with the rows end to end. transformers tells them apart by their positions."""
    ids: list[int] = []
    position_ids: list[int] = []
    predicting: list[int] = []  # the places in `ids` whose logits are needed
    targets: list[int] = []
    token_advantages: list[float] = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        positions = episode.positions
        episode_ids = episode.ids
        predicting += [len(ids) + position - 1 for position in positions]
        targets += [episode_ids[position] for position in positions]
        token_advantages += [advantage] * len(positions)
        ids += episode_ids[:-1]
        position_ids += range(len(episode_ids) - 1)

    tensor = functools.partial(torch.tensor, device=model.device)
    output = model(
        input_ids=tensor([ids]), position_ids=tensor([position_ids]), logits_to_keep=tensor(predicting), use_cache=False
    )
    logprobs = (output.logits[0].float() / TEMPERATURE).log_softmax(-1)  # [targets, vocab]
    logprobs = logprobs.gather(-1, tensor(targets)[:, None])[:, 0]  # [targets]
    return -(logprobs * tensor(token_advantages)).sum()


def transformers_update(folder: str, device: str, attention: str, summed_loss: Callable[..., torch.Tensor]) -> Update:
    """An update in plain transformers, which computes every row in full."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation=attention).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def update(episodes: Sequence[Episode], advantages: Sequence[float]) -> float:
        rows_per_pass = BUDGET // max(len(episode.ids) for episode in episodes)
        sampled_tokens = sum(len(episode.positions) for episode in episodes)
        for start in range(0, len(episodes), rows_per_pass):
            rows = slice(start, start + rows_per_pass)
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = summed_loss(model, episodes[rows], advantages[rows]) / sampled_tokens
            loss.backward()

        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.step()
        optimizer.zero_grad()
        return grad_norm

    return update


def tree_update(folder: str, device: str) -> Update:
    """The same update by agentrl's trainer."""

    def loss(inputs: LossInputs) -> tuple[torch.Tensor, Json]:
        return -inputs.advantages * inputs.logprobs, {}

    policy = Policy(folder, LoraSettings(rank=0), ComputeSettings(device=device, micro_batch_tokens=BUDGET))
    trainer = Trainer(policy, loss, LossSettings(), OptimSettings(lr=0.0, target_kl=None, minibatch=0), 9, TEMPERATURE)

    def update(episodes: Sequence[Episode], advantages: Sequence[float]) -> float:
        return trainer.update([episodes], [advantages], 1).metrics["grad_norm"]

    return update


def make_update(way: str, folder: str, device: str) -> Update:
    if way == "tree":
        return tree_update(folder, device)
    if way == "padded":
        return transformers_update(folder, device, "sdpa", padded_loss)
    attention = "flex_attention" if device == "cuda" else "sdpa"
    return transformers_update(folder, device, attention, packed_loss)


def measure(way: str, folder: str, config: Any, device: str, tiny: bool, matmul_rate: float) -> list[Measurement]:
    """Time one way on a batch with shared prefixes and on one without, and print each result."""
    cuda = device == "cuda"
    update = make_update(way, folder, device)

    measurements = []
    for shared in (True, False):
        episodes = random_episodes(config.vocab_size, TASKS, shared)
        if tiny:
            episodes = episodes[:2]
        advantages = [(-1.0) ** index for index in range(len(episodes))]

        times = []
        for _ in range(4 if cuda else 1):  # the first compiles
            if cuda:
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
            grad_norm = update(episodes, advantages)
            if cuda:
                torch.cuda.synchronize()
            times.append(time.perf_counter() - start)

        seconds = min(times)
        measurement = Measurement(
            way=way,
            shared=shared,
            seconds=seconds,
            grad_norm=grad_norm,
            peak_gb=torch.cuda.max_memory_allocated() / 1e9 if cuda else None,
            tokens_per_second=sum(len(episode.ids) for episode in episodes) / seconds,
            share_of_peak=needed_flops(config, episodes, "update") / seconds / matmul_rate,
        )
        print(json.dumps(dataclasses.asdict(measurement)), flush=True)
        measurements.append(measurement)
    return measurements


def compare(measurements: Sequence[Measurement]) -> dict[str, float]:
    """The tree's speedup over each other way, and the largest relative gap from the padded way's gradient norm."""
    tree = {measurement.shared: measurement for measurement in measurements if measurement.way == "tree"}
    padded = {measurement.shared: measurement for measurement in measurements if measurement.way == "padded"}

    summary = {}
    gaps = []
    for measurement in measurements:
        gaps.append(abs(measurement.grad_norm / padded[measurement.shared].grad_norm - 1))
        if measurement.way != "tree":
            suffix = "" if measurement.shared else "_unshared"
            summary[f"speedup_{measurement.way}{suffix}"] = measurement.seconds / tree[measurement.shared].seconds
    summary["grad_norm_gap"] = max(gaps)
    return summary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()

    cuda = torch.cuda.is_available()
    if not cuda and not options.tiny:
        sys.exit("There is no GPU. To check the script on a CPU, pass --tiny.")

    if cuda:
        device = "cuda"
        matmul_rate = throughput(device, torch.bfloat16, size=8192)
        tolerance = 0.05
    else:
        device = "cpu"
        matmul_rate = throughput(device, torch.float32, size=256, seconds=0.1)
        tolerance = 1e-4

    shape = TINY if options.tiny else QWEN3
    config = transformers.Qwen3Config(**shape, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True)
    measurements = []
    with tempfile.TemporaryDirectory() as folder:
        transformers.Qwen3ForCausalLM(config).save_pretrained(folder)
        for way in WAYS:
            measurements += measure(way, folder, config, device, options.tiny, matmul_rate)

    summary = compare(measurements)
    print(json.dumps(summary | {"matmul_rate": matmul_rate}))
    if summary["grad_norm_gap"] > tolerance:
        sys.exit(1)


if __name__ == "__main__":
    main()
