"""What the report says that a run has learned, and what it advises."""

import pytest

from agentrl.report.replay.selection import Selection
from agentrl.report.run_data import file_data
from agentrl.runs.records import episode_file
from tests.helpers.compared_runs import write_run
from tests.helpers.files import read_lines, write_rows


@pytest.mark.parametrize(
    ("solved_by_step", "verdict", "advice"),
    [
        ({0: range(5), 4: range(20)}, "better", ["--steps 8", "one seed"]),
        ({0: range(5), 2: range(30), 4: range(20)}, "better", ["Step 2 scored best, with 0.75", "one seed"]),
        ({0: range(5), 4: range(40)}, "better", ["all but solved", "one seed"]),
        ({0: range(5), 4: range(9)}, "unclear", ["more held-out tasks"]),
        ({0: range(20), 4: range(5)}, "worse", ["Step 0 scored best", "got worse"]),
        ({0: range(5)}, "untested", []),
        ({}, None, ["--eval.data"]),
    ],
)
def test_the_verdict_and_the_advice_follow_the_evaluations(tmp_path, solved_by_step, verdict, advice):
    run = write_run(tmp_path / "run", solved_by_step)
    (run / "best").mkdir()
    data = file_data(run, Selection())
    assert (data["learning"] and data["learning"]["verdict"]) == verdict
    assert all(words in sentence for words, sentence in zip(advice, data["advice"], strict=True))
    assert str(tmp_path) not in str(data)


def test_evaluations_on_other_tasks_are_not_compared(tmp_path):
    run = write_run(tmp_path / "run", {0: [], 2: range(20), 4: range(21)})
    lines = read_lines(run / "metrics.jsonl")
    write_rows(run / "metrics.jsonl", [lines[0], lines[0] | {"phase": "eval_again"}, *lines[1:]])
    learning = file_data(run, Selection())["learning"]
    assert (learning["steps"], learning["values"], learning["verdict"]) == ([2, 4], [0.5, 0.525], "unclear")


def test_without_stored_episodes_there_are_figures_but_no_test(tmp_path):
    run = write_run(tmp_path / "run", {0: [], 4: range(20)})
    episode_file(run, "eval", 0).unlink()
    learning = file_data(run, Selection())["learning"]
    assert (learning["values"], learning["verdict"], "test" in learning) == ([0, 0.5], "untested", False)


def test_a_folder_of_runs_is_refused_with_a_run_that_can_be_named(cli, tmp_path):
    run = write_run(tmp_path / "runs/a", {0: []})
    status, _, error = cli("replay", run.parent, "--html", tmp_path / "report.html")
    assert status == 2
    assert f"Name one of its runs, such as {run}," in error


def test_a_filtered_report_holds_no_other_tasks(tmp_path):
    data = file_data(write_run(tmp_path / "run", {0: [], 4: range(20)}), Selection(episode="t3"))
    assert data["learning"]["verdict"] == "better"
    assert list(data["packOfGroup"]) == ["eval-0-3", "eval-4-3"]
    assert "Task 7" not in str(data)
