"""Playing stored episodes again: with their own replies (--check), and with a model's (--model)."""

import pytest

from agentrl.report.replay.check import RULE_CHANGED
from agentrl.runs.episodes import VERSION
from tests.helpers.episodes import call
from tests.helpers.replays import make_tally_add_squares, write_scripted_run


@pytest.fixture
def run(tiny, tmp_path):
    return write_scripted_run(tmp_path, tiny())


def test_check_passes_then_reports_each_difference(cli, run):
    status, out, _ = cli("replay", run, "--check")
    assert status == 0
    assert out == "All 8 episodes give the recorded observations and rewards.\n"

    status, out, err = cli("replay", run, "--check", "--step=1", "--reward.weights.answer=0")
    assert status == 1
    assert "1 of 4 episodes differ" in err
    assert out.split("\n") == [
        "train-1-0-0: reward/answer was 2.5, and is now 0.0",
        "train-1-0-0: the reward was 3.0, and is now 0.5",
        "",
    ]

    make_tally_add_squares(run)
    status, out, err = cli("replay", run, "--check")
    assert status == 1
    assert "4 of 8 episodes differ" in err
    assert 'train-2-0-0: message 5 (tally) was "5", and is now "13"' in out


def test_another_model_takes_over_from_a_turn_whose_context_is_the_recorded_one(cli, run, tiny):
    flags = ["replay", run, "--episode=train-1-0-0", "--model", tiny(seed=1), "--samples=3"]

    status, out, err = cli(*flags, "--turn=3")
    assert status == 0, err
    samples = out.split("── sample")[1:]
    assert len(samples) == 3
    for sample in samples:
        assert sample.count(f"⟦{call('tally', n=3)}") == 1
        assert 'state  {"sum": 5}' in sample
        assert "It is 5" not in sample
    third_turns = {sample.split("⟦")[3][:40] for sample in samples}
    assert len(third_turns) == 3

    _, out, _ = cli(*flags)  # from the first turn
    assert call("tally", n=2) not in out.partition("── sample")[2]

    status, _, _ = cli(*flags, "--turn=4")
    assert status == 2

    make_tally_add_squares(run)
    _, _, err = cli(*flags, "--turn=3")
    assert "not the recorded one" in err


@pytest.mark.parametrize("version", [2, VERSION])
def test_check_tells_a_changed_rule_from_a_changed_run(cli, tiny, tmp_path, monkeypatch, version):
    calls = [call("tally", n=2), call("tally", n=3)]
    with monkeypatch.context() as other_release:
        other_release.setattr("tests.helpers.replays.SCRIPTS", [[*calls, text] for text in ("4 or 5", "5")])
        other_release.setattr("agentrl.rollout.rewards.terms.answers_stated", lambda episode: ["5" in episode.answer])
        other_release.setattr("agentrl.runs.episodes.VERSION", version)
        run = write_scripted_run(tmp_path, tiny())

    status, out, err = cli("replay", run, "--check", "--step=1")
    if version == VERSION:
        assert (status, "1 of 2 episodes differ" in err, "rule" in out) == (1, True, False)
        return
    assert status == 0
    assert out.splitlines() == [
        f"train-1-0-0: {RULE_CHANGED}: success was true, and is now false",
        f"train-1-0-0: {RULE_CHANGED}: reward/answer was 2.5, and is now 0.0",
        f"train-1-0-0: {RULE_CHANGED}: the reward was 3.0, and is now 0.5",
        "The run is intact, but the rule for what is right has changed since it was made: 1 of 2 episodes are now "
        "judged otherwise.",
    ]
    assert "2 of 2 episodes differ" in cli("replay", run, "--check", "--step=1", "--reward.weights.answer=0")[2]
    make_tally_add_squares(run)
    assert "2 of 2 episodes differ" in cli("replay", run, "--check", "--step=1")[2]
