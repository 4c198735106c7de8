"""The baseline in plain transformers and peft: `generate` for sampling, and padded rows for the update."""

import asyncio
import itertools
import time
from collections.abc import Sequence
from typing import Any

import peft
import torch
import transformers
from workload import (
    GROUP,
    SETTINGS,
    alternating_advantages,
    first_tasks,
    one_turn_episode,
    print_result,
    random_prompts,
)

from agentrl.algorithms.advantages import group_advantages
from agentrl.chat.template import Chat
from agentrl.episode import Episode, Turn
from agentrl.rollout.runner import RolloutRunner
from agentrl.rollout.session import score
from agentrl.rollout.sources import Framing, Ids, TokenSource
from agentrl.training.setup.environments import open_env_specs

TEMPERATURE = SETTINGS.rollout.temperature
TOOL_MICRO_BATCH = 4
TOKEN_MICRO_BATCH = 8


def tool_tasks(model_name: str, batch: int) -> None:
    """Times one RL step that samples one episode at a time. Only the messages and rewards are agentrl's."""
    model = _load_model(model_name)
    chat = Chat(transformers.AutoTokenizer.from_pretrained(model_name))

    class OneAtATime(TokenSource):
        async def write(self, ids: Ids, room: int, *_: object, **__: object) -> Turn:
            [output] = _generate(model, [ids], max_new_tokens=room)
            logprobs = (0.0,) * len(output)  # this loss does not read them
            return Turn(ids, output, logprobs, "stop" if output[-1] in chat.stop_ids else "length", 0)

    async def sample(runner: RolloutRunner) -> list[Episode]:
        episodes = []
        for task in first_tasks(batch):
            for _ in range(GROUP):
                episodes.append(await runner.play(task, OneAtATime(Framing(task, chat, runner.settings))))
        [scored] = runner.without_failures({0: await score(runner.env_specs, episodes)})
        return scored

    with open_env_specs(SETTINGS) as env_specs:
        runner = RolloutRunner(env_specs, chat, SETTINGS.rollout)
        start = time.perf_counter()
        episodes = asyncio.run(sample(runner))
    seconds_sampling = time.perf_counter() - start

    rewards = [episode.reward for episode in episodes]
    reward_groups = [rewards[first : first + GROUP] for first in range(0, len(rewards), GROUP)]
    advantages = list(itertools.chain.from_iterable(group_advantages(reward_groups)))
    _update(model, episodes, advantages, TOOL_MICRO_BATCH)
    seconds = time.perf_counter() - start

    figures = {
        "seconds": seconds,
        "seconds_sampling": seconds_sampling,
        "reward": sum(rewards) / len(rewards),
        "tokens_sampled": sum(len(episode.positions) for episode in episodes),
    }
    print_result([figures])


def token_tasks(model_name: str, prompt_count: int, prompt_tokens: int, reply_tokens: int) -> None:
    """Times one step on random prompts, sampled in one batch. The rows are of one length, so none is padded."""
    model = _load_model(model_name)
    prompts = random_prompts(prompt_count, prompt_tokens, model.config.vocab_size)

    start = time.perf_counter()
    outputs = _generate(model, prompts, max_new_tokens=reply_tokens, min_new_tokens=reply_tokens)
    seconds_sampling = time.perf_counter() - start

    episodes = []
    for prompt, output in zip(prompts, outputs, strict=True):
        turn = Turn(prompt, output, (0.0,) * reply_tokens, "length", 0)
        episodes.append(one_turn_episode(turn))
    _update(model, episodes, alternating_advantages(prompt_count), TOKEN_MICRO_BATCH)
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


def _load_model(name: str) -> Any:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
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


def _update(model: Any, episodes: Sequence[Episode], advantages: Sequence[float], micro_batch: int) -> None:
    """One optimizer step, with the gradient accumulated over micro-batches."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, float(SETTINGS.optim.lr), fused=True)
    for start in range(0, len(episodes), micro_batch):
        end = start + micro_batch
        padded_loss(model, episodes[start:end], advantages[start:end]).backward()
    optimizer.step()
