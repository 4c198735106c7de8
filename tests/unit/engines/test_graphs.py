"""Decoding in fixed shapes, replayed as graphs. Without a GPU, a recording of the operations stands in for those."""

import random

import pytest
import torch

from agentrl.config.settings import LocalSettings
from agentrl.engines.local import engine as engine_module
from agentrl.engines.local import graphs
from agentrl.engines.local.cache import DecodeSequence, TreeCache, graph_problem
from agentrl.engines.local.engine import LocalEngine
from agentrl.model import fast_paths, fusion
from tests.helpers.engines import PROMPTS, Operations, assert_scored_like_flat, sample
from tests.helpers.graphs import RecordedGraph
from tests.helpers.models import VOCAB, make_policy
from tests.helpers.todays_models import save_todays_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def capture_with(monkeypatch):
    """Has the engine use the model's own layers, as on a GPU, and make its graphs by this function."""

    def use(capture):
        monkeypatch.setattr(engine_module, "capture_for", lambda device: capture)
        monkeypatch.setattr(engine_module, "sampling_model", engine_module.half_precision_model)

    graphs.warn_of_no_graphs.cache_clear()
    return use


def own_layers(folder, **compute):
    policy = make_policy(folder, **compute)
    fusion.unfuse(policy.model)
    return policy


@torch.inference_mode()
def play(policy, cache, steps=24):
    """The log-probs of sequences that fork, draft, end, and come back with a result. The cache grows and evicts."""
    rng = random.Random(0)

    def tokens(count):
        return rng.choices(range(VOCAB), k=count)

    prefix = tokens(60)
    sequences = [DecodeSequence(prefix + own) for own in [tokens(rng.randrange(1, 30)) for _ in range(4)] * 5]
    logprobs = []
    for _ in range(steps):
        for sequence in sequences:
            sequence.draft = tokens(rng.choice([0, 0, 0, 5, 12]))
        with policy.autocast():
            output = cache.next_logits(sequences)
        logprobs += [output.logits[rows].log_softmax(-1) for rows in output.rows]
        for sequence in sequences:
            sequence.ids += [*sequence.draft[:2], *tokens(1)]
        sequences.append(DecodeSequence(sequences.pop(0).ids + tokens(9)))
    return torch.cat(logprobs)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "mixed_windows", "granite4", "gemma4"])
def test_replayed_passes_give_the_logprobs_of_plain_ones(tiny, tmp_path, kind):
    if kind == "gemma4":
        save_todays_model(tmp_path, kind)
    policy = own_layers(str(tmp_path) if kind == "gemma4" else tiny(kind))
    cache = TreeCache(policy.model, 1900, 2048, RecordedGraph)

    actual = play(policy, cache)

    torch.testing.assert_close(actual, play(policy, TreeCache(policy.model, 9999, 2048)), atol=1e-4, rtol=0)
    assert cache.graphs.replays >= 15
    assert cache.tokens_computed > 1900
    with torch.inference_mode():
        assert graph_problem(policy.model, policy.dtype, RecordedGraph) is None


def test_the_engine_needs_few_shapes_and_a_replayed_step_few_launches(tiny, capture_with):
    capture_with(RecordedGraph)
    policy = own_layers(tiny())
    engine = LocalEngine(LocalSettings())

    turns = sample(policy, PROMPTS * 25, engine, temperature=1, tokens=60, stop=range(0, VOCAB, 20))

    assert_scored_like_flat(policy, turns[::12], 1)
    passes = engine.cache.graphs
    assert len(passes._inputs) <= 12 < passes.replays / 3

    with torch.inference_mode():
        cache = TreeCache(policy.model, 9999, 9999, lambda work: lambda: None)
        sequences = [DecodeSequence([5, token]) for token in range(100)]
        for _ in range(4):
            with Operations() as launches:
                cache.next_logits(sequences)
            for sequence in sequences:
                sequence.ids.append(7)
    assert launches.count("embedding") == 0
    assert len(launches.calls) < 30


def read_a_value(module, inputs):
    assert inputs[0].sum() < torch.inf


def select_by_a_mask(module, inputs):
    inputs[0][inputs[0] > 0]


def cannot_capture(work):
    raise RuntimeError("out of memory")


@pytest.mark.parametrize(
    ("hook", "capture", "problem"),
    [
        (read_a_value, None, "waits for the device"),
        (select_by_a_mask, None, "waits for the device, in index"),
        (None, cannot_capture, "out of memory"),
        (None, lambda work: lambda: None, "log-probs differ"),
    ],
)
def test_after_a_failed_probe_it_warns_and_samples_without_graphs(tiny, capture_with, caplog, hook, capture, problem):
    capture_with(capture or (lambda work: pytest.fail("a capture was tried")))
    policy = own_layers(tiny())
    if hook:
        policy.model.model.norm.register_forward_pre_hook(hook)
    engine = LocalEngine(LocalSettings())

    assert_scored_like_flat(policy, sample(policy, PROMPTS, engine))

    assert engine.cache.graphs is None
    assert "CUDA graphs can't be used" in caplog.text
    assert problem in caplog.text


def test_a_capture_that_fails_later_loses_no_reply(tiny, capture_with, caplog):
    captures = iter([RecordedGraph, cannot_capture])
    capture_with(lambda work: next(captures)(work))
    policy = own_layers(tiny())

    assert_scored_like_flat(policy, sample(policy, PROMPTS, tokens=8))
    assert "out of memory" in caplog.text


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["qwen3", "mixed_windows", "granite4"])
def test_cuda_graphs_give_the_logprobs_of_plain_passes(tiny, kind, precision):
    policy = make_policy(tiny(kind), device="cuda", precision=precision)
    cache = TreeCache(policy.model, 1900, 2048, graphs.capture_for(policy.device))

    actual = play(policy, cache)

    fast_paths.check_logprobs(actual, play(policy, TreeCache(policy.model, 9999, 2048)), policy.dtype)
    assert cache.graphs.replays >= 15


@needs_gpu
def test_on_cuda_the_engine_replays_graphs_before_and_after_an_update(tiny):
    policy = make_policy(tiny("qwen3"), device="cuda", precision="fp32")
    engine = LocalEngine(LocalSettings())
    for version in range(2):
        assert_scored_like_flat(policy, sample(policy, PROMPTS, engine, version, tokens=12))
        assert engine.cache.graphs.replays > 0
    assert not torch.backends.cuda.cudnn_sdp_enabled()
