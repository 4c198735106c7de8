"""agentrl data --results"""

import json

import pytest

from agentrl import Task
from agentrl.training.evaluation.verdicts import fingerprint
from tests.helpers.files import write_rows


@pytest.fixture
def data(cli, tmp_path):
    """Task N was solved in N of 4 samples. Task 5 has no result."""
    rows = [{"id": number, "prompt": f"Question {number}", "answers": ["7"]} for number in range(6)]
    data = write_rows(tmp_path / "tasks.jsonl", rows)
    replies = [{"id": n, "answer": "7" if sample < n else "8"} for n in range(5) for sample in range(4)]
    predictions = write_rows(tmp_path / "replies.jsonl", replies)
    flags = ["--predictions", predictions, "--samples=4", "--eval.limit=5", "--out", tmp_path / "results"]
    assert cli("eval", "--data", data, *flags)[0] == 0
    return data


def test_the_rows_in_the_range_are_kept_with_both_of_its_ends(cli, data, tmp_path):
    status, out, err = cli("data", data, "--results", tmp_path / "results", "--min-rate=0.25", "--max-rate=0.75")

    assert status == 0
    assert [json.loads(line)["id"] for line in out.splitlines()] == ["1", "2", "3"]
    assert "1 below, 1 above, 1 without a result" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("tasks.jsonl --min-rate=0.2", "need --results"),
        ("tasks.jsonl --results=results --max-rate=80", "from 0 to 1"),
        ("tasks.jsonl --results=results --min-rate=0.3 --max-rate=0.4", "no task has a pass rate"),
        ("tasks.jsonl --results=.", "agentrl eval --samples"),
        ("tasks.jsonl --results=replies.jsonl", "no result of agentrl eval"),
        ("other.jsonl --results=results", "results on other data"),
    ],
)
def test_bad_input_is_named(cli, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "other.jsonl", [{"id": 1, "prompt": "Another", "answers": ["7"]}])
    status, _, err = cli("data", *flags.split())
    assert status == 2
    assert message in err


def test_results_of_an_environment_that_took_no_answers_still_fit(cli, tmp_path):
    data = write_rows(tmp_path / "tasks.jsonl", [{"id": "a", "prompt": "Well?", "Expected Answer": "7"}])
    task = Task("a", ({"role": "user", "content": "Well?"},))
    results = write_rows(tmp_path / "results.jsonl", [{"id": "a", "task": fingerprint(task), "correct": True}])
    assert cli("data", data, "--results", results)[0] == 0
