"""Sampling through the Python API."""

import asyncio
import math
from collections import Counter

import pytest
import torch
import transformers

from agentrl import Model
from tests.helpers.api import PROMPT
from tests.helpers.models import ROPE_THRESHOLD, VOCAB


def test_a_seeded_reply_repeats_up_to_its_stop_and_inside_a_running_event_loop(model):
    sampler = model.sampler()
    [[reply, other]] = sampler.sample([PROMPT], 2, max_tokens=12, seed=3)
    ids = reply.output_ids
    assert len(ids) == 12
    assert reply.finish == "length"
    assert ids != other.output_ids

    def text_ending_at(index):
        return model.tokenizer.decode(ids[index - 1 : index + 1])

    last = next(index for index in range(3, 12) if text_ending_at(index).isascii())
    text = text_ending_at(last)
    for stop in (text, [text, "never said"], [ids[last]]):
        [[stopped]] = sampler.sample([PROMPT], max_tokens=12, seed=3, stop=stop)
        assert stopped.output_ids == ids[: last + 1]
        assert stopped.finish == "stop"

    async def sample_as_in_a_notebook():
        return sampler.sample([PROMPT], max_tokens=12, seed=3)

    [[again]] = asyncio.run(sample_as_in_a_notebook())
    assert again.output_ids == ids


@pytest.mark.parametrize("options", [{"top_k": 3}, {"top_p": 0.05}, {"top_k": 6, "top_p": 0.5}])
def test_top_k_and_top_p_draw_what_transformers_would(model, tiny, options):
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    logits = plain(torch.tensor([PROMPT])).logits[:, -1]
    logits = transformers.TopKLogitsWarper(options.get("top_k", VOCAB))(None, logits)
    logits = transformers.TopPLogitsWarper(options.get("top_p", 1.0))(None, logits)
    [probabilities] = logits.softmax(-1).tolist()

    num_samples = 600
    [replies] = model.sampler().sample([PROMPT], num_samples, max_tokens=1, seed=0, **options)
    tokens = [reply.output_ids[0] for reply in replies]
    counts = Counter(tokens)
    assert [counts[token] / num_samples for token in range(VOCAB)] == pytest.approx(probabilities, abs=0.06)

    reported = [math.exp(reply.logprobs[0]) for reply in replies]
    assert reported == pytest.approx([probabilities[token] for token in tokens], abs=1e-4)


def test_a_sequence_ends_where_the_rotary_embedding_would_change(tiny):
    sampler = Model(tiny("longrope"), device="cpu").sampler()

    assert len(sampler.logprobs([[5] * ROPE_THRESHOLD])[0]) == ROPE_THRESHOLD - 1
    with pytest.raises(ValueError, match=f"must have 1 to {ROPE_THRESHOLD}"):
        sampler.logprobs([[5] * (ROPE_THRESHOLD + 1)])
