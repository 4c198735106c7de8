"""The count of floating-point operations on which the benchmarks' figures rest."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from agentrl.system.files.modules import load_module
from tests.helpers.episodes import token_episode
from tests.helpers.files import ROOT
from tests.helpers.models import make_policy, plain_model


def test_the_count_is_torchs_without_the_masked_attention(tiny):
    length = 50
    model = plain_model(make_policy(tiny(), rank=0))
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(length)[None], logits_to_keep=10, use_cache=False)
    masked_pairs = length * (length - 1) // 2
    masked_operations = 4 * 2 * 64 * masked_pairs  # 4 for each pair and query dimension, in 2 layers of width 64

    episode = token_episode(range(length - 9), range(length - 9, length + 1))
    arithmetic = load_module(ROOT / "benchmarks/arithmetic.py")
    needed = arithmetic.needed_flops(model.config, [episode] * 3, "sample")  # equal episodes count once
    assert needed == pytest.approx(counter.get_total_flops() - masked_operations, rel=1e-3)
