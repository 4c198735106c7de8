"""Samples from the local engine, and checks the result against the plain model."""

import asyncio

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from agentrl.config.settings import LocalSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.engine import LocalEngine
from tests.helpers.models import plain_logprobs, plain_model

TRUNK = tuple(range(10, 300))  # a long prefix that several prompts share
PROMPTS = [(5, 6), (5, 6, 7, 8, 9), TRUNK, (*TRUNK, 4, 4), (*TRUNK[:100], 3)]


def sample(policy, prompts, engine=None, version=0, temperature=0.5, tokens=3, stop=()):
    """One turn for each prompt, all sampled at once. A prompt's index is its seed."""
    engine = engine or LocalEngine(LocalSettings())

    async def generate_all():
        await engine.update_weights(policy, version)
        replies = []
        for seed, ids in enumerate(prompts):
            replies.append(engine.generate(ids, SamplingParams(temperature, tokens, frozenset(stop), seed)))
        return await asyncio.gather(*replies)

    return asyncio.run(generate_all())


def assert_scored_like_flat(policy, turns, temperature=0.5):
    """Each turn has the log-probs that transformers gives for its sequence alone."""
    model = plain_model(policy)
    for turn in turns:
        ids = turn.prompt_ids + turn.output_ids
        expected = plain_logprobs(model, ids, range(len(turn.prompt_ids), len(ids)), temperature)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


class Operations(TorchDispatchMode):
    """Records the name and the first argument of each operation."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator.__name__, args[0] if args else None))
        return operator(*args, **(kwargs or {}))

    def count(self, word):
        return sum(word in name for name, _ in self.calls)
