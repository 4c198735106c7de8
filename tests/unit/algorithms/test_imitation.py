"""Imitating each group's best rollout (`loss.advantage best`)."""

import dataclasses
from operator import attrgetter

import pytest
import torch

from agentrl import Task
from agentrl.algorithms.imitation import Ranking
from agentrl.config.parsing import parse_config
from agentrl.config.settings import OptimSettings
from agentrl.errors import InputError
from tests.helpers.episodes import token_episode
from tests.helpers.models import gradients, make_policy, plain_model
from tests.helpers.trainers import GRADIENT_TOLERANCE, episode_logprobs, intercept_update, make_groups, make_trainer


def ended(success, reward, logprob=-1, **fields):
    return dataclasses.replace(token_episode([3], [7], [logprob]), success=success, reward=reward, **fields)


def graded(*rewards, **fields):
    return [ended(None, reward, **fields) for reward in rewards]


def judge(groups, max_surprise=None):
    """The advantages, and whether each group should grow."""
    ranking = Ranking(groups, attrgetter("success"), max_surprise)
    return [ranking.advantages(group) for group in groups], [ranking.lacks_success(group) for group in groups]


def test_the_best_paid_success_is_imitated_and_of_equals_the_likeliest():
    group = [ended(False, 0, -0.1), ended(True, 2, -9), ended(True, 2, -2), ended(True, 1, -1)]
    assert judge([group]) == ([[0, 0, 1, 0]], [False])


def test_a_rare_success_pulls_as_hard_as_a_common_one():
    common, rare = [ended(False, 0), ended(True, 1)], [*[ended(False, 0) for _ in range(31)], ended(True, 1)]
    assert [max(advantages) for advantages in judge([common, rare])[0]] == [1, 1]


def test_a_failure_pulls_by_its_lead_and_its_group_still_grows():
    groups = [[ended(False, 0.25), ended(False, 0)], [ended(False, 0), ended(False, 0)], [ended(True, 1)]]
    assert judge(groups) == ([[0.25, 0], [0, 0], [1]], [True, True, False])


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1000, -5000), (1e-3, 7)])
def test_graded_rewards_are_judged_against_the_batch_on_any_scale(scale, shift):
    rewards = [(0, 1), (0.1, 0.6), (0.5, 0.51), (0.5, 0.5)]
    advantages, grows = judge([graded(*(shift + scale * reward for reward in group)) for group in rewards])
    assert advantages == [pytest.approx(group, abs=1e-6) for group in ([0, 1], [0, 0.5], [0, 0.01], [0, 0])]
    assert grows == [False, False, True, True]


def test_a_batch_of_equal_rewards_without_a_notion_of_success_teaches_nothing():
    assert judge([graded(2, 2), graded(2, 2)]) == ([[0, 0], [0, 0]], [True, True])


def test_an_open_ended_task_among_checked_ones_does_not_grow():
    assert judge([[ended(True, 1), ended(False, 0)], graded(0, 0)]) == ([[1, 0], [0, 0]], [False, False])


def test_what_a_search_found_is_in_every_update(tiny):
    groups = [[dataclasses.replace(group[0], success=True)] for group in make_groups()]
    groups[1] = [dataclasses.replace(groups[1][0], searched=True)]
    trainer = make_trainer(make_policy(tiny()), OptimSettings(minibatch=1), advantage="best")
    minibatches = trainer.prepare(groups, trainer.estimate_advantages(groups)).minibatches
    first, find, last = (group[0].ids for group in groups)
    assert [{sample.row.ids for sample in samples} for samples in minibatches] == [{first, find}, {find}, {last, find}]


def test_each_environment_of_a_mix_has_its_own_scale():
    small, large = (Task("t", (), env=name) for name in "ab")
    assert judge([graded(0, 1, task=small), graded(0, 100, task=large)])[0] == [[0, 1], [0, 1]]


def test_of_equal_successes_one_without_help_is_imitated():
    assert judge([[ended(True, 1, -0.1, hint="So."), ended(True, 1, -5)]])[0] == [[0, 1]]


@pytest.mark.parametrize(("logprob", "counts"), [(-8.5, True), (-9.5, False)])
def test_a_fluke_is_not_imitated_and_does_not_stop_a_group_from_growing(logprob, counts):
    assert judge([[ended(False, 0, -1), ended(True, 1, logprob)]], max_surprise=8) == ([[0, counts]], [not counts])


@pytest.mark.parametrize("aid", [{}, {"hint": "So."}, {"searched": True}])
def test_the_update_is_that_of_sft_on_each_groups_best_episode_alone(tiny, aid):
    """An aided episode has log-probs that the policy never gave, which must not weigh it."""
    policy = make_policy(tiny())
    model = plain_model(policy)
    solved, failed, _ = [[dataclasses.replace(e, success=False) for e in group] for group in make_groups(model)]
    source = make_groups()[0][1] if aid else solved[1]
    solved[1] = dataclasses.replace(source, success=True, reward=1.0, **aid)

    (-episode_logprobs(model, solved[1]).mean()).backward()
    trainer = make_trainer(policy, advantage="best")
    metrics, ours = intercept_update(trainer, [solved, failed], trainer.estimate_advantages([solved, failed]))

    torch.testing.assert_close(ours, gradients(model), **GRADIENT_TOLERANCE)
    assert metrics["tokens_computed"] == len(solved[1].ids) - 1
    assert metrics["logprob_gap"] is None if aid else metrics["logprob_gap"] < 1e-4


def test_max_surprise_is_refused_where_nothing_reads_it():
    with pytest.raises(InputError, match="advantage best"):
        parse_config(["--loss.max_surprise=8", "--loss.advantage=group"])
