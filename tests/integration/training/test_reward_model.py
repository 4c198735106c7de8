"""Training against a real reward model."""

import pytest

from tests.helpers.files import read_lines
from tests.helpers.runs import toy_flags


def test_the_reward_model_is_a_weighted_term(cli, tiny, tmp_path):
    model = "--reward.model=cross-encoder/ms-marco-MiniLM-L6-v2"
    assert cli(*toy_flags(tmp_path, tiny(), 1), model, "--reward.weights.model=0.1", "--eval.every=0")[0] == 0
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["reward/model"] == pytest.approx(-0.5)  # no answer at all
