import pytest
import torch

from agentrl.config.settings import ParallelSettings
from agentrl.model.distributed.fsdp import ShardedPolicy
from agentrl.model.distributed.launch import open_ranks
from agentrl.model.policy import Row
from tests.helpers.models import make_policy

ROWS = [Row((5, 6, 7, 8), [2, 3])]


@pytest.mark.parametrize("rank", [0, 4])
def test_a_rank_that_neither_samples_nor_saves_holds_only_its_shards(tiny, rank):
    plain = make_policy(tiny(), rank)
    expected = plain.score(ROWS).logprobs.detach()

    parallel = ParallelSettings(mode="fsdp")
    with open_ranks(parallel, "cpu") as ranks:
        sharded = ShardedPolicy(plain, plain.compute, ranks, keep_plain=False)
        sharded.mark_updated()
        assert sum(weight.numel() for weight in sharded.gather_full().model.parameters()) == 0
        torch.testing.assert_close(sharded.score(ROWS).logprobs, expected)
