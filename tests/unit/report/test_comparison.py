"""agentrl compare"""

import json

import pytest
from scipy import stats

from agentrl.config.config import all_settings
from agentrl.config.parsing import parse_config, read_settings
from tests.helpers.compared_runs import running, write_run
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


def test_a_run_that_has_just_begun_is_not_tested_and_a_killed_seed_is_left_out(cli, tmp_path):
    steps = {0: [], 4: range(6), 8: range(32)}
    for name, settings in [("a-0", {}), ("a-1", {"seed": 1}), ("b-0", {"group": 4})]:
        write_run(tmp_path / name, steps if name != "b-0" else steps | {8: range(8)}, **settings)
    write_run(tmp_path / "a-2", {0: [], 4: range(3)}, finished=False, seed=2)
    begun = write_run(tmp_path / "c", {0: range(40)}, finished=False, group=8)

    with running(begun):
        comparison = compare(cli, tmp_path)
        out = cli("compare", tmp_path)[1]

    a, _, c = comparison["rows"]
    assert (a["final"]["mean"], a["final"]["steps"], a["left_out"], a["seconds"]) == (0.8, [8, 8, None], ["a-2"], 130)
    assert (c["statuses"], c["final"]["mean"], c["best"]["mean"], c["so_far"]["mean"]) == (
        ["running"],
        None,
        None,
        None,
    )
    assert [test["verdict"] for test in comparison["differences"]] == [
        "the first is better",
        "not yet tested: c has no held-out accuracy after step 0",
    ]
    assert "a-2 (unfinished, left out)" in out
    assert "c (running)" in out
    assert "p must be under 0.05," in out

    b, a, _ = compare(cli, tmp_path, "--at=4")["rows"]
    assert (b["runs"], a["final"]["mean"], a["left_out"], a["seconds"]) == (["b-0"], pytest.approx(5 / 40), [], 70)


@pytest.mark.parametrize("at", ["final", "best"])
def test_runs_under_way_are_ranked_and_tested_at_a_step_that_all_have_reached(cli, tmp_path, at):
    write_run(tmp_path / "ahead", {0: [], 2: range(4), 4: range(40)}, finished=False)
    write_run(tmp_path / "behind", {0: [], 2: range(20)}, finished=False, group=4)

    comparison = compare(cli, tmp_path, f"--at={at}")

    assert [(row["runs"], row["so_far"]["steps"]) for row in comparison["rows"]] == [
        (["behind"], [2]),
        (["ahead"], [4]),
    ]
    [test] = comparison["differences"]
    assert (test["steps"], test["difference"], test["final"]) == ([[2], [2]], 0.4, False)
    assert test["verdict"].startswith("so far, at step 2: the first is better")


def test_a_seed_that_failed_early_does_not_hold_back_one_that_is_running(cli, tmp_path):
    write_run(tmp_path / "failed", {2: []}, finished=False)
    with running(write_run(tmp_path / "live", {2: [], 4: range(10)}, finished=False, seed=1)):
        [row] = compare(cli, tmp_path)["rows"]
    assert (row["so_far"]["mean"], row["left_out"]) == (0.25, ["failed"])


def test_a_finished_run_that_was_not_measured_at_its_end_has_no_final_result(cli, tmp_path):
    run = write_run(tmp_path / "a", {0: [], 2: range(10), 4: []})
    write_rows(run / "metrics.jsonl", read_lines(run / "metrics.jsonl")[:-1])
    [row] = compare(cli, run)["rows"]
    assert (row["final"]["mean"], row["so_far"]["steps"]) == (None, [2])


@pytest.mark.parametrize(
    ("step", "name", "rows"),
    [(2, "optim.lr", 2), (2, "/data/tasks.jsonl", 2), (0, "optim.lr", 1), (2, "steps", 1), (2, "torch", 1)],
)
def test_a_run_that_was_resumed_to_learn_otherwise_has_its_own_row(cli, tmp_path, step, name, rows):
    write_run(tmp_path / "a", {4: []})
    write_run(tmp_path / "b", {4: []}, seed=1, changes=[{"step": step, "name": name, "change": "1 -> 2"}])
    assert len(compare(cli, tmp_path)["rows"]) == rows
    assert ("b (changed)" in cli("compare", tmp_path)[1]) == (rows == 2)


def test_the_interval_over_seeds_is_students(cli, tmp_path):
    seeded_runs(tmp_path, "a", [20, 38, 30])
    seeded_runs(tmp_path, "b", [18, 26], group=4)
    [test] = compare(cli, tmp_path)["differences"]
    expected = stats.ttest_ind([20 / 40, 38 / 40, 30 / 40], [18 / 40, 26 / 40]).confidence_interval()
    assert test["seed_interval"] == pytest.approx(list(expected))


@pytest.mark.parametrize(
    "values",
    [
        [f"/{word}/{'x' * 60}" for word in ("one", "two")],
        [f"{'x' * 60}{word}{'y' * 60}" for word in ("one", "two")],
        [f"{first}{'x' * 60}{second}{'y' * 60}" for first, second in ("aa", "ab", "ba")],
    ],
)
def test_no_two_long_values_read_the_same(cli, tmp_path, values):
    for number, value in enumerate(values):
        write_run(tmp_path / f"r{number}", {}, data=value)
    lines = cli("compare", tmp_path)[1].splitlines()[2:][: len(values)]
    assert len({line.split()[1] for line in lines}) == len(values)


def test_a_folder_gives_each_of_its_runs_once_and_nothing_else(cli, tmp_path):
    write_run(tmp_path / "lr/low/0", {1: []})
    write_run(tmp_path / ".hidden/0", {1: []})
    (tmp_path / "latest").symlink_to(tmp_path / "lr/low/0")
    (tmp_path / "loop").symlink_to(tmp_path / "loop")
    for file in ["killed/.lock", "venv/.lock", "venv/pyvenv.cfg", "scores/.lock", "scores/results.jsonl"]:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()

    comparison = compare(cli, tmp_path)

    assert [row["runs"] for row in comparison["rows"]] == [["lr/low/0"]]
    assert [(run["run"], run["status"]) for run in comparison["not_compared"]] == [("killed", "failed to start")]


def test_stored_settings_are_read_as_training_parses_them():
    for path in ROOT.glob("tests/stored/*/config.yaml"):
        parsed = parse_config([], base=path)
        expected = {setting.name: setting.value for setting in all_settings(parsed)} | {
            "mix": parsed.as_recipe()["mix"]
        }
        assert read_settings(path) == expected


def test_a_number_that_was_typed_into_the_settings_is_that_number(cli, tmp_path):
    write_run(tmp_path / "a", {1: []}, optim={"lr": 1e-4}, batch=3)
    (write_run(tmp_path / "b", {1: []}) / "config.yaml").write_text('optim: {lr: 1e-4}\nbatch: "3"\n')
    assert [row["runs"] for row in compare(cli, tmp_path)["rows"]] == [["a", "b"]]
