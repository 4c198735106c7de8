"""Products in bf16, against the same model in fp32."""

import asyncio

import peft
import pytest
import torch
import transformers

import agentrl
from agentrl.config.parsing import parse_config
from agentrl.engines.engine import SamplingParams
from agentrl.model.cpu import attention, bf16, onednn
from agentrl.model.cpu.fused_lora import fused_lora
from agentrl.model.policy import Row
from agentrl.model.tree.attention import Blocks
from agentrl.model.tree.trie import Tree
from agentrl.runs.records import read_info
from agentrl.training.setup.sampling import open_inference
from tests.helpers.engines import PROMPTS, Operations, sample
from tests.helpers.library import toy_keywords
from tests.helpers.models import gradients, make_policy, plain_logprobs, plain_model, tiny_tokenizer
from tests.helpers.pretend_bf16 import pretend_bf16
from tests.helpers.runs import record, stop_after
from tests.helpers.trees import flat_logprobs, forked_rows
from tests.unit.model.test_fusion import save_with_noisy_norms


@pytest.fixture(autouse=True)
def has_bf16(monkeypatch):
    pretend_bf16(monkeypatch.setattr)


@pytest.fixture
def published(tiny, tmp_path):
    def save(kind="granite4", dtype=torch.bfloat16, **changes):
        tiny_tokenizer().save_pretrained(tmp_path / "base")
        return save_with_noisy_norms(tiny(kind), tmp_path / "base", dtype, **changes)

    return save


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("granite4", {}), ("llama", {"attention_bias": True, "mlp_bias": True}), ("llama", {"hidden_act": "gelu"})],
)
def test_log_probs_gradients_and_samples_are_those_of_fp32_but_for_rounding(published, kind, changes):
    policy = make_policy(published(kind, **changes))
    flat = plain_model(policy)
    policy.halve_frozen_weights()
    assert policy.has_bf16_products

    rows = forked_rows()
    expected, actual = flat_logprobs(flat, rows, 0.7), policy.score(rows, 0.7).logprobs
    assert 0 < (actual - expected).abs().mean() < 0.01 * expected.std()
    advantages = torch.randn_like(expected)
    (advantages * expected).mean().backward()
    (advantages * actual).mean().backward()
    for name, gradient in gradients(flat).items():
        assert (gradients(policy.model)[name] - gradient).norm() < 0.03 * gradient.norm(), name

    with Operations() as operations:
        turns = sample(policy, PROMPTS, temperature=1.0)
    assert not operations.count("linear_dynamic_fp16")
    for turn in turns:
        ids = turn.prompt_ids + turn.output_ids
        exact = plain_logprobs(flat, ids, range(len(turn.prompt_ids), len(ids)))
        assert (torch.tensor(turn.logprobs) - exact).abs().mean() < 0.02


