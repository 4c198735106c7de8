"""Sharing work among ranks."""

from agentrl.model.distributed.ranks import balanced


def test_groups_are_balanced_by_cost():
    assert balanced([10, 1, 4, 5, 1], 2) == [[0, 4], [1, 2, 3]]
    assert balanced([3], 3) == [[0], [], []]
