import math
import statistics
import subprocess
import sys

import pytest

from agentrl.training.evaluation.statistics import (
    mean_interval,
    means_interval,
    paired_test,
    pass_at_k,
    wilson_interval,
)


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
    exact = 2 * sum(math.comb(2000, count) for count in range(951)) / 2**2000
    assert paired_test([1] * 950 + [0] * 1050, [0] * 950 + [1] * 1050)["p_value"] == pytest.approx(exact)


@pytest.mark.parametrize(("degrees", "published"), [(1, 12.706), (4, 2.776), (9, 2.262), (15, 2.131), (60, 2.000)])
def test_the_interval_of_a_mean_has_students_published_quantile(degrees, published):
    values = range(degrees + 1)
    low, high = mean_interval(values, are_rates=False)
    standard_error = statistics.stdev(values) / math.sqrt(len(values))
    assert (high - low) / 2 / standard_error == pytest.approx(published, abs=5e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        ([1, 2, 3], [3.2, 4.2, 5.2], False),  # t is 2.69, and must pass 2.776
        ([1, 2, 3], [3.3, 4.3, 5.3], True),
        ([1, 2, 3], [6.9], False),  # t is 4.24, and must pass 4.303
        ([1, 2, 3], [7.0], True),
        ([0.1, 0.1, 0.1], [0.1, 0.1], False),
        ([0.1, 0.1], [0.2, 0.2], True),
        ([0.1], [0.9], None),
    ],
)
def test_means_differ_by_students_test(first, second, differ):
    interval = means_interval(first, second, are_rates=False)
    assert (interval and not interval[0] <= 0 <= interval[1]) is differ


def test_scipy_is_not_imported_for_an_accuracy():
    code = "import sys, agentrl.training.evaluation.statistics as s; s.wilson_interval([1]); print(*sys.modules)"
    assert "scipy" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()
