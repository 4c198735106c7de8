import math

import pytest

from agentrl.training.evaluation.statistics import paired_test, pass_at_k, wilson_interval


def test_wilson_intervals_equal_published_values():
    newcombe_1998_example_1 = [1] * 81 + [0] * 182
    assert wilson_interval(newcombe_1998_example_1) == pytest.approx([0.2553, 0.3662], abs=1e-4)
    assert wilson_interval([0] * 20) == pytest.approx([0, 0.1611], abs=1e-4)


def test_pass_at_k_draws_without_replacement():
    assert pass_at_k(k=5, samples=10, correct=2) == pytest.approx(7 / 9)


def test_the_sign_test_is_exact_and_ignores_ties():
    first = [1] * 9 + [0] * 6
    second = [0] * 9 + [1] + [0] * 5
    assert paired_test(first, second)["p_value"] == 2 * 11 / 1024
    assert paired_test([1, 0], [1, 0])["p_value"] == 1


def test_the_sign_test_does_not_overflow_on_many_rows():
    assert math.isfinite(paired_test([1, 0] * 3000, [0, 1] * 3000)["p_value"])
