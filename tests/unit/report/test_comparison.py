"""agentrl compare"""

import json

import pytest

from tests.helpers.compared_runs import write_run
from tests.helpers.files import ROOT, read_lines, write_rows


def seeded_runs(folder, name, finals, **settings):
    """One for each number of tasks that are solved in the end."""
    return [
        write_run(
            folder / f"{name}-{seed}", {0: range(4), 1: range(solved + 2), 2: range(solved)}, seed=seed, **settings
        )
        for seed, solved in enumerate(finals)
    ]


def compare(cli, *arguments):
    status, out, err = cli("compare", *arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def test_seeds_are_one_row_and_only_clear_differences_are_told_apart(cli, tmp_path):
    runs = seeded_runs(tmp_path, "low", [10, 12], optim={"lr": 1e-5})
    runs += seeded_runs(tmp_path, "high", [30, 32], optim={"lr": 1e-3}, debug=True)
    runs += seeded_runs(tmp_path, "near", [29, 31], optim={"lr": 1e-3}, group=4)

    comparison = compare(cli, *runs)

    high, near, low = comparison["rows"]
    assert (high["runs"], high["settings"]) == (["high-0", "high-1"], {"group": 2, "optim.lr": 1e-3})
    assert (high["best"]["mean"], high["best"]["steps"]) == (pytest.approx(33 / 40), [1, 1])
    assert low["final"]["interval"] == pytest.approx([0, 11 / 40 + 12.706205 / 40])
    assert (near["seconds"], near["tokens_sampled"], near["tokens_computed"]) == (130, 2000, 600)
    against_near, against_low = comparison["differences"]
    assert (against_near["better"], against_near["p_value"], against_near["told_apart"]) == (2, 0.5, False)
    assert (against_low["tasks"], against_low["difference"], against_low["told_apart"]) == (40, 0.5, True)

    out = cli("compare", *runs)[1]
    assert out.splitlines()[2].split()[:4] == ["high-0,", "high-1", "2", "0.001"]
    assert "can't be told apart" in out
    assert compare(cli, *runs, "--at=best")["differences"][0]["second"] == ["near-0", "near-1"]


def test_a_difference_on_tasks_does_not_stand_against_seeds_that_vary_as_much(cli, tmp_path):
    runs = [*seeded_runs(tmp_path, "a", [20, 38]), *seeded_runs(tmp_path, "b", [8, 26], group=4)]

    [both_seeds] = compare(cli, *runs)["differences"]
    [one_seed] = compare(cli, runs[0], runs[2])["differences"]

    assert both_seeds["p_value"] < 1e-4
    assert (both_seeds["told_apart"], both_seeds["verdict"]) == (False, "can't be told apart: the seeds vary too much")
    assert one_seed["verdict"] == "the first is better, but each has only one seed"


def test_other_tasks_an_edited_file_and_an_unfinished_run_are_not_passed_over(cli, tmp_path):
    first = write_run(tmp_path / "a", {1: range(30)})
    other_tasks = write_run(tmp_path / "b", {1: range(3)}, question="Other", seed=1)
    for run, digest in [(first, "aa"), (other_tasks, "bb")]:
        write_rows(run / "run.json", [read_lines(run / "run.json")[0] | {"digests": {"/data/tasks.jsonl": digest}}])
    killed = write_run(tmp_path / "c\x1b", {}, finished=False, steps=5)

    comparison = compare(cli, first, other_tasks, killed)

    assert [row["settings"]["content of tasks.jsonl"] for row in comparison["rows"]] == ["aa", "bb", None]
    assert [test["told_apart"] for test in comparison["differences"]] == [None, None]
    assert "c\\u001b (unfinished)" in cli("compare", first, killed)[1]


def test_runs_of_every_stored_format_compare(cli):
    runs = [path.parent for path in sorted(ROOT.glob("tests/stored/*/run.json"))]
    assert sum(len(row["runs"]) for row in compare(cli, *runs)["rows"]) == len(runs) > 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a/episodes"], "not a run folder"),
        (["a"], "named twice"),
        (["--metric=loss"], "no run has a held-out loss"),
        (["--at=7"], "no run was evaluated at step 7. They have steps 1."),
        (["--at=last"], "expected final, best or a step"),
    ],
)
def test_bad_input_is_named(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(write_run(tmp_path / "a", {1: [0]}).parent)
    status, _, err = cli("compare", "a", *arguments)
    assert status == 2
    assert message in err


def test_of_equal_accuracies_the_best_is_that_of_the_best_folder(cli, tmp_path):
    run = write_run(tmp_path / "a", {1: range(5), 2: range(5)})
    lines = read_lines(run / "metrics.jsonl")
    lines[1]["reward"] = 1.0
    write_rows(run / "metrics.jsonl", lines)
    assert compare(cli, run)["rows"][0]["best"]["steps"] == [1]
