"""How reward terms are weighed and added up, and what happens when one fails."""

import dataclasses
import math

import pytest

from agentrl.errors import RunError
from agentrl.training.setup.env_classes import load_environment
from tests.helpers.episodes import MINIMIND, ask, make_runner, play
from tests.helpers.rewards import GOLD, RIGHT_CALL


def runner_with_only(reward):
    class Env(load_environment("tools")):
        rewards = (reward,)

    return make_runner(env=Env)


def test_terms_are_weighted_and_the_sum_is_clipped(builtin_tools):
    runner = make_runner(builtin_tools, reward=dataclasses.replace(MINIMIND, weights={"answer": 2.0, "format": 4.0}))

    good = play(runner, [RIGHT_CALL, "42"], ask(**GOLD))
    assert good.rewards["answer"] == 5
    assert good.reward == 3

    bad = play(runner, ["</tool_call>" * 3], ask(**GOLD))
    assert bad.rewards["format"] == -6
    assert bad.reward == -3


@pytest.mark.parametrize(
    "broken", [lambda _: 1 / 0, lambda _: [math.nan], lambda _: []], ids=["raises", "not finite", "too few"]
)
def test_a_failing_reward_stops_the_run_and_never_scores(broken):
    with pytest.raises(RunError, match="1 of 1 episodes failed: the reward <lambda> failed"):
        play(runner_with_only(broken), ["Hello."])


def test_an_async_reward_that_fails_once_is_tried_again():
    results = [None, [0.75]]

    async def judge(episodes):
        return results.pop(0)

    episode = play(runner_with_only(judge), ["Hello."])
    assert episode.rewards == {"judge": 0.75}
