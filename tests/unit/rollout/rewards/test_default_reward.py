"""What `--env tools` pays with the default settings."""

import itertools

from agentrl import Call
from agentrl.config.parsing import parse_config
from agentrl.config.settings import RewardSettings
from agentrl.training.setup.env_classes import load_environment
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.recipes import metric_lines

WEATHER = call("get_current_weather", location="Paris")
SUM = call("calculate_math", expression="1")


def test_the_number_of_calls_is_not_judged_where_the_task_lists_none(builtin_tools):
    runner = make_runner(builtin_tools, turns=4)
    rewards = {play(runner, [*[WEATHER] * count, "It is 42."], ask(answers=("42",))).reward for count in range(4)}
    assert rewards == {1.25}


def test_without_gold_a_call_scores_no_less_than_saying_done(builtin_tools):
    runner = make_runner(builtin_tools)
    assert play(runner, [WEATHER, "Done"]).reward == play(runner, ["Done"]).reward


def test_a_success_outscores_every_failure_and_finishing_outscores_not_finishing(builtin_tools):
    runner = make_runner(builtin_tools, turns=3)
    gold = (Call("get_current_weather", {"location": "Paris"}),)
    steps = [WEATHER, SUM, WEATHER + SUM, WEATHER.removesuffix("</tool_call>"), "<tool_call>{</tool_call>"]
    scripts = [[*calls, end] for n in range(3) for calls in itertools.product(steps, repeat=n) for end in ("42", "7")]
    scripts += [[first, SUM, SUM] for first in steps]
    for task in (ask(calls=gold), ask(calls=gold, answers=("42",)), ask(calls=(), answers=("42",))):
        episodes = [play(runner, script, task) for script in scripts]
        successes = [episode.reward for episode in episodes if episode.success]
        finished = [episode.reward for episode in episodes if not episode.success and episode.stop == "done"]
        unfinished = [episode.reward for episode in episodes if not episode.success and episode.stop != "done"]
        assert min(successes) > max(finished)
        assert min(finished) > max(unfinished)


def test_a_users_reward_is_clipped_only_if_that_is_asked_for():
    class Generous(load_environment("tools")):
        rewards = (lambda episode: 15,)

    assert play(make_runner(env=Generous), ["Done"]).reward == 15
    assert play(make_runner(env=Generous, reward=RewardSettings(clip=3)), ["Done"]).reward == 3


def test_a_built_in_term_may_be_named_again_and_minimind_keeps_its_own(cli, tiny, tmp_path):
    flags = ["--steps=1", "--batch=1", "--rollout.max_new_tokens=2", "--eval.every=0", "--model", tiny()]
    assert cli("train", *flags, "--reward.functions=success", "--out", tmp_path / "default")[0] == 0
    assert cli("train", *flags, "--config=minimind", "--reward.model=null", "--out", tmp_path / "minimind")[0] == 0

    default, minimind = ({*metric_lines(tmp_path / name)[0]} for name in ("default", "minimind"))
    assert {name for name in default - minimind if "/" in name} == {
        f"reward/{term}" for term in ("success", "progress", "malformed")
    }
    assert "reward/calls" in minimind - default
    assert parse_config(["--config=minimind"]).reward.clip == 3
