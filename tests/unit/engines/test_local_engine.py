"""The local engine against transformers' own model."""

import asyncio
import gc
import math
import random
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch

from agentrl.config.settings import LocalSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local import capacity
from agentrl.engines.local import engine as engine_module
from agentrl.engines.local.engine import LocalEngine
from agentrl.errors import RunError
from tests.helpers.engines import PROMPTS, TRUNK, assert_scored_like_flat, sample
from tests.helpers.models import make_policy, nudge, plain_logprobs, plain_model


def output_ids(turns):
    return [turn.output_ids for turn in turns]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "sliding", "mixed_windows", "moe", "gpt2", "convolution", "alibi"])
def test_prompts_of_different_lengths_get_the_unbatched_logprobs(tiny, kind):
    policy = make_policy(tiny(kind), micro_batch_tokens=200)
    prompts = PROMPTS * 3

    turns = sample(policy, prompts, tokens=3)

    for prompt, turn in zip(prompts, turns, strict=True):
        assert turn.prompt_ids == prompt
        assert len(turn.output_ids) == 3
        assert turn.finish == "length"
    assert_scored_like_flat(policy, turns)


def test_greedy_decoding_is_that_of_transformers(tiny):
    policy = make_policy(tiny())

    [turn] = sample(policy, [TRUNK], temperature=0, tokens=8)

    expected = plain_model(policy).generate(torch.tensor([TRUNK]), max_new_tokens=8, do_sample=False)[0, -8:]
    assert turn.output_ids == tuple(expected.tolist())


def test_other_episodes_take_their_turns_while_a_reply_runs_on(tiny):
    engine = LocalEngine(LocalSettings())
    finished = []

    async def episode(name, turns, tokens):
        with engine.episode():
            for turn in range(turns):
                await engine.generate((5, 6, turn), SamplingParams(1.0, tokens, frozenset(), seed=tokens))
        finished.append(name)

    async def play():
        await engine.update_weights(make_policy(tiny()), 0)
        await asyncio.gather(episode("runaway", 1, 200), episode("runaway", 1, 201), episode("brief", 5, 2))

    asyncio.run(play())
    assert finished[0] == "brief"


def test_any_stop_id_ends_the_turn_and_is_kept(tiny):
    policy = make_policy(tiny())
    [unstopped] = sample(policy, [(5, 6)], tokens=5)

    [stopped] = sample(policy, [(5, 6)], tokens=3, stop=(2, unstopped.output_ids[2]))

    assert stopped.output_ids == unstopped.output_ids[:3]
    assert stopped.finish == "stop"


def test_each_distinct_token_is_computed_once_also_across_turns(tiny):
    policy = make_policy(tiny())
    engine = LocalEngine(LocalSettings(draft_tokens=0))

    turns = sample(policy, PROMPTS * 4, engine, temperature=0.1)
    next_prompts = [(*turn.prompt_ids, *turn.output_ids, 9, 9) for turn in turns]
    turns += sample(policy, next_prompts, engine, temperature=0.1)

    prefixes = set()
    for turn in turns:
        ids = turn.prompt_ids + turn.output_ids
        prefixes.update(ids[:length] for length in range(1, len(ids)))
    assert engine.cache.tokens_computed == len(prefixes)
    assert_scored_like_flat(policy, turns, 0.1)


@pytest.mark.parametrize("temperature", [0, 0.2])
def test_drafts_right_or_wrong_change_no_token_and_right_ones_save_steps(tiny, temperature, monkeypatch):
    policy = make_policy(tiny())
    plain = sample(policy, PROMPTS, LocalEngine(LocalSettings(draft_tokens=0)), temperature=temperature, tokens=30)

    engine = LocalEngine(LocalSettings(cache_tokens=400))
    one_token_wrong = [replace(turn, output_ids=(*turn.output_ids[:20], 7, *turn.output_ids[21:])) for turn in plain]
    engine.prime_speculation(one_token_wrong * 9)

    steps = []
    real_step = engine._step

    def counted_step(requests):
        steps.append(requests)
        real_step(requests)

    monkeypatch.setattr(engine, "_step", counted_step)
    drafted = sample(policy, PROMPTS, engine, temperature=temperature, tokens=30)

    assert output_ids(drafted) == output_ids(plain)
    assert_scored_like_flat(policy, drafted, temperature or 1)
    assert 0 < len(steps) < 20


