"""Verdicts on episodes that went through the rollout loop."""

import dataclasses

import pytest

from agentrl import Call, is_correct
from agentrl.episode import StopReason
from agentrl.training.evaluation.report import held_out_metrics, mean_metrics
from agentrl.training.evaluation.verdicts import judge_groups, verdict
from tests.helpers.episodes import ask, call, make_runner, play


def test_accuracy_counts_only_what_a_row_states(builtin_tools):
    runner = make_runner(builtin_tools)
    task = ask(calls=(Call("calculate_math", {"expression": "6*7"}),), answers=("42",))
    right = play(runner, [call("calculate_math", expression="6*7"), "42"], task)
    guessed = play(runner, ["42"], task)
    small_talk = play(runner, ["Hello."])

    metrics = mean_metrics(judge_groups([[right], [guessed], [small_talk]]))
    assert metrics["rows"] == 3
    assert metrics["answer_accuracy"] == 1
    assert metrics["call_accuracy"] == 0.5
    assert metrics["accuracy"] == 0.5
    assert mean_metrics(judge_groups([[small_talk]]))["answer_accuracy"] is None


@pytest.mark.parametrize(
    ("state", "stop", "mistake"),
    [
        ({"failure": "wrong\norder"}, StopReason.DONE, "wrong order"),
        ({"failure": "x" * 1000}, StopReason.DONE, "x" * 100),
        ({"failure": {"code": 3}}, StopReason.DONE, "did not succeed"),
        ({}, StopReason.DONE, "did not succeed"),
        ({"failure": "wrong order"}, StopReason.TURNS, "ran out of turns"),
    ],
)
def test_an_environment_can_name_why_an_episode_failed(state, stop, mistake):
    episode = dataclasses.replace(play(make_runner(), ["Done."]), state=state, stop=stop)
    assert verdict(dataclasses.replace(episode, success=False))["mistakes"] == [mistake]
    assert verdict(dataclasses.replace(episode, success=True))["mistakes"] == []


def test_bfcl_loose_strings_pass_but_earn_less_than_exact_ones():
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"type": "string"}}}}}
    extra = {"possible_answer": [{"f": {"n": ["3", "three"]}}], "single_turn": True}
    task = ask(tools=(tool,), calls=(Call("f", {"n": "3"}),), extra=extra)

    loose = play(make_runner(), [call("f", n="-3")], task)
    assert verdict(loose)["correct"] is True
    assert (loose.reward, is_correct(loose)) == (0, False)
    assert held_out_metrics([[loose]])["accuracy"] == 1

    exact = play(make_runner(), [call("f", n="three")], task)
    assert verdict(exact)["correct"] is True
    assert exact.reward == 1.25


def test_calls_that_nothing_can_run_end_the_episode():
    task = ask(tools=({"type": "function", "function": {"name": "g"}},), calls=(Call("g", {}),))
    episode = play(make_runner(), [call("g"), call("g")], task)
    assert verdict(episode)["correct"]
