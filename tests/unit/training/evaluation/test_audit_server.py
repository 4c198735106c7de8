"""`agentrl audit --url`, against our own server and against stand-ins with faults."""

import json
import shutil

import pytest

from agentrl.runs.episodes import encode
from agentrl.runs.records import episode_file
from agentrl.system.files.atomic import write_lines
from tests.helpers import serving
from tests.helpers.chat_api import KEY, chat_api, completion, refusal, tool_call
from tests.helpers.episodes import ask, call, make_runner, play
from tests.helpers.files import write_rows
from tests.helpers.launching import free_port

ARGUMENTS = {"expression": "6*7"}
CALL = call("calculate_math", **ARGUMENTS)


@pytest.fixture
def episode(builtin_tools):
    return play(make_runner(builtin_tools), [CALL, "It is 42."], ask())


@pytest.fixture
def model(tiny, episode, tmp_path):
    """That of a run with one held-out episode."""
    run = tmp_path / "runs" / "first"
    write_lines(run / "run.json", [{"version": 2, "finished": 1, "id": "abc", "started": "2026-01-01T00:00:00"}])
    write_lines(episode_file(run, "eval", 1), encode([[episode]], None, "eval-1"))
    return shutil.copytree(tiny(), run / "model")


def calling(arguments):
    return completion(None, "tool_calls", tool_calls=[tool_call("calculate_math", json.dumps(arguments))])


def audit(cli, model, answers, *flags):
    with chat_api(answers) as server:
        return cli("audit", "--model", model, "--url", server.url, "--name=m", *flags)


def test_a_server_that_shows_no_prompt_is_said_to_be_compared_only_in_its_calls(cli, model):
    status, out, err = audit(cli, model, [calling(ARGUMENTS), "In other words, 42."])
    assert status == 0, out + err
    assert "prompts  not compared\ncalls    the same in 2 of 2 turns" in out


@pytest.mark.parametrize(
    ("first_answer", "fault"),
    [
        (CALL, "returns a call as text"),
        (calling(json.dumps(ARGUMENTS)), "a call that a client can't read"),
        (calling({"expression": "6*8"}), "the calls differ"),
        ("\x1b[2JNo.", "the calls differ"),
        (refusal(500, "Unknown filter reject"), "Unknown filter reject"),
    ],
)
def test_the_first_fault_is_shown_with_its_place(cli, model, first_answer, fault):
    status, out, _ = audit(cli, model, [first_answer, calling({})])
    assert status == 1
    [line] = (line for line in out.splitlines() if line.startswith("fault"))
    assert "task t, turn 1" in line
    assert fault in line
    assert "\x1b" not in out


def test_a_prompt_of_another_length_is_a_fault(cli, model, episode):
    answers = [calling(ARGUMENTS), completion("42")]
    for answer, turn, more in zip(answers, episode.turns, (0, 3), strict=True):
        answer.body["usage"] = {"prompt_tokens": len(turn.prompt_ids) + more}
    status, out, _ = audit(cli, model, answers)
    assert status == 1
    assert "the same in 1 of 2 turns, compared by their length alone" in out
    assert "turn 2, the prompt has another length" in out


def test_an_export_finds_its_run_or_is_told_it(cli, model, tmp_path, monkeypatch):
    exported = shutil.copytree(model, tmp_path / "far" / "away")
    (exported / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nagentrl:\r\n  run: abc\r\n  step: 1\r\n---\r\nEdited.")
    answers = [calling(ARGUMENTS), "42"]
    assert audit(cli, exported, answers, "--run", model.parent)[0] == 0
    monkeypatch.chdir(tmp_path)
    assert "the same in 2 of 2 turns" in audit(cli, exported, answers)[1]

    (exported / "README.md").write_text("---\nagentrl: {run: other}\n---\n")
    status, _, err = audit(cli, exported, answers, "--run", model.parent)
    assert (status, "nor an export of it" in err) == (2, True)


def test_bad_addresses_and_keys_are_explained_and_no_key_is_shown(cli, model, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    status, _, err = audit(cli, model, [refusal(401, f"{KEY} is wrong")], "--api.key_env=MY_KEY")
    assert (status, "--api.key_env" in err, KEY in err) == (2, True, False)

    status, _, err = cli("audit", "--model", model, "--url", f"http://127.0.0.1:{free_port()}")
    assert (status, "cannot reach" in err) == (1, True)
    assert cli("audit", "--model", model, "--url", "localhost")[0] == 2
    assert cli("audit", "--model", model, "--run", model.parent)[0] == 2


def test_the_served_file_is_not_taken_for_the_model(cli, tmp_path):
    (file := tmp_path / "trained.gguf").write_bytes(b"GGUF")
    status, _, err = audit(cli, file, [])
    assert (status, "is a file. Pass the folder of its export" in err) == (2, True)


def test_our_own_server_passes_on_tasks_that_are_played_for_the_audit(cli, terse, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVER_KEY", serving.KEY)
    data = write_rows(tmp_path / "tasks.jsonl", [{"question": f"What is {n} times 7?"} for n in (5, 6)])
    with serving.start_server(terse, tmp_path / "states") as server:
        status, out, err = cli(
            "audit", "--model", terse, "--url", server.url, "--api.key_env=SERVER_KEY", "--data", data
        )
    assert status == 0, out + err
    assert "the same in 2 of 2 turns, compared by their length alone" in out
    assert "parsing of calls was not tried" in out
