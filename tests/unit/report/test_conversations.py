"""What the pages are given of an episode. The browser's tests hold what they show against the run folder."""

import pytest

from agentrl.report.conversations import conversation
from agentrl.report.outcomes import outcome, paying_terms, tool_error
from agentrl.report.replay.selection import Selection
from agentrl.rollout.rewards.terms import solves
from tests.helpers.files import ROOT
from tests.helpers.generated_runs import write_generated_run

STORED_RUNS = sorted(path.parent for path in ROOT.glob("tests/stored/*/run.json"))


@pytest.mark.parametrize("run", STORED_RUNS, ids=lambda run: run.name)
def test_the_episodes_of_every_stored_format_have_all_their_messages_and_turns(run):
    for stored in next(Selection().batches(run)):
        messages = [message for branch in conversation(stored)["branches"] for message in branch["messages"]]
        episode = stored.episode
        assert len(messages) == sum(len(branch.messages) for branch in episode.branches)
        turns = [(message["turn"]["number"], message["turn"]["tokens"]) for message in messages if "turn" in message]
        assert turns == [(number, len(turn.output_ids)) for number, turn in enumerate(episode.all_turns, 1)]


@pytest.mark.parametrize(("term", "full"), [("answer", 2.5), ("success", 1.0)])
@pytest.mark.parametrize("weight", [0, 1, 2, -1])
def test_the_outcome_that_stored_terms_tell_is_that_of_checking_again(tmp_path, term, full, weight):
    write_generated_run(tmp_path, steps=1, held_out=0, envs=["sums"])
    [episodes] = Selection().batches(tmp_path)
    solved = [solves(stored.episode) for stored in episodes]
    assert set(solved) == {True, False}
    for stored, is_solved in zip(episodes, solved, strict=True):
        stored.line["rewards"] = {term: weight * full * is_solved}

    paying = paying_terms(episodes)
    assert [outcome(stored, paying) for stored in episodes] == ["succeeded" if each else "failed" for each in solved]


@pytest.mark.parametrize(
    ("content", "error"),
    [
        ('{"error": "no such city"}', "no such city"),
        ("Error: card declined\nPlease fix your mistakes.", "Error: card declined"),
        ("Error executing tool pay: declined", "Error executing tool pay: declined"),
        ("An error occurred while running the tool.", "An error occurred while running the tool."),
        ("requests.HTTPError: 404", "requests.HTTPError: 404"),
        ('Traceback (most recent call last):\n  File "a.py"\nKeyError: 3\n', "KeyError: 3"),
        ('{"error": null}', None),
        ("Errors found: 0", None),
        ("Error handling is described in chapter 3.", None),
        ("a.py:3: raise ValueError: x", None),
    ],
)
def test_a_result_is_an_error_if_it_begins_as_one(content, error):
    assert tool_error({"role": "tool", "content": content}) == error
    assert tool_error({"role": "user", "content": content}) is None
