"""Tree attention through FlexAttention."""

import functools

import numpy as np
import pytest
import torch

from agentrl.model import fast_paths
from agentrl.model.tree import flex
from agentrl.model.tree.attention import Blocks, HeadShape
from agentrl.model.tree.flex import TILE, FlexLayout, block_mask
from agentrl.model.tree.trie import Tree
from agentrl.system.cleanup import cleaning_up
from tests.helpers.models import make_policy, plain_model
from tests.helpers.todays_models import save_todays_model
from tests.helpers.trees import assert_same_logprobs, flat_logprobs, forked_rows, nested_rows


def listed_tiles(counts, indices):
    """Each tile of one of a block mask's two lists, as slices of queries and of keys."""
    for row, count in enumerate(counts[0, 0].tolist()):
        for column in indices[0, 0, row, :count].tolist():
            yield slice(TILE * row, TILE * (row + 1)), slice(TILE * column, TILE * (column + 1))


def dense_mask(mask):
    """[queries, keys]: what the kernel computes. It applies the rule on partial tiles, and none on full ones."""
    queries, keys = mask.seq_lengths
    rule = mask.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(keys))
    dense = torch.zeros_like(rule)
    for tile in listed_tiles(mask.kv_num_blocks, mask.kv_indices):
        dense[tile] = rule[tile]
    for tile in listed_tiles(mask.full_kv_num_blocks, mask.full_kv_indices):
        dense[tile] = True
    return dense.numpy()


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize("start", [0, 90, 256])
def test_flex_tiles_cover_the_ancestors_and_are_full_only_where_all_attend(start, window):
    tree = Tree.of([row.ids for row in forked_rows(root_length=400)[:-1]])
    keys = np.arange(len(tree))
    queries = keys[start:, None]
    in_window = tree.depth[queries] - tree.depth < (window or len(tree))
    expected = (keys <= queries) & (queries < tree.end) & in_window

    mask = block_mask(tree, start, window, torch.device("cpu"))
    dense = dense_mask(mask)

    assert dense.any(1).all()  # padding queries too must see something
    real_queries = dense[: len(expected)]
    assert np.array_equal(real_queries[:, : len(tree)], expected)
    assert not real_queries[:, len(tree) :].any()
    if window is None:
        assert mask.full_kv_num_blocks.sum() > 0
    if start == 0:
        assert mask.sparsity() > 30


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kind", ["qwen3", "mixed_windows"])
def test_flex_attention_gives_the_flat_logprobs_on_a_cpu(tiny, kind):
    policy = make_policy(tiny(kind), micro_batch_tokens=300)
    assert policy.make_layout is not FlexLayout
    policy.make_layout = FlexLayout
    flat = plain_model(policy)
    rows = nested_rows()

    with torch.no_grad():  # it has no backward pass there
        for indices, scores in policy.score_micro_batches(rows):
            expected = flat_logprobs(flat, [rows[index] for index in indices])
            assert_same_logprobs(scores.logprobs, expected)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_each_shape_of_heads_is_probed_and_only_one_that_fails_goes_block_by_block(tmp_path, monkeypatch, caplog):
    save_todays_model(tmp_path, "gemma4")
    policy = make_policy(str(tmp_path))
    rows = nested_rows()[:3]
    with torch.no_grad():
        expected = policy.score(rows).logprobs
    sizes = []

    def kernel(query, *arguments, **options):
        sizes.append(query.shape[-1])
        return flex.flex_attention(query, *arguments, **options)

    monkeypatch.setattr(flex, "_kernel", lambda compiled: kernel)
    monkeypatch.setattr(fast_paths, "_flex_attention_problem", lambda *call: "no room" * (call[-1].key_size == 32))
    with monkeypatch.context() as patch, cleaning_up():
        patch.setattr(policy, "device", torch.device("cuda"))
        policy._enable_compiled_kernels(policy.compute)
        assert not torch.backends.cuda.cudnn_sdp_enabled()

    assert torch.backends.cuda.cudnn_sdp_enabled()
    assert caplog.text.count("for heads of size 32 (no room)") == 1
    with torch.no_grad():
        assert_same_logprobs(policy.score(rows).logprobs, expected)
    assert sizes == [16, 16]


@pytest.mark.parametrize(("error", "is_unfit"), [(0, False), (0.01, True)])
def test_the_probe_takes_values_of_another_size_than_keys(monkeypatch, error, is_unfit):
    class Layout(Blocks):
        def attend(self, *arguments, **options):
            return super().attend(*arguments, **options) + error

    monkeypatch.setattr(fast_paths, "FlexLayout", Layout.of)
    unfit = fast_paths.unfit_for_flex_attention([HeadShape(4, 2, 24, 16)], torch.device("cpu"), torch.float32)
    assert bool(unfit) == is_unfit


@pytest.fixture
def compilations(monkeypatch):
    """Has dynamo trace the kernel as it does on CUDA, and gives the graphs that it would compile."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    kernel = flex._kernel.__wrapped__(compiled=True)
    monkeypatch.undo()
    monkeypatch.setattr(flex, "_kernel", lambda compiled: kernel)
    yield graphs
    torch.compiler.reset()


def assert_attends_as_blocks_do(nodes, start=0, window=None, scale=None, head_dim=16):
    tree = Tree.of([tuple(range(nodes))])
    inputs = (torch.randn(nodes - start, 4, head_dim), *torch.randn(2, nodes, 2, head_dim), window, scale)
    expected = Blocks.of(tree, torch.device("cpu"), start).attend(*inputs)
    layout = FlexLayout(tree, torch.device("cpu"), start)
    with torch.autocast("cpu", enabled=bool(start)):
        actual = layout.attend(*inputs)
    torch.testing.assert_close(actual.float(), expected, atol=0.05 if start else 1e-4, rtol=0)


def test_trees_of_any_size_share_one_compiled_kernel(compilations):
    for nodes, start in [(700, 0), (5, 0), (130, 0), (300, 290), (512, 256), (900, 20)]:
        assert_attends_as_blocks_do(nodes, start)
    assert_attends_as_blocks_do(300, window=20, scale=0.25)
    assert len(compilations) == 1


def test_past_the_limit_of_compilations_it_warns_and_never_runs_uncompiled(compilations, monkeypatch):
    warnings = []
    monkeypatch.setattr(flex, "MAX_COMPILATIONS", 1)
    monkeypatch.setattr(flex, "_warn_of_too_many_compilations", lambda: warnings.append("too many"))
    assert_attends_as_blocks_do(300)
    assert not warnings
    assert_attends_as_blocks_do(300, head_dim=32)
    assert warnings == ["too many"]
    assert len(compilations) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_cuda_uses_flex_attention_and_never_makes_the_host_wait(tiny, precision):
    policy = make_policy(tiny("qwen3"), device="cuda", precision=precision, micro_batch_tokens=300)
    rows = nested_rows()
    assert policy.make_layout is FlexLayout

    try:
        for mode in ("default", "error"):  # the first round compiles
            torch.cuda.set_sync_debug_mode(mode)
            for _, scores in policy.score_micro_batches(rows):
                scores.logprobs.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