def test_rollouts_on_one_prompt_draw_independently_from_the_right_distribution(tiny):
    policy = make_policy(tiny())

    turns = sample(policy, [(5, 6)] * 4000, temperature=0.2, tokens=1)

    counts = Counter(turn.output_ids[0] for turn in turns)
    logits = plain_model(policy)(torch.tensor([[5, 6]])).logits[0, -1]
    probs = (logits / 0.2).softmax(-1)
    frequencies = [counts[token] / 4000 for token in range(len(probs))]
    assert probs.max() < 0.9
    assert frequencies == pytest.approx(probs.tolist(), abs=0.025)


def test_a_small_cache_and_a_queue_change_no_token(tiny):
    policy = make_policy(tiny())
    engine = LocalEngine(LocalSettings(concurrency=2, cache_tokens=20, draft_tokens=0))
    prompts = [(5, 6, token, *range(10, 30)) for token in range(12)]

    turns = sample(policy, prompts, engine, tokens=6)

    assert output_ids(turns) == output_ids(sample(policy, prompts, tokens=6))
    assert_scored_like_flat(policy, turns)
    assert len(engine.cache._edges) < 30  # one sequence alone


def test_a_full_cache_evicts_the_end_of_the_oldest_episode_and_keeps_those_that_go_on(tiny):
    policy = make_policy(tiny())
    engine = LocalEngine(LocalSettings(cache_tokens=100, draft_tokens=0))
    oldest, waiting, running = [(first, *range(10, 49)) for first in (5, 6, 7)]
    for prompt in (oldest, waiting, running):
        sample(policy, [prompt], engine, tokens=1)

    def cost_of_next_turn(prompt):
        before = engine.cache.tokens_computed
        assert_scored_like_flat(policy, sample(policy, [(*prompt, 9)], engine, tokens=1))
        return engine.cache.tokens_computed - before

    assert [cost_of_next_turn(prompt) for prompt in (running, waiting, oldest)] == [1, 1, 26]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_weight_update_empties_the_cache(tiny, rank):
    policy = make_policy(tiny(), rank)
    engine = LocalEngine(LocalSettings())
    sample(policy, PROMPTS, engine)
    nudge(policy)

    turns = sample(policy, PROMPTS, engine, version=1)

    assert {turn.policy_version for turn in turns} == {1}
    assert_scored_like_flat(policy, turns)


@pytest.mark.parametrize("kind", ["llama", "moe"])
def test_going_idle_frees_the_merged_weights_without_the_garbage_collector(tiny, kind):
    policy = make_policy(tiny(kind))
    engine = LocalEngine(LocalSettings())
    gc.disable()
    try:
        sample(policy, PROMPTS, engine)
        modules = [weakref.ref(module) for module in engine.cache._model.modules()]

        engine.idle()

        assert len(modules) > 5
        assert all(module() is None for module in modules)
    finally:
        gc.enable()


@pytest.mark.parametrize("temperature", [0, 1])
def test_broken_weights_fail_the_request_instead_of_sampling_noise(tiny, temperature):
    policy = make_policy(tiny())
    nudge(policy, float("nan"))

    with pytest.raises(RunError, match="not finite"):
        sample(policy, PROMPTS, temperature=temperature)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_logprobs_are_close_to_those_of_fp32(tiny, precision):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    reference = plain_model(make_policy(tiny(), device=device, precision="fp32"))
    policy = make_policy(tiny(), device=device, precision=precision)

    for turn in sample(policy, PROMPTS, temperature=1, tokens=3):
        ids = turn.prompt_ids + turn.output_ids
        expected = plain_logprobs(reference, ids, range(len(ids) - 3, len(ids)))
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=0.1)