@pytest.mark.parametrize("prefers_onednn", [False, True])
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("granite4", {}), ("llama", {"attention_bias": True, "mlp_bias": True}), ("llama", {"hidden_act": "gelu"})],
)
def test_weights_that_are_only_stored_in_bf16_give_the_results_of_fp32(
    published, monkeypatch, kind, changes, prefers_onednn
):
    monkeypatch.undo()
    monkeypatch.setattr(onednn, "PREFERRED", prefers_onednn and onednn.AVAILABLE)
    monkeypatch.setattr(onednn, "WIDENED_ROWS", 50)
    policy = make_policy(published(kind, **changes))
    flat = plain_model(policy)
    policy.halve_frozen_weights(may_round=False)
    assert policy.model.get_output_embeddings().weight.dtype == torch.bfloat16
    assert not policy.has_bf16_products

    rows = forked_rows()
    for read in ("logprobs", "entropy"):
        expected, actual = flat_logprobs(flat, rows, 0.7), policy.score(rows, 0.7, read).logprobs
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        advantages = torch.randn_like(expected)
        (advantages * expected).mean().backward()
        (advantages * actual).mean().backward()
        for name, gradient in gradients(flat).items():
            assert (gradients(policy.model)[name] - gradient).norm() < 1e-4 * gradient.norm(), name

    for turn in sample(policy, PROMPTS, temperature=1.0):
        ids = turn.prompt_ids + turn.output_ids
        exact = plain_logprobs(flat, ids, range(len(turn.prompt_ids), len(ids)))
        torch.testing.assert_close(torch.tensor(turn.logprobs), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("tokens", [1, 300])
def test_an_adapter_far_below_the_rounding_still_moves_the_output_by_its_size(tokens):
    torch.manual_seed(0)
    x, weight = torch.rand(tokens, 64) + 1, torch.randn(60_000 // tokens, 64).bfloat16() / 8
    down, up = torch.ones(1, 64) / 96, torch.ones(len(weight), 1)
    before, after = (
        fused_lora(x.bfloat16(), None, [weight], [None], down, [size * up])[0].float() for size in (0, 2e-4)
    )

    is_coarse = before.abs() > 0.5  # where bf16 has steps of 4e-3 and more
    assert (after - before)[is_coarse].mean() == pytest.approx(2e-4, rel=0.15)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 0.02), (torch.float32, 1e-5)])
@pytest.mark.parametrize("kv_heads", [2, 6])
def test_attention_has_the_values_and_gradients_of_torchs_own(kv_heads, dtype, rounding):
    torch.manual_seed(0)
    prefix = (0,) * 700  # so deep that a block has several chunks
    tree = Tree.of([prefix + (branch,) * 50 for branch in (1, 2, 3)])
    layout = Blocks.of(tree, torch.device("cpu"), start=20)
    shapes = [(len(tree) - 20, 6, 16), (len(tree), kv_heads, 16), (len(tree), kv_heads, 8)]
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]

    for window in (None, 30):
        expected = layout.attend(*(tensor.double() for tensor in inputs), window, 0.3).float()
        with Operations() as operations:
            actual = layout.attend(*inputs, window, 0.3)
        assert not operations.count("scaled_dot_product")
        torch.testing.assert_close(actual.float(), expected, atol=2 * rounding, rtol=0)
        gradients_of = [torch.autograd.grad(output.square().sum(), inputs) for output in (actual, expected)]
        for own, plain in zip(*gradients_of, strict=True):
            assert (own - plain).norm() < rounding * plain.norm()


def test_the_samplers_attention_has_the_logsumexp_of_fp32():
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 40, 16).bfloat16()
    mask = torch.zeros(2, 1, 40, 40).masked_fill(torch.rand(2, 1, 40, 40) < 0.5, -torch.inf)
    scores = 0.3 * query.float() @ key.float().mT + mask

    output, logsumexp = attention.attend_with_logsumexp(query, key, value, mask.bfloat16(), 0.3)
    torch.testing.assert_close(output.float(), scores.softmax(-1) @ value.float(), atol=0.03, rtol=0)
    torch.testing.assert_close(logsumexp, scores.logsumexp(-1), atol=0.03, rtol=0)
    assert torch.equal(output, attention.attend(query, key, value, mask.bfloat16(), 0.3))


