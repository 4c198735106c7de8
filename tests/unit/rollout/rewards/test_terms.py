"""The built-in reward terms, on scripted episodes."""

import pytest

from agentrl.rollout.rewards.terms import TERMS
from tests.helpers.episodes import MINIMIND, ask, call, make_runner, play
from tests.helpers.rewards import GOLD, RIGHT_CALL

NO_PENALTIES = {"format": 0, "repetition": 0, "unfinished": 0}


@pytest.mark.parametrize(
    ("task", "replies", "terms"),
    [
        (GOLD, [RIGHT_CALL, "It is 42."], {"calls": 0.5, "answer": 2.5}),
        (GOLD, [RIGHT_CALL, "no idea"], {"calls": 0.5, "answer": 0}),  # the tool said 42, the model did not
        (GOLD, [RIGHT_CALL, "<think>42</think>no idea"], {"calls": 0.5, "answer": 0}),
        (GOLD, [call("get_current_weather", location="41 42 43"), "41 42 43"], {"calls": 0.5, "answer": 0}),
        (GOLD, [RIGHT_CALL, "6 sevens, or 7 sixes: 42."], {"calls": 0.5, "answer": 2.5}),
        (GOLD, ["It is 42."], {"calls": -0.5, "answer": 2.5}),
        (GOLD, ["A fine question, with a fine long answer."], {"calls": -0.5, "answer": 0}),
        (GOLD, [RIGHT_CALL * 3, "42"], {"calls": -1, "answer": 2.5}),
        (GOLD, [call("calculate_math", expression=6), "42"], {"calls": -1, "answer": 2.5}),
        (GOLD, [RIGHT_CALL] * 3, {"calls": -1, "answer": 0, "unfinished": -0.5}),
        (GOLD, [RIGHT_CALL, "</tool_call>42</tool_call>"], {"calls": 0.5, "answer": 2.5, "format": -1}),
        ({"answers": ("42", "Paris")}, [RIGHT_CALL * 2, "42"], {"calls": 0.5, "answer": 1.25}),
        ({"calls": (), "answers": ("42",)}, ["42"], {"calls": 0.5, "answer": 2.5}),
        ({}, ["Hello there."], {"length": 0.5}),
        ({}, ["Hi"], {"length": -0.5}),
        ({"calls": ()}, [RIGHT_CALL, "Hello there."], {"length": 0.5, "calls": -0.5}),
        ({}, ["a b c d a b c"], {"length": 0.5, "repetition": -0.2}),
        ({}, ["go " * 20], {"length": 0.5, "repetition": -0.5}),
        ({}, ["<think>They greet me, so I greet back.</think>Hello."], {"length": 0.5, "thinking": 1.25}),
        ({}, ["<think>Hm.</think></think>Hello."], {"length": 0.5, "thinking": -0.75}),
    ],
)
def test_an_episode_earns_the_terms_that_apply_to_its_task(builtin_tools, task, replies, terms):
    episode = play(make_runner(builtin_tools, reward=MINIMIND), replies, ask(**task))

    assert episode.rewards == pytest.approx(NO_PENALTIES | terms)
    assert episode.reward == pytest.approx(sum(terms.values()))


@pytest.mark.parametrize(
    ("replies", "penalty"),
    [([RIGHT_CALL, "42"], 0), ([call("calculate_math", expression="7 * 6"), "42"], -1), (["42"], -1)],
)
def test_arguments_charges_for_a_valid_call_that_is_not_the_tasks(builtin_tools, replies, penalty):
    episode = play(make_runner(builtin_tools), replies, ask(**GOLD))
    assert "arguments" not in episode.rewards  # MiniMind's reward stays as it is
    assert TERMS["arguments"](episode) == penalty
