"""The server of agentrl watch, on runs in every state."""

import json
import random
import shutil

import pytest
import requests

from agentrl.system.files import strict_json
from tests.helpers.browser import watching
from tests.helpers.compared_runs import write_run
from tests.helpers.files import ROOT, read_lines

FILES = ("run.json", "config.yaml", "metrics.jsonl", "episodes/eval-000002.jsonl")
ODD_VALUES = (None, "x", -1, 1e308, float("nan"), 10**400, [], [None], {}, {"a": []}, True, "\ud800")


def get(url, **parameters):
    answer = requests.get(url, parameters)
    assert answer.status_code == 200, answer.text
    return strict_json.loads(answer.text)


def runs_of(data):
    return {run["name"]: run for run in [*(run for row in data["rows"] for run in row["runs"]), *data["unread"]]}


def damage(run, rng):
    """Spoils one of its files, or one value in it."""
    path = run / rng.choice(FILES)
    content = path.read_bytes()
    if rng.random() < 0.3 or path.suffix == ".yaml":
        path.unlink()
        spoiled = [b"", content[: len(content) // 2], rng.randbytes(99), b"[]\n", b"[" * 9999, b"seed: []", b"mix: [1]"]
        rng.choice([path.mkdir, path.exists, *[lambda: path.write_bytes(rng.choice(spoiled))] * 6])()
        return
    lines = read_lines(path)
    line = rng.choice(lines)
    line[rng.choice(list(line))] = rng.choice(ODD_VALUES)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


def test_no_damage_to_one_run_stops_the_comparison(cli, tmp_path):
    whole = write_run(tmp_path / "whole", {0: [], 2: range(9)}, group=4)
    write_run(tmp_path / "sweep/sound", {0: [], 2: range(20)})
    victim = tmp_path / "sweep/victim"
    statuses = set()

    with watching(tmp_path / "sweep") as url:
        for seed in range(60):
            shutil.rmtree(victim, ignore_errors=True)
            damage(shutil.copytree(whole, victim), random.Random(seed))

            runs = runs_of(get(f"{url}data"))
            assert runs["sound"]["status"] == "finished"
            statuses.add(runs["victim"]["status"])
            own = f"{url}runs/victim~{runs['victim']['key']}/"
            pair = f"{url}tasks?first={runs['sound']['key']}&second={runs['victim']['key']}"
            for address in (pair, f"{own}data", f"{own}conversations?group=eval-2-3"):
                assert requests.get(address).status_code in (200, 404, 409), (seed, address)
            assert cli("compare", tmp_path / "sweep", "--html", tmp_path / "all.html")[0] in (0, 2), seed

    assert statuses >= {"finished", "damaged"}


def test_a_damaged_episode_file_is_named_and_the_rest_of_the_run_is_shown(tmp_path):
    run = write_run(tmp_path / "run", {0: [], 2: [1], 4: [2]})
    for step in (2, 4):
        (run / f"episodes/eval-00000{step}.jsonl").write_text("{]\n")
    with watching(run) as url:
        data = get(f"{url}data")
    assert data["total"] == 40
    assert "episodes/eval-000002.jsonl, episodes/eval-000004.jsonl" in data["trouble"]


def test_runs_of_every_stored_format_are_served(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored", tmp_path / "stored", ignore=shutil.ignore_patterns("*.safetensors"))
    with watching(stored) as url:
        data = get(f"{url}data")
        assert (set(runs_of(data)), data["unread"]) == ({path.parent.name for path in stored.glob("*/run.json")}, [])
        for name, run in runs_of(data).items():
            own = get(f"{url}runs/{name}~{run['key']}/data")
            assert (own["name"], own["back"], own["trouble"]) == (name, "/", "")


def test_with_many_runs_the_tests_follow_the_first_answer(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.report.server.MANY_RUNS", 1)
    write_run(tmp_path / "a", {2: range(30)})
    write_run(tmp_path / "b", {2: []}, group=4)
    with watching(tmp_path) as url:
        first = get(f"{url}data")
        second = get(f"{url}data", known=first["version"])
        assert requests.get(f"{url}data", {"known": second["version"]}).status_code == 204
    assert (len(first["rows"]), first["testsFollow"], first["toldApart"], second["toldApart"]) == (2, True, [], [True])
    assert second["headline"] == (
        "First: a. The final held-out accuracy is 0.750. Better than the other row, with only one seed each."
    )


def test_a_typed_name_leads_to_its_run_but_a_number_does_not_and_a_copy_is_another_run(tmp_path):
    shutil.copytree(write_run(tmp_path / "lr/low", {2: []}), tmp_path / "1")
    with watching(tmp_path) as url:
        runs = runs_of(get(f"{url}data"))
        assert runs["1"]["key"] != runs["lr/low"]["key"]
        assert requests.get(f"{url}runs/lr/low").url == f"{url}runs/lr/low~{runs['lr/low']['key']}/"
        assert requests.get(f"{url}runs/1/").status_code == 404


@pytest.mark.parametrize(("place", "message"), [("notes.txt", "not a run folder"), (".", "holds an evaluation")])
def test_what_can_never_hold_a_run_is_refused(cli, tmp_path, place, message):
    for name in ("notes.txt", "results.jsonl"):
        (tmp_path / name).touch()
    status, _, err = cli("watch", tmp_path / place, "--port=0")
    assert (status, message in err) == (2, True)
