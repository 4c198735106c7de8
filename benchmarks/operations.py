"""The tensor operations of one decode pass. On a GPU each is a kernel launch, whatever its size.

They are counted on the CPU, three times: as it samples there, with the layers and the attention that a GPU gets, and
with a CUDA graph in place of those, which is one launch.
"""

import asyncio
import json
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from workload import GROUP, SETTINGS, random_prompts

from agentrl.engines.engine import SamplingParams
from agentrl.engines.local import cache, engine
from agentrl.model import fusion
from agentrl.model.policy import Policy
from agentrl.model.tree.batched import BatchedBlocks

STREAMS = (8, 256)
SHARED_TOKENS = 64
TASK_TOKENS = 8
REPLY_TOKENS = 5
TEMPERATURE = 5.0  # so that the rollouts of a group part at once, and every stream has a token of its own


class Counter(TorchDispatchMode):
    """Counts the operations that compute something. A view launches no kernel."""

    count = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not operator.is_view
        return operator(*args, **(kwargs or {}))


class CountingEngine(engine.LocalEngine):
    last_count = 0

    def _step(self, requests: list[Any]) -> None:
        with Counter() as counter:
            super()._step(requests)
        self.last_count = counter.count


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Stands in for a graph: it does the work unseen, and counts as one operation."""

    def replay() -> None:
        with _disable_current_modes():
            work()
        torch.empty(0)

    return replay


async def count_operations(policy: Policy, streams: int) -> int:
    """Those of the last pass of a batch, from the tokens in to the tokens out."""
    sampler = CountingEngine(SETTINGS.local)
    await sampler.update_weights(policy, 0)
    [shared] = random_prompts(1, SHARED_TOKENS, policy.config.vocab_size)
    prompts = random_prompts(streams // GROUP, TASK_TOKENS, policy.config.vocab_size) * GROUP

    requests = []
    for seed, prompt in enumerate(prompts):
        requests.append(sampler.generate(shared + prompt, SamplingParams(TEMPERATURE, REPLY_TOKENS, frozenset(), seed)))
    await asyncio.gather(*requests)
    return sampler.last_count


def main(model: str) -> None:
    policy = Policy(model, SETTINGS.lora, SETTINGS.compute)
    counts = {f"ops_per_pass_cpu_{streams}": asyncio.run(count_operations(policy, streams)) for streams in STREAMS}

    fusion.unfuse(policy.model)
    with (
        mock.patch.object(cache, "CascadeBlocks", BatchedBlocks),
        mock.patch.object(engine, "sampling_model", lambda policy: policy.model),
    ):
        counts |= {f"ops_per_pass_{streams}": asyncio.run(count_operations(policy, streams)) for streams in STREAMS}
        with mock.patch.object(engine, "capture_for", lambda device: capture):
            for streams in STREAMS:
                counts[f"ops_per_pass_graphed_{streams}"] = asyncio.run(count_operations(policy, streams))
    print(json.dumps(counts))
