"""Intervals and tests. The row is the unit, since samples of one row are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev

from agentrl.episode import Json

Z = NormalDist().inv_cdf(0.975)


def wilson(shares: Sequence[float]) -> list[float] | None:
    """The 95% interval of the mean. Where rows are shares between 0 and 1, it errs on the wide side."""
    if not shares:
        return None
    mean, pull = fmean(shares), Z * Z / len(shares)
    centre, half = mean + pull / 2, math.sqrt(pull * mean * (1 - mean) + pull * pull / 4)
    return [max(0.0, (centre - half) / (1 + pull)), min(1.0, (centre + half) / (1 + pull))]


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of the samples, drawn without putting back, include a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def paired(first: Sequence[float], second: Sequence[float], shares: bool = True) -> Json:
    """A two-sided exact sign test on the rows that differ. With one sample a row, that is McNemar's exact test."""
    differences = [a - b for a, b in zip(first, second, strict=True)]
    better, worse = sum(d > 0 for d in differences), sum(d < 0 for d in differences)
    count, term, tail = better + worse, 1, 1
    for i in range(min(better, worse)):
        tail += (term := term * (count - i) // (i + 1))
    mean = fmean(differences)
    half = Z * stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else 2.0
    unbounded = [mean - half, mean + half] if len(differences) > 1 else None
    return {
        "difference": mean,
        "interval": [max(-1.0, mean - half), min(1.0, mean + half)] if shares else unbounded,
        "better": better,
        "worse": worse,
        "p_value": min(1.0, 2 * tail / 2**count),
    }
