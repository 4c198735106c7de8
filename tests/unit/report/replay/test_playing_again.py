"""Playing stored episodes again: with their own replies (--check), and with a model's (--model)."""

import pytest

from agentrl.report.replay.old_answer_rule import answers_stated_then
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


def test_check_tells_a_changed_rule_for_answers_from_a_changed_run(cli, tiny, tmp_path, monkeypatch):
    calls = [call("tally", n=2), call("tally", n=3)]
    with monkeypatch.context() as older_release:
        older_release.setattr(
            "tests.helpers.replays.SCRIPTS", [[*calls, text] for text in ("-$5", "5. I used 7 tools.", "5")]
        )
        for module in ("rewards.terms", "evaluation.verdicts"):
            older_release.setattr(f"agentrl.{module}.answers_stated", answers_stated_then)
        run = write_scripted_run(tmp_path, tiny())

    status, out, _ = cli("replay", run, "--check", "--step=1")
    assert status == 0
    assert out.splitlines() == [
        "train-1-0-0: the rule for answers has changed since this run: reward/answer was 2.5, and is now 0.0",
        "train-1-0-1: the rule for answers has changed since this run: reward/answer was 0.0, and is now 2.5",
        "The run is intact, but the rule for answers has changed since it was made: 2 of 3 episodes are now judged "
        "otherwise.",
    ]
    assert "3 of 3 episodes differ" in cli("replay", run, "--check", "--step=1", "--reward.weights.calls=2")[2]
