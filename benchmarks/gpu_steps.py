"""A few whole training steps, with a reference and a reward model, on random models of Qwen3-0.6B's shape.

It downloads nothing, and needs no package beyond torch, transformers, peft and what they need. With --tiny it runs on a
CPU, which checks the script and measures nothing of note.
"""

import argparse
import dataclasses
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from gpu import QWEN3, TINY

import agentrl
from agentrl import Environment, Episode, Observation, Reply, Step, Task
from agentrl.config import settings
from agentrl.config.config import Config
from agentrl.training.run import run_training

STEPS = 3
MAX_LOGPROB_GAP = 0.05  # between the sampler and the trainer, on average
TEMPLATE = Path(agentrl.__file__).parent / "chat" / "chatml.jinja"
FIGURES = ("seconds", "seconds_sampling", "tokens_sampled", "logprob_gap_mean", "grad_norm", "kl", "reward/model")


def even_tokens(episode: Episode) -> float:
    """A reward that varies even for a random model."""
    ids = episode.turns[0].output_ids
    return sum(token % 2 == 0 for token in ids) / len(ids)


class Noise(Environment):
    """One reply to a random question, under a long system prompt."""

    rewards = (even_tokens,)

    def load_tasks(self, split: str) -> Iterator[dict[str, Any]]:
        rng = random.Random(split)
        system = {"role": "system", "content": "".join(rng.choices("abcdefgh ", k=1024))}
        for _ in range(64):
            yield {"messages": [system, {"role": "user", "content": "".join(rng.choices("abcdefgh ", k=64))}]}

    def reset(self, task: Task) -> Observation:
        return Observation(task.messages)

    def step(self, reply: Reply) -> Step:
        return Step(done=True)


def byte_tokenizer() -> Any:
    """A token for each byte, and ChatML's two markers."""
    bytes_only = tokenizers.ByteLevelBPETokenizer()
    bytes_only.train_from_iterator([], show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    backend = tokenizers.Tokenizer.from_str(bytes_only.to_str())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", pad_token="<|im_end|>", chat_template=TEMPLATE.read_text()
    )


def save_models(folder: Path, shape: dict[str, int]) -> None:
    tokenizer = byte_tokenizer()
    config = transformers.Qwen3Config(
        **shape, num_attention_heads=16, num_key_value_heads=8, tie_word_embeddings=True, num_labels=1
    )
    config.pad_token_id = tokenizer.pad_token_id
    classes = {"policy": transformers.Qwen3ForCausalLM, "reward": transformers.Qwen3ForSequenceClassification}
    for name, model_class in classes.items():
        model_class(config).to(torch.bfloat16).save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)


def run_config(folder: Path, tiny: bool) -> Config:
    config = Config(
        env="gpu_steps:Noise",
        model=str(folder / "policy"),
        out=str(folder / "run"),
        steps=STEPS,
        batch=16,
        group=8,
        rollout=settings.RolloutSettings(max_new_tokens=128, thinking=0),
        tool=settings.ToolSettings(builtin=False),
        reward=settings.RewardSettings(model=str(folder / "reward")),
        loss=settings.LossSettings(advantage="group", beta=0.01),
        optim=settings.OptimSettings(lr=1e-6, minibatch=0),
        lora=settings.LoraSettings(rank=0),
        compute=settings.ComputeSettings(micro_batch_tokens=8192),
        warm_start=settings.WarmStartSettings(steps=0),
        eval=settings.EvalSettings(every=0),
    )
    if tiny:
        return dataclasses.replace(config, batch=1, group=2, rollout=settings.RolloutSettings(max_new_tokens=9))
    return config


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    tiny = parser.parse_args().tiny
    cuda = torch.cuda.is_available()
    if not cuda and not tiny:
        sys.exit("There is no GPU. To check the script on a CPU, pass --tiny.")

    with tempfile.TemporaryDirectory() as scratch:
        torch.manual_seed(0)
        save_models(Path(scratch), TINY if tiny else QWEN3)
        run = run_training(run_config(Path(scratch), tiny)).folder
    assert run

    summary: dict[str, Any] = {figure: [line[figure] for line in run.history] for figure in FIGURES}
    summary["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9 if cuda else None
    print(json.dumps(summary))
    if max(summary["logprob_gap_mean"]) > MAX_LOGPROB_GAP or not all(summary["grad_norm"]):
        sys.exit("The sampler and the trainer disagree, or a step had no gradient.")


if __name__ == "__main__":
    main()