def test_an_update_keeps_bytes_in_proportion_to_its_tokens_and_half_as_many_in_bf16(published):
    policy = make_policy(published("llama"))

    def bytes_kept(tokens):
        rows = [Row(tuple(torch.randint(3, 600, (tokens,)).tolist()), [tokens - 1])]
        sizes = {}

        def keep(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            policy.score(rows)
        return sum(sizes.values())

    in_fp32 = bytes_kept(900)
    assert in_fp32 <= 3 * bytes_kept(300)
    policy.halve_frozen_weights()
    assert bytes_kept(900) / in_fp32 == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("vocab", [500, 128 * 80])
def test_the_largest_logits_are_exact_where_bf16_would_be_coarse(vocab):
    torch.manual_seed(0)
    weight, states, bias = torch.randn(vocab, 64).bfloat16(), torch.randn(5, 64), torch.randn(vocab).bfloat16()
    exact = states @ weight.float().T + bias
    rounded = onednn.linear(states.bfloat16(), weight, bias)
    top = exact.topk(bf16.EXACT_LOGITS // 2).indices

    assert (rounded - exact).gather(1, top).abs().max() > 0.03
    assert (bf16.with_exact_top(rounded, states, weight, bias) - exact).gather(1, top).abs().max() < 1e-4


@pytest.mark.parametrize(("dtype", "rank"), [(torch.float32, 4), (torch.bfloat16, 0)])
def test_weights_that_bf16_would_round_stay_as_they_are(published, dtype, rank):
    policy = make_policy(published(dtype=dtype), rank)
    before = policy.score(forked_rows()).logprobs
    policy.halve_frozen_weights()
    assert not policy.has_bf16_products
    assert torch.equal(policy.score(forked_rows()).logprobs, before)


def test_a_model_whose_code_reads_a_weight_itself_goes_back_to_fp32(published):
    policy = make_policy(published("llama", hidden_act="gelu"))
    mlp = policy.model.model.layers[1].mlp
    mlp.forward = lambda x: x @ mlp.up_proj.weight.T @ mlp.down_proj.weight.T
    before = policy.score(forked_rows()).logprobs
    policy.halve_frozen_weights()
    assert not policy.has_bf16_products
    assert torch.equal(policy.score(forked_rows()).logprobs, before)


def test_a_run_takes_them_by_default_resumes_exactly_and_keeps_the_precision_it_began_with(published, tmp_path):
    model = published()

    def train(name, **changes):
        keywords = toy_keywords(model, tmp_path / name, steps=4, optim={}, checkpoint={"every": 1}, resume=True)
        return agentrl.train(**keywords | changes).folder

    unbroken = train("unbroken")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        stop_after(patch, "train", 3)
        train("run")
    assert record(train("run")) == record(unbroken)
    assert read_info(unbroken)["half_precision"]

    exact = train("exact", compute={"precision": "fp32"})
    assert max(line.get("logprob_gap") or 0 for line in record(exact)[0]) < 1e-4
    with pytest.MonkeyPatch.context() as patch:  # as on another processor
        patch.setattr(bf16, "is_fast", lambda: False)
        train("moved", steps=1)
    assert not read_info(train("moved"))["half_precision"]


@pytest.mark.parametrize(("options", "stays_apart"), [({}, True), ({"use_dora": True}, False)])
def test_a_saved_adapter_is_evaluated_without_being_rounded_into_its_base(published, tmp_path, options, stays_apart):
    base = transformers.AutoModelForCausalLM.from_pretrained(published(), dtype=torch.float32)
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, **options)
    adapted = peft.get_peft_model(base, config)
    adapted.save_pretrained(tmp_path / "adapter")
    tiny_tokenizer().save_pretrained(tmp_path / "adapter")

    async def reply(precision):
        flags = [f"--model={tmp_path / 'adapter'}", "--compute.device=cpu", f"--compute.precision={precision}"]
        async with open_inference(parse_config(flags), ()) as inference:
            turn = await inference.engine.generate(PROMPTS[0], SamplingParams(1.0, 40, frozenset()))
        ids = turn.prompt_ids + turn.output_ids
        exact = plain_logprobs(adapted, ids, range(len(turn.prompt_ids), len(ids)))
        return inference.policy.has_bf16_products, (torch.tensor(turn.logprobs) - exact).abs().mean().item()

    assert asyncio.run(reply("auto")) == (stays_apart, pytest.approx(0, abs=0.02))
    assert asyncio.run(reply("fp32")) == (False, pytest.approx(0, abs=1e-4))