@pytest.mark.parametrize("repeatable", [True, False])
def test_the_kv_cache_does_not_grow_with_the_number_of_prompts(tiny, repeatable):
    policy = make_policy(tiny())
    rng = random.Random(0)
    prompts = [tuple(rng.choices(range(3, 200), k=20)) for _ in range(150)]
    engine = LocalEngine(LocalSettings(cache_tokens=400, repeatable=repeatable))

    turns = sample(policy, prompts, engine)
    assert {len(table) for table in engine.cache._tables.values()} == {400}  # the prompts have 3,000 tokens
    assert_scored_like_flat(policy, turns[::10])
    assert [turn.output_ids for turn in turns] == [turn.output_ids for turn in sample(policy, prompts)]


@pytest.mark.parametrize("kind", ["llama", "mixed_windows", "convolution", "mamba"])
def test_long_replies_stay_within_the_bytes_of_the_cache_and_change_no_token(tiny, monkeypatch, kind):
    policy = make_policy(tiny(kind))
    prompts = [(5, 6, token) for token in range(10, 22)]
    expected = sample(policy, prompts, tokens=60)
    limit = 80_000 if kind == "convolution" else 300_000 if policy.uses_tree else 100_000
    monkeypatch.setattr(capacity, "MIN_BYTES", limit)
    monkeypatch.setattr(capacity, "SHARE_OF_WEIGHTS", 0)
    engine = LocalEngine(LocalSettings(draft_tokens=2))
    sizes, batches = [], []
    real_step = engine._step

    def measured_step(requests):
        real_step(requests)
        batches.append(len(requests))
        if policy.uses_tree:
            sizes.append(sum(table.nbytes for table in engine.cache._tables.values()))
        else:
            sizes.append(sum(cohort.cache_bytes() for cohort in engine.cache._cohorts))

    monkeypatch.setattr(engine, "_step", measured_step)
    turns = sample(policy, prompts, engine, tokens=60)

    assert output_ids(turns) == output_ids(expected)
    assert_scored_like_flat(policy, turns[-2:])
    assert limit / 2 < max(sizes) <= limit
    assert max(batches) > 1


def test_a_pause_finishes_the_replies_that_were_preempted_and_begins_no_other(tiny):
    engine = LocalEngine(LocalSettings(cache_tokens=100, draft_tokens=0))
    policy = make_policy(tiny())

    async def play():
        await engine.update_weights(policy, 0)
        params = SamplingParams(1.0, 60, frozenset())
        replies = [asyncio.create_task(engine.generate((5, token), params)) for token in range(10, 16)]
        while not engine._running:
            await asyncio.sleep(0)
        await engine.pause()
        nudge(policy)
        before = [len(request.sequence.ids) for request in engine._waiting]
        await engine.update_weights(policy, 1)
        return before, await asyncio.gather(*replies)

    before, turns = asyncio.run(play())
    assert before == [2, 2]
    assert [turn.policy_version for turn in turns] == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("repeatable", [True, False])
def test_episodes_that_overfill_the_cache_are_not_computed_again_at_each_turn(tiny, monkeypatch, repeatable):
    policy = make_policy(tiny())
    engine = LocalEngine(LocalSettings(cache_tokens=1000, draft_tokens=0, repeatable=repeatable))
    answered = engine_module._Answered
    monkeypatch.setattr(engine_module, "_Answered", lambda ids, _: answered(ids, math.inf))  # on any machine

    async def episode(first):
        ids = (first, *range(10, 200))
        with engine.episode():
            for _ in range(20):
                turn = await engine.generate(ids, SamplingParams(1.0, 2, frozenset(), seed=first))
                ids += (*turn.output_ids, 7, 8, 9)
                await asyncio.sleep(0.005)
        return turn

    async def play():
        await engine.update_weights(policy, 0)
        return await asyncio.gather(*map(episode, range(10, 22)))

    turns = asyncio.run(play())
    assert engine.cache.tokens_computed < 1.3 * sum(len(turn.prompt_ids) for turn in turns)
    assert_scored_like_flat(policy, turns[::4], 1.0)
