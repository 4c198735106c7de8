"""The few rows of a step that are scored again after it, to tell how far it has moved the policy."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from agentrl.algorithms.batch import Sample, count_distinct
from agentrl.algorithms.learner import Learner
from agentrl.algorithms.step_size import episode_kl, per_episode
from agentrl.episode import Groups
from agentrl.model.device import download
from agentrl.model.policy import Row
from agentrl.model.tree.trie import count_distinct_tokens

MAX_ROWS = 8
GROUPS_PER_ROW = 4  # in RL, so that a small batch has a small probe
MAX_SHARE = 0.1  # of a step's work, once the rate has settled. A dearer probe skips some steps.


def mark_probe(minibatches: Sequence[list[list[Sample]]], epochs: int, sampled: Groups) -> int:
    """Marks rows of the first update's groups, in place. Returns at every how many steps they are worth their cost.

    `sampled` has the step's branches, and is empty if it learns from recorded replies.
    """
    count = min(MAX_ROWS, max(2, len(sampled) // GROUPS_PER_ROW)) if sampled else MAX_ROWS
    probed = [group for group in minibatches[0] if group][:count]
    for group in probed:
        group[0] = replace(group[0], is_probe=True)

    # In tokens of a forward pass. A backward pass costs as much again, and so does sampling them one by one.
    work = 2 * epochs * sum(count_distinct(itertools.chain(*groups)) for groups in minibatches)
    work += 2 * count_distinct_tokens([branch.ids for group in sampled for branch in group])
    return math.ceil(count_distinct(group[0] for group in probed) / max(MAX_SHARE * work, 1)) or 1


class ProbeRow(NamedTuple):
    """A row, with what the policy said of its tokens before the step."""

    row: Row
    logprobs: np.ndarray
    entropy: np.ndarray


@dataclass(frozen=True)
class Probe:
    """Each process holds its own rows, and all get the same figures."""

    learner: Learner
    rows: Sequence[ProbeRow]
    temperature: float

    def kl(self) -> float:
        """How far the policy is now from where it was, per episode."""
        now = download(self.learner.forward([old.row for old in self.rows], self.temperature))
        pairs = zip(self.rows, now, strict=True)
        return self._mean([episode_kl(old.logprobs, new, old.entropy) for old, new in pairs])

    def surprise(self) -> float:
        """The negative log-likelihood per episode, before the step."""
        return self._mean([per_episode(-old.logprobs) for old in self.rows])

    def _mean(self, values: Sequence[float]) -> float:
        gathered = self.learner.parallel.concatenate(np.array(values, np.float64))
        return math.fsum(gathered) / max(len(gathered), 1)
