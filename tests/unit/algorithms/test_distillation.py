"""The teacher's part in an update, against plain forward passes."""

import dataclasses
import functools
import random

import numpy as np
import pytest
import torch

from agentrl.algorithms.distillation import Teacher, score_locally
from agentrl.algorithms.losses import make_loss
from agentrl.algorithms.trainer import Trainer
from agentrl.config.settings import LossSettings, OptimSettings
from agentrl.config.teacher import TeacherSettings
from agentrl.errors import RunError
from agentrl.model.distributed.data_parallel import DataParallel
from agentrl.model.tree.trie import count_distinct_tokens
from tests.helpers.episodes import token_episode
from tests.helpers.models import VOCAB, gradients, make_policy, plain_logprobs, plain_model
from tests.helpers.trainers import (
    GRADIENT_TOLERANCE,
    episode_logprobs,
    intercept_update,
    make_trainer,
    two_turn_episode,
)

ADVANTAGES = [[1.0, -1.0], [0.0, 0.0]]


def local_teacher(model, vocab_size=VOCAB, **settings):
    return Teacher(functools.partial(score_locally, model), TeacherSettings(**settings), vocab_size, DataParallel())


def branching_groups(model):
    """Two groups of two-turn episodes, as `model` sampled them. One episode has an earlier branch."""
    rng = random.Random(0)
    system = tuple(rng.choices(range(VOCAB), k=20))
    groups = [[two_turn_episode(rng, (*system, task), model) for _ in range(2)] for task in (5, 6)]
    groups[0][1] = dataclasses.replace(groups[0][1], earlier_branches=(two_turn_episode(rng, system[:9], model),))
    return groups


@pytest.mark.parametrize(
    ("loss", "reward_weight", "budget"), [("cispo", 0.0, 1024), ("cispo", 0.5, 40), ("grpo", None, 1024)]
)
def test_the_kl_and_the_gradient_are_those_of_a_naive_version(tiny, loss, reward_weight, budget):
    policy = make_policy(tiny(), micro_batch_tokens=budget)
    teacher = make_policy(tiny("qwen3", 1), rank=0, micro_batch_tokens=budget)
    plain, plain_teacher = plain_model(policy), plain_model(teacher)
    groups = branching_groups(plain)

    log_ratios = []
    losses = []
    for group, group_advantages in zip(groups, ADVANTAGES, strict=True):
        for episode, advantage in zip(group, group_advantages, strict=True):
            for branch in episode.branches:
                logprobs = episode_logprobs(plain, branch)
                log_ratio = (logprobs - plain_logprobs(plain_teacher, branch.ids, branch.positions)).detach()
                weighted = advantage if reward_weight is None else reward_weight * advantage
                losses.append(-(weighted - 2 * log_ratio) * logprobs)
                log_ratios.append(log_ratio)
    torch.cat(losses).mean().backward()

    scores = local_teacher(teacher, kl_weight=2.0, reward_weight=reward_weight).score(groups)
    metrics, actual = intercept_update(make_trainer(policy, name=loss), groups, ADVANTAGES, scores)
    assert metrics["teacher_kl"] == pytest.approx(torch.cat(log_ratios).mean().item(), abs=1e-5)
    torch.testing.assert_close(actual, gradients(plain), **GRADIENT_TOLERANCE)
    assert not gradients(teacher.model)


def test_on_average_the_gradient_is_that_of_the_exact_reverse_kl(tiny):
    """Each possible next token is an episode, whose loss is weighted by its probability."""
    policy, teacher = make_policy(tiny()), make_policy(tiny("qwen3", 1), rank=0)
    plain = plain_model(policy)
    prompt = [9, 8, 7]
    ours, theirs = (m(torch.tensor([prompt])).logits[0, -1].log_softmax(-1) for m in (plain, plain_model(teacher)))
    (ours.exp() * (ours - theirs.detach())).sum().backward()

    def expected_loss(inputs):
        losses, metrics = make_loss(LossSettings())(inputs)
        return VOCAB * inputs.sampler_logprobs.exp() * losses, metrics

    groups = [[token_episode(prompt, [token], [logprob]) for token, logprob in enumerate(ours.tolist())]]
    trainer = Trainer(policy, expected_loss, LossSettings(), OptimSettings(), steps=1, temperature=1.0)
    _, actual = intercept_update(trainer, groups, [[0.0] * VOCAB], local_teacher(teacher).score(groups))
    torch.testing.assert_close(actual, gradients(plain), **GRADIENT_TOLERANCE)


def test_the_teacher_computes_a_shared_prefix_once(tiny):
    teacher = make_policy(tiny(), rank=0)
    groups = branching_groups(None)
    before = teacher.tokens_computed
    local_teacher(teacher).score(groups)

    inputs = [branch.ids[:-1] for group in groups for episode in group for branch in episode.branches]
    assert teacher.tokens_computed - before == count_distinct_tokens(inputs)


def test_an_id_from_the_policys_padding_never_reaches_the_teacher(tiny):
    teacher = make_policy(tiny(), rank=0)
    groups = [[token_episode([9, 8], [7, VOCAB + 3, 6]), token_episode([9, 8], [VOCAB])]]
    first, second = local_teacher(teacher).score(groups).log_ratios

    scored = plain_logprobs(plain_model(teacher), [9, 8, 7], [2]).item()
    assert first.tolist() == pytest.approx([-6 - scored, 0, 0], abs=1e-5)
    assert second.tolist() == [0]


def test_a_log_prob_that_is_not_finite_is_an_error():
    teacher = Teacher(lambda rows: [np.array([np.nan])], TeacherSettings(), VOCAB, DataParallel())
    with pytest.raises(RunError, match="not finite"):
        teacher.score([[token_episode([9], [7])]])
