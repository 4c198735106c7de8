"""Imitating each group's best success (`loss.advantage best`)."""

import dataclasses

import pytest
import torch

from agentrl.algorithms.advantages import estimate_advantages
from agentrl.algorithms.imitation import best_episode
from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.train.groups import lacks_success
from tests.helpers.episodes import token_episode
from tests.helpers.models import gradients, make_policy, plain_model
from tests.helpers.trainers import GRADIENT_TOLERANCE, episode_logprobs, intercept_update, make_groups, make_trainer


def ended(success, reward, logprob):
    return dataclasses.replace(token_episode([3], [7], [logprob]), success=success, reward=reward)


def test_the_best_paid_success_is_imitated_and_of_equals_the_likeliest():
    group = [ended(False, 3, -0.1), ended(True, 1, -9), ended(True, 1, -2), ended(True, 0, -1)]
    assert best_episode(group) is group[2]
    assert best_episode([ended(False, 1, -1), ended(False, 2, -1)]) is None


def test_where_success_is_unknown_only_a_better_reward_is_imitated():
    group = [ended(None, -1, -1), ended(None, 0.5, -3)]
    assert best_episode(group) is group[1]
    assert best_episode([ended(None, 2, -1), ended(None, 2, -3)]) is None


@pytest.mark.parametrize(("logprob", "counts"), [(-8.5, True), (-9.5, False)])
def test_a_fluke_is_not_imitated_and_does_not_stop_a_group_from_growing(logprob, counts):
    group = [ended(False, 0, -1), ended(True, 1, logprob)]
    config = parse_config(["--loss.advantage=best", "--loss.max_surprise=8"])

    assert estimate_advantages([group], config.loss) == [[[0.0], [2.0 * counts]]]
    assert lacks_success(config, group) != counts


def test_the_update_is_that_of_sft_on_each_groups_best_episode_alone(tiny):
    policy = make_policy(tiny())
    model = plain_model(policy)
    solved, failed, _ = [[dataclasses.replace(e, success=False) for e in group] for group in make_groups(model)]
    solved[1] = dataclasses.replace(solved[1], success=True)

    num_tokens = sum(len(episode.positions) for episode in solved + failed)
    (-len(solved) * episode_logprobs(model, solved[1]).sum() / num_tokens).backward()
    trainer = make_trainer(policy, advantage="best", ratio_min=1.0, ratio_max=1.0)
    tokens_before = policy.tokens_computed
    _, ours = intercept_update(trainer, [solved, failed], trainer.estimate_advantages([solved, failed]))

    torch.testing.assert_close(ours, gradients(model), **GRADIENT_TOLERANCE)
    assert policy.tokens_computed - tokens_before == len(solved[1].ids) - 1


def test_max_surprise_is_refused_where_nothing_reads_it():
    with pytest.raises(InputError, match="advantage best"):
        parse_config(["--loss.max_surprise=8"])
