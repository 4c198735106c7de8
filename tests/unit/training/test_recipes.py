"""The RL recipes, and the user's own loss and advantage functions, through the command."""

import math

import pytest

from agentrl.runs.episodes import read_stored
from agentrl.runs.records import episode_file
from tests.helpers.recipes import metric_lines, refusal_before_loading
from tests.helpers.runs import toy_flags

# Only the tasks 1 and 2 have rewards that differ: 0, 1, 0, 1.
TWO_UNEQUAL_GROUPS = """
def alternating(episodes):
    return [index % 2 if episode.task.id in "12" else 0 for index, episode in enumerate(episodes)]
"""

USER_FUNCTIONS = """
def reinforce(inputs):
    length = inputs.episode_sum(inputs.logprobs * 0 + 1)
    return -inputs.advantages * inputs.logprobs, {"length": length}

def centred(groups):
    advantages = []
    for group in groups:
        mean = sum(episode.reward for episode in group) / len(group)
        advantages.append([episode.reward - mean for episode in group])
    return advantages

def mean(inputs):
    return inputs.logprobs.mean()

def constant(inputs):
    return inputs.advantages

def flat(groups):
    return [[0.0] for group in groups]

def nan(groups):
    return [[float("nan")] * len(group) for group in groups]
"""


@pytest.fixture
def user_file(tmp_path):
    path = tmp_path / "functions.py"
    path.write_text(USER_FUNCTIONS)
    return path


def test_scalerl_leaves_equal_groups_out_of_the_deviation(cli, tiny, tmp_path):
    reward_file = tmp_path / "rewards.py"
    reward_file.write_text(TWO_UNEQUAL_GROUPS)
    flags = [f"--reward.functions={reward_file}:alternating", "--reward.weights.low_ids=0", "--batch=4"]
    status, _, err = cli(*toy_flags(tmp_path, tiny(), 1), *flags, "--config=scalerl")
    assert status == 0, err

    stored_episodes = read_stored(episode_file(tmp_path / "run", "train", 1))
    advantages = [abs(stored.line["advantage"]) for stored in stored_episodes]
    assert advantages == pytest.approx([0.5 / math.sqrt(2 / 7)] * 8, abs=1e-4)


def test_a_users_loss_and_advantage_give_the_update_that_they_describe(cli, tiny, tmp_path, user_file):
    flags = toy_flags(tmp_path, tiny(), 1)
    status, _, err = cli(*flags, f"--loss.name={user_file}:reinforce", f"--loss.advantage={user_file}:centred")
    assert status == 0, err
    status, _, err = cli(*flags, "--loss.scale=none", "--out", tmp_path / "cispo")
    assert status == 0, err

    [custom] = metric_lines(tmp_path / "run")
    [built_in] = metric_lines(tmp_path / "cispo")
    assert custom["grad_norm"] == pytest.approx(built_in["grad_norm"], rel=1e-3)
    assert custom["loss/length"] == pytest.approx(6, rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "function", "message"),
    [
        ("loss.name", "mean", "one value for each token"),
        ("loss.name", "constant", "no gradient"),
        ("loss.advantage", "flat", "for each episode"),
        ("loss.advantage", "nan", "finite"),
    ],
)
def test_a_users_function_that_gives_the_wrong_thing_stops_the_run(
    cli, tiny, tmp_path, user_file, setting, function, message
):
    status, _, err = cli(*toy_flags(tmp_path, tiny(), 1), f"--{setting}={user_file}:{function}")
    assert status == 1, err
    assert message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--config rlhf --reward.model null", "--reward.model"),
        ("--loss.kl reward", "needs a critic"),
        ("--loss.name dapo", "must be one of"),
        ("--loss.name nowhere.py:f", "no file nowhere.py"),
        ("--config ppo --critic.model ./nowhere", "critic.model"),
    ],
)
def test_what_does_not_fit_is_refused_before_the_model_loads(cli, tiny, tmp_path, monkeypatch, flags, message):
    assert message in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, flags)
