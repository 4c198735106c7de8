"""TextArena's games. The word games are left out, since they download their word lists."""

import random

import pytest

from tests.helpers.other_envs import play_one, play_together, require_package, tasks_of, train_one_step
from tests.helpers.recipes import refusal_before_loading


@pytest.fixture(autouse=True)
def package():
    require_package("textarena")


def test_only_a_win_succeeds_and_is_paid():
    task = tasks_of("text_game", "heldout")[0]
    number = random.Random(task.extra["seed"]).randint(1, 20)
    near = number + 1 if number < 20 else 19

    won = play_one("text_game", task, [f"I say [{near}]", str(number)])
    assert (won.success, won.reward) == (True, 1)
    assert won.messages[2]["content"] in ("The target number is lower.", "The target number is higher.")

    repeated = play_one("text_game", task, [f"[{near}]"] * 3)
    assert repeated.state["score"] > 0.9
    assert (repeated.success, repeated.reward) == (False, -0.5)

    too_slow = play_one("text_game", task, [f"[{near}]", "[1]", "[20]"], config={"max_turns": 1})
    assert too_slow.state["score"] > 0
    assert (too_slow.success, too_slow.reward) == (False, 0)


def test_a_games_draws_depend_only_on_its_seed():
    first, second = tasks_of("text_game", "train", game="2048-v0")[:2]
    moves = ["[left]", "[up]", "[right]", "[down]"] * 2
    alone = play_one("text_game", first, moves, game="2048-v0")

    before = random.getstate()
    together = play_together("text_game", [(first, moves), (second, moves), (first, moves)], game="2048-v0")
    assert together[0].messages == together[2].messages == alone.messages != together[1].messages
    assert random.getstate() == before


@pytest.mark.parametrize("game", ["Countdown-v0", "Cryptarithm-v0", "LogicPuzzle-v0", "RushHour-v0", "Slitherlink-v0"])
def test_games_that_print_or_mix_up_their_messages_are_played(capsys, game):
    episode = play_one("text_game", tasks_of("text_game", "train", game=game)[0], ["Hello", "Hello"], game=game)
    assert "invalid move" in episode.messages[2]["content"]
    assert (episode.success, episode.reward) == (False, -0.5)
    assert capsys.readouterr().out == ""


def test_the_splits_have_different_seeds():
    train, held_out = ({task.extra["seed"] for task in tasks_of("text_game", split)} for split in ("train", "heldout"))
    assert (len(train), len(held_out), len(train & held_out)) == (1000, 100, 0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env_args.game TowerOfHanoy", "has no game TowerOfHanoy. The closest are: TowerOfHanoi-v0"),
        ("--config text_game --env_args.game TowerOfHanoi-v0", "replaces a recipe's). It takes: num_disks"),
        ("--env_args.game TicTacToe-v0", "TicTacToe-v0 does not start with one player"),
        ("--env_args.game Set-v0", "can't be won"),
        ('--env_args.config {"top":3}', "unexpected keyword argument 'top'"),
    ],
)
def test_bad_settings_are_refused(cli, monkeypatch, tiny, tmp_path, flags, message):
    assert message in refusal_before_loading(cli, monkeypatch, tiny(), tmp_path, f"--env text_game {flags}")


def test_the_recipe_trains(cli, terse, tmp_path):
    _, episodes = train_one_step(cli, tmp_path, terse, "text_game", "--env_args.train_tasks=8")
    assert all("between 1 and 7" in episode.messages[0]["content"] for episode in episodes)
    assert any(len(episode.turns) > 1 for episode in episodes)
