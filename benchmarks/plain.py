"""The baseline in plain transformers and peft: `generate` for sampling, and padded rows for the update."""

import time
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from workload import (
    SETTINGS,
    alternating_advantages,
    one_turn_episode,
    print_result,
    random_prompts,
)

from agentrl.episode import Episode, Turn
from agentrl.model.loading import DTYPES

TEMPERATURE = SETTINGS.rollout.temperature
MICRO_BATCH = 8


def token_tasks(model_name: str, prompt_count: int, prompt_tokens: int, reply_tokens: int, precision: str) -> None:
    """Times one step on random prompts, sampled in one batch. The rows are of one length, so none is padded."""
    model = _load_model(model_name, precision)
    prompts = random_prompts(prompt_count, prompt_tokens, model.config.vocab_size)

    start = time.perf_counter()
    outputs = _generate(model, prompts, max_new_tokens=reply_tokens, min_new_tokens=reply_tokens)
    seconds_sampling = time.perf_counter() - start

    episodes = []
    for prompt, output in zip(prompts, outputs, strict=True):
        turn = Turn(prompt, output, (0.0,) * reply_tokens, "length", 0)
        episodes.append(one_turn_episode(turn))
    _update(model, episodes, alternating_advantages(prompt_count))
    seconds = time.perf_counter() - start

    figures = {"seconds": seconds, "seconds_sampling": seconds_sampling, "tokens_sampled": prompt_count * reply_tokens}
    print_result([figures])


def padded_loss(model: Any, episodes: Sequence[Episode], advantages: Sequence[float]) -> torch.Tensor:
    """The policy-gradient (REINFORCE) loss, -Σ advantage · log p(token), summed over the sampled tokens."""
    width = max(len(episode.ids) for episode in episodes)
    id_rows = []
    weight_rows = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        padding = width - len(episode.ids)
        id_rows.append(episode.ids + (0,) * padding)
        weight_rows.append([advantage * sampled for sampled in episode.mask] + [0.0] * padding)
    ids = torch.tensor(id_rows, device=model.device)  # [batch, width]
    weights = torch.tensor(weight_rows, device=model.device)  # [batch, width]

    # The head runs only from the first sampled position on.
    first = min(episode.positions[0] for episode in episodes)
    logits = model(input_ids=ids[:, :-1], logits_to_keep=width - first, use_cache=False).logits.float()
    all_logprobs = (logits / TEMPERATURE).log_softmax(-1)  # [batch, width - first, vocabulary]
    logprobs = all_logprobs.gather(-1, ids[:, first:, None])[..., 0]  # [batch, width - first]
    return -(logprobs * weights[:, first:]).sum()


def _load_model(name: str, precision: str) -> Any:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=DTYPES[precision])
    lora = peft.LoraConfig(r=SETTINGS.lora.rank, lora_alpha=SETTINGS.lora.alpha, target_modules="all-linear")
    return peft.get_peft_model(base, lora).eval()


def _generate(model: Any, prompts: Sequence[tuple[int, ...]], **limits: int) -> list[tuple[int, ...]]:
    """The sampled tokens after each prompt. The prompts must be of one length."""
    ids = torch.tensor(prompts)  # [batch, prompt tokens]
    sequences = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        top_p=1.0,
        **limits,
    )
    outputs = sequences[:, ids.shape[1] :]
    return [tuple(output) for output in outputs.tolist()]


def _update(model: Any, episodes: Sequence[Episode], advantages: Sequence[float]) -> None:
    """One optimizer step, with the gradient accumulated over micro-batches."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, float(SETTINGS.optim.lr), fused=True)
    for start in range(0, len(episodes), MICRO_BATCH):
        end = start + MICRO_BATCH
        padded_loss(model, episodes[start:end], advantages[start:end]).backward()
    optimizer.step()
