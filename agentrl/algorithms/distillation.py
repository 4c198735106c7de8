"""On-policy distillation (GKD, Agarwal et al. 2023): a teacher scores the tokens that the policy sampled.

    A = reward_weight · A_reward − kl_weight · (log π_sampler − log π_teacher)

The bracket is a one-sample estimate of the reverse KL, KL(π ‖ π_teacher), at the token's context. With it in the
advantage, the policy gradient is on average the gradient of that KL. So any RL loss can distil, and the teacher need
give only one number for each token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from agentrl.algorithms.batch import Sample, split_branches
from agentrl.config.teacher import TeacherSettings
from agentrl.episode import Episode, Groups, Json
from agentrl.errors import RunError
from agentrl.model.device import download
from agentrl.model.distributed.data_parallel import DataParallel
from agentrl.model.policy import Policy, Row
from agentrl.model.tree.trie import count_distinct_tokens

# For each row, the teacher's log-probs of its scored tokens. They are at temperature 1, since a server has no others.
ScoreRows = Callable[[Sequence[Row]], list[np.ndarray]]


@torch.no_grad()
def score_locally(model: Policy, rows: Sequence[Row]) -> list[np.ndarray]:
    """`ScoreRows` for a teacher in this process, on the tree of the rows' distinct prefixes."""
    return download(model.score_by_row(rows, lambda scores: scores.logprobs, temperature=1.0))


@dataclass(frozen=True)
class TeacherScores:
    """What a teacher makes of one batch."""

    log_ratios: list[np.ndarray]  # log π_sampler − log π_teacher, for each branch of each episode: [sampled tokens]
    settings: TeacherSettings

    @property
    def metrics(self) -> Json:
        return {"teacher_kl": float(np.concatenate(self.log_ratios).mean())}

    def add_to(self, samples: Sequence[Sample]) -> list[Sample]:
        """The batch's samples, which come with the reward's advantages, with those of the formula above."""
        reward_weight = 1.0 if self.settings.reward_weight is None else self.settings.reward_weight
        distilled = []
        for sample, log_ratio in zip(samples, self.log_ratios, strict=True):
            advantages = reward_weight * np.array(sample.advantages) - self.settings.kl_weight * log_ratio
            distilled.append(replace(sample, advantages=advantages))
        return distilled


@dataclass(frozen=True)
class Teacher:
    """A teacher, in this process or on a server, as all ranks use it together."""

    score_rows: ScoreRows
    settings: TeacherSettings
    vocab_size: int  # of the tokenizer. Either model's embedding may be padded beyond it.
    parallel: DataParallel

    def score(self, groups: Groups) -> TeacherScores:
        """Scores every sampled token. Each rank has a local teacher of its own, but only the lead asks a server."""
        groups = split_branches(groups)
        if self.settings.url:
            branches = [branch for group in groups for branch in group]
            log_ratios = self.parallel.call_on_lead(lambda: self._log_ratios(branches))
        else:
            costs = [count_distinct_tokens([branch.ids for branch in group]) for group in groups]
            log_ratios = self.parallel.map_groups(groups, costs, self._log_ratios)

        if not np.isfinite(np.concatenate(log_ratios)).all():
            raise RunError("the teacher gave a log-prob that is not finite. If it runs in fp16, try bf16 or fp32.")
        return TeacherScores(log_ratios, self.settings)

    def _log_ratios(self, branches: Sequence[Episode]) -> list[np.ndarray]:
        rows = [self._readable_row(branch) for branch in branches]
        log_ratios = []
        for branch, teacher_logprobs in zip(branches, self.score_rows(rows), strict=True):
            num_scored = len(teacher_logprobs)
            log_ratio = np.zeros(len(branch.logprobs))
            log_ratio[:num_scored] = np.array(branch.logprobs[:num_scored]) - teacher_logprobs
            log_ratios.append(log_ratio)
        return log_ratios

    def _readable_row(self, branch: Episode) -> Row:
        """The branch, up to any id from the policy's padding. The teacher may lack that, which can kill a server."""
        ids = branch.ids
        end = next((index for index, token in enumerate(ids) if token >= self.vocab_size), len(ids))
        return Row(ids[:end], [position for position in branch.positions if position < end])
