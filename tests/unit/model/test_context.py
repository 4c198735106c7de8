"""Models whose rotary embedding depends on the length of the row."""

import pytest
import torch
import transformers

from agentrl.errors import InputError
from agentrl.model.context import load_context, rope_threshold
from agentrl.model.policy import Row
from tests.helpers.engines import assert_scored_like_flat, sample
from tests.helpers.files import read_lines
from tests.helpers.models import LONGROPE, ROPE_THRESHOLD, make_policy, plain_logprobs, plain_model
from tests.helpers.runs import toy_flags

KINDS = ["longrope", "dynamic_rope"]
IDS = tuple(range(20, 120))
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LONG_64 = LONGROPE | {"original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("model_type", "rope", "threshold"),
    [
        ("llama", {"rope_type": "default"}, None),
        ("llama", YARN, None),
        ("llama", DYNAMIC, 2048),
        ("llama", LONG_64, 64),
        ("phimoe", LONG_64 | {"short_mscale": 1.0, "long_mscale": 1.2}, 64),
        ("gemma3_text", {"sliding_attention": {"rope_type": "default"}, "full_attention": DYNAMIC}, 2048),
    ],
)
def test_the_threshold_is_read_from_the_config(model_type, rope, threshold):
    sizes = {"hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 2048}
    assert rope_threshold(transformers.AutoConfig.for_model(model_type, rope_parameters=rope, **sizes)) == threshold


def test_the_context_is_the_lower_of_the_threshold_and_the_declared_length(tiny):
    assert load_context(tiny("longrope")) == ROPE_THRESHOLD
    assert load_context(tiny()) == 4096


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_scored_as_it_is_alone_or_refused(tiny, kind):
    policy = make_policy(tiny(kind))
    rows = [Row(IDS[:length], range(1, length)) for length in (10, ROPE_THRESHOLD + 1)]
    plain = plain_model(policy)
    with torch.no_grad():
        short = plain_logprobs(plain, rows[0].ids, rows[0].positions)
        longest = plain_logprobs(plain, IDS[:ROPE_THRESHOLD], range(1, ROPE_THRESHOLD))
    torch.testing.assert_close(policy.score(rows).logprobs[:-1], torch.cat([short, longest]), atol=1e-4, rtol=0)

    rows.append(Row(IDS[: ROPE_THRESHOLD + 2], [1]))
    with pytest.raises(InputError, match=f"at most {ROPE_THRESHOLD} tokens"):
        policy.score(rows)
    with pytest.raises(InputError, match=f"at most {ROPE_THRESHOLD} tokens"):
        next(policy.score_micro_batches(rows))


@pytest.mark.parametrize("kind", KINDS)
def test_a_reply_ends_at_the_threshold_and_leaves_the_others_of_its_batch_alone(tiny, kind):
    policy = make_policy(tiny(kind))
    short, long = sample(policy, [IDS[:5], IDS[: ROPE_THRESHOLD - 3]], tokens=12)
    assert (len(short.output_ids), len(long.output_ids), long.finish) == (12, 4, "length")
    assert_scored_like_flat(policy, [short])

    with pytest.raises(InputError, match=f"at most {ROPE_THRESHOLD} tokens"):
        sample(policy, [IDS[: ROPE_THRESHOLD + 1]])


def test_a_run_keeps_its_episodes_within_the_threshold(cli, tiny, tmp_path):
    status, _, errors = cli(*toy_flags(tmp_path, tiny("longrope"), 2), "--rollout.max_new_tokens=60", "--eval.every=0")
    assert status == 0, errors
    assert f"Episodes end at {ROPE_THRESHOLD} tokens" in errors
    assert [line["logprob_gap"] < 1e-3 for line in read_lines(tmp_path / "run/metrics.jsonl")] == [True, True]
