"""Confidence intervals and significance tests. The unit is a task or a run, since its samples are not independent.

SciPy is imported late, since most commands need none of it.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, mean, pvariance, stdev
from typing import TypedDict

Z_95 = NormalDist().inv_cdf(0.975)


class PairedTest(TypedDict):
    """How one set of scores differs from another on the same tasks."""

    difference: float  # the mean of first - second
    interval: list[float] | None  # its normal 95% interval
    better: int  # the tasks on which the first scores higher
    worse: int
    p_value: float


def wilson_interval(rates: Sequence[float]) -> list[float] | None:
    """The 95% Wilson score interval of the mean of the tasks' rates, or None if there are none.

    It is made for rates of 0 or 1. With rates in between, it errs on the wide side.
    """
    if not rates:
        return None
    p = fmean(rates)
    shrinkage = Z_95 * Z_95 / len(rates)  # z²/n
    centre = p + shrinkage / 2
    half_width = math.sqrt(shrinkage * p * (1 - p) + shrinkage * shrinkage / 4)

    low = (centre - half_width) / (1 + shrinkage)
    high = (centre + half_width) / (1 + shrinkage)
    return [max(0.0, low), min(1.0, high)]


def mean_interval(values: Sequence[float], are_rates: bool) -> list[float] | None:
    """Student's 95% interval of the mean of a few values, such as the results of several seeds. None for just one."""
    if len(values) < 2:
        return None
    from scipy import stats

    half_width = float(stats.t.ppf(0.975, len(values) - 1)) * stdev(values) / math.sqrt(len(values))
    low, high = fmean(values) - half_width, fmean(values) + half_width
    return [max(0.0, low), min(1.0, high)] if are_rates else [low, high]


def means_interval(first: Sequence[float], second: Sequence[float], are_rates: bool) -> list[float] | None:
    """Student's 95% interval of the difference of two means, with pooled variance. None if each has one value.

    It excludes 0 exactly if the t-test at 5% tells the means apart.
    """
    degrees = len(first) + len(second) - 2
    if not degrees:
        return None
    from scipy import stats

    pooled = sum(len(values) * pvariance(values) for values in (first, second)) / degrees
    half_width = float(stats.t.ppf(0.975, degrees)) * math.sqrt(pooled * (1 / len(first) + 1 / len(second)))
    difference = mean(first) - mean(second)  # exact, unlike `fmean`, so that equal values give 0
    low, high = difference - half_width, difference + half_width
    return [max(-1.0, low), min(1.0, high)] if are_rates else [low, high]


def pass_at_k(k: int, samples: int, correct: int) -> float:
    """The unbiased estimate of pass@k: the chance that k samples, drawn without replacement, include a correct one.

    From Chen et al. 2021, "Evaluating Large Language Models Trained on Code".
    """
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def paired_test(first: Sequence[float], second: Sequence[float], are_rates: bool = True) -> PairedTest:
    """Compares two scores for each task. `are_rates` says that they lie between 0 and 1, as a reward need not."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    better = sum(difference > 0 for difference in differences)
    worse = sum(difference < 0 for difference in differences)
    return PairedTest(
        difference=fmean(differences),
        interval=_difference_interval(differences, are_rates),
        better=better,
        worse=worse,
        p_value=_sign_test(better, worse),
    )


def _difference_interval(differences: Sequence[float], are_rates: bool) -> list[float] | None:
    """The normal 95% interval of the mean. That of rates is cut to what is possible, -1 to 1."""
    if len(differences) < 2:
        return [-1.0, 1.0] if are_rates else None

    centre = fmean(differences)
    half_width = Z_95 * stdev(differences) / math.sqrt(len(differences))
    if are_rates:
        return [max(-1.0, centre - half_width), min(1.0, centre + half_width)]
    return [centre - half_width, centre + half_width]


def _sign_test(better: int, worse: int) -> float:
    """The p-value of the two-sided exact sign test. With one sample a task, that is McNemar's exact test."""
    if better == worse:
        return 1.0
    from scipy import stats

    return float(stats.binomtest(better, better + worse).pvalue)
