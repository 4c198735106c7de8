"""Choosing stored episodes and showing them on the terminal."""

import io
import re
import subprocess
import sys

import pytest

from tests.helpers.episodes import call
from tests.helpers.replays import HOSTILE_AS_SHOWN, shown_ids, write_scripted_run
from tests.helpers.runs import toy_flags


@pytest.fixture
def run(tiny, tmp_path):
    return write_scripted_run(tmp_path, tiny())


def test_replay_shows_all_of_an_episode_and_loads_no_model(run):
    command = [sys.executable, "-X", "importtime", "-m", "agentrl", "replay", run, "--episode=train-1-0-0"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)

    assert not re.search(r"\| +(torch|transformers)$", result.stderr, re.MULTILINE)
    in_order = [
        "Add 2 and 3.<|im_end|>",
        f"assistant\n⟦{call('tally', n=2)}<|im_end|>⟧",
        'call  tally {"n": 3}',
        "observation  5",
        "⟦It is 5.<|im_end|>⟧",
        "answer 5",
        "+3.00",
        "answer +2.50",
        "advantage  +1.",
    ]
    assert re.search(".*".join(map(re.escape, in_order)), result.stdout, re.DOTALL), result.stdout


@pytest.mark.parametrize(
    ("flags", "ids"),
    [
        ("--step 2", "2-0-0 2-0-1 2-0-2 2-0-3"),
        ("--episode sum --limit 2", "1-0-0 1-0-1"),
        ("--episode train-2-0 --tool echo", "2-0-2"),
        ("--stop length", "1-0-3 2-0-3"),
        ("--min-reward 2", "1-0-0 2-0-0"),
        ("--step 1 --max-reward -1", "1-0-3"),
    ],
)
def test_filters_choose_the_episodes_that_are_shown(cli, run, flags, ids):
    _, out, _ = cli("replay", run, *flags.split())
    assert shown_ids(out) == [f"train-{name}" for name in ids.split()]


@pytest.mark.parametrize("flags", ["--step 9", "--episode none --check", "--turn 1", "--stpe 1", "--model m"])
def test_bad_requests_exit_2(cli, run, flags):
    status, out, _ = cli("replay", run, *flags.split())
    assert status == 2
    assert out == ""


def test_the_report_overwrites_no_other_kind_of_file(cli, run):
    _, _, err = cli("replay", run, "--html", run / "metrics.jsonl")
    assert "would overwrite" in err


def test_a_folder_that_is_no_run_is_refused(cli, run):
    _, _, err = cli("replay", run.parent)
    assert "no run.json" in err


def test_an_evaluation_is_refused_with_where_its_replies_are(cli, tmp_path):
    (tmp_path / "results.jsonl").touch()
    _, _, err = cli("replay", tmp_path)
    assert "holds an evaluation" in err


def test_a_damaged_episode_is_named_by_file_and_line(cli, run):
    file = run / "episodes/train-000001.jsonl"
    file.write_bytes(file.read_bytes()[:-40])

    status, _, err = cli("replay", run)
    assert status == 2
    assert "train-000001.jsonl:4: this episode is damaged" in err


def test_text_stays_text_on_a_colour_terminal(cli, run, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")

    _, out, _ = cli("replay", run, "--step=2")
    assert "\x1b[1;32m⟦It is 5.<|im_end|>⟧\x1b[0m" in out
    assert "\x1b[2J" not in out
    assert HOSTILE_AS_SHOWN in out


def test_stepping_through_turns_goes_on_at_enter_and_ends_at_q(cli, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("\nq\n"))

    _, out, _ = cli("replay", run, "--turns")
    assert out.count("⟦") == 2
    assert "It is 5" not in out


def test_debug_shows_a_group_at_its_interval_as_replay_does(cli, tiny, tmp_path):
    status, out, err = cli(*toy_flags(tmp_path, tiny(), 5), "--debug")
    assert status == 0
    assert shown_ids(out) == []
    steps = [episode_id.split("-")[1] for episode_id in shown_ids(err)]
    assert steps == ["1"] * 4 + ["5"] * 4

    first_group = shown_ids(err)[0].removesuffix("-0")
    _, replayed, _ = cli("replay", tmp_path / "run", "--episode", first_group)
    assert replayed in err
