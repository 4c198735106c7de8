"""agentrl tasks on real functions, with a scripted writer behind an API."""

import json
import re
import sys

import pytest

from agentrl.errors import Interrupted
from agentrl.task_writer.files import TaskFiles
from tests.helpers.chat_api import KEY, chat_api, refusal
from tests.helpers.files import ROOT, read_lines, write_rows
from tests.helpers.task_writers import calling, writer

OFFICE = '''
from pathlib import Path
from agentrl import tool

TEAMS = {"Ana": "Billing", "Ben": "Design", "Cy": "Legal", "Di": "Sales", "Ed": "Growth", "Flo": "Mobile"}
ROOMS = {team: f"R{401 + 7 * index}" for index, team in enumerate(TEAMS.values())}

@tool
def list_people() -> dict:
    """Everyone."""
    return {"persons": list(TEAMS)}

@tool
def find_team(person: str) -> dict:
    """The team that a person is in."""
    return {"team": TEAMS[person]}

@tool
def find_room(team: str) -> dict:
    """The room that a team uses."""
    return {"room": ROOMS[team]}

@tool
def book_room(state: dict, room: str) -> str:
    """Book a room."""
    state["booked"] = room
    return "booked"

@tool
def send_mail(person: str) -> str:
    """Mail a person."""
    Path(__file__).with_name("sent").touch()
    return "sent"
'''
CITIES = '''
import os, uuid
from agentrl import tool

@tool
def get_weather(city: str) -> dict:
    """Such as sunny."""
    return {"city": city, "sky": "sunny", "wind": 10 + len(city), "reading": uuid.uuid4().hex}

@tool
def get_story(city: str) -> str:
    """A tale."""
    return f"Once upon a time there was a town called {city}, and the key was {os.environ.get('WRITER', 'lost')}."
'''
NAMES = {"city": ["Oslo", "Paris", "Lisbon", "Glasgow", "Helsinki"]}


@pytest.fixture
def write(cli, tmp_path, monkeypatch):
    """Runs the command on tools with this source. Returns its status, its stderr and all rows."""
    monkeypatch.chdir(tmp_path)

    def run(source, answer, *flags):
        (tmp_path / "mine.py").write_text(source)
        with chat_api(answer) as api:
            status, run.out, err = cli(
                "tasks", "--tools=mine.py", "--writer.model=m", f"--writer.url={api.url}", "--writer.retries=0", *flags
            )
        run.api = api
        return status, err, [row for path in sorted(tmp_path.glob("tasks*.jsonl")) for row in read_lines(path)]

    return run


def request_of(row):
    return row["messages"][0]["content"]


def test_tasks_chain_real_calls_and_hide_their_results(write, tmp_path):
    status, err, rows = write(OFFICE, writer(), "--count=20")

    assert status == 0, err
    held_out, train = read_lines(tmp_path / "tasks.heldout.jsonl"), read_lines(tmp_path / "tasks.jsonl")
    assert len(rows) == len({request_of(row) for row in rows}) == len({row["id"] for row in rows}) == 20
    assert 2 <= len(held_out) <= 8
    assert not {str(row["calls"][-1]) for row in held_out} & {str(row["calls"][-1]) for row in train}
    assert "--data tasks.jsonl --eval.data tasks.heldout.jsonl" in write.out

    office = {"__file__": ""}
    exec(OFFICE, office)
    assert {len(row["calls"]) for row in rows} == {1, 2, 3}
    for row in rows:
        assert (row["model_written"], row["writer"]) == (True, "m")
        results = [
            value
            for call in row["calls"]
            if call["name"].startswith("find")
            for value in office[call["name"]](**call["arguments"]).values()
        ]
        assert not any(result in request_of(row) + row["hint"] for result in results)
        assert row.get("answers") == (None if row["calls"][-1]["name"] == "book_room" else results[-1:])
    longest = next(row for row in rows if len(row["calls"]) == 3)
    assert re.fullmatch(r"Please tell me: Book room for the room of the team for person '\w+'\.", request_of(longest))


def test_a_tool_whose_changes_last_is_called_only_on_request(write, tmp_path):
    _, err, rows = write(OFFICE, writer(), "--count=6", "--skip=book_room")
    called, _, not_called = err.partition("These will not")
    assert "list_people, find_team, find_room: taken to only read" in called
    assert "send_mail: changes last" in not_called
    assert not (tmp_path / "sent").exists()
    assert all(row["tools"] == ["list_people", "find_team", "find_room"] for row in rows)

    _, _, rows = write(OFFICE, writer(), "--count=14", "--resume", "--allow=send_mail")
    assert (tmp_path / "sent").exists()
    assert any(row["calls"][-1]["name"] == "send_mail" for row in rows)


def test_in_a_terminal_nothing_is_called_without_a_yes(write, monkeypatch):
    class Terminal:
        isatty = staticmethod(lambda: True)
        readline = staticmethod(lambda: "\n")

    monkeypatch.setattr(sys, "stdin", Terminal)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    status, err, rows = write(OFFICE, writer())
    assert (status, rows, write.api.bodies) == (2, [], [])
    assert "Go on?" in err


def test_only_answers_that_repeat_and_are_not_in_the_prompt_are_kept(write, monkeypatch):
    monkeypatch.setenv("WRITER", KEY)
    status, err, rows = write(CITIES, writer(examples=NAMES), "--writer.key_env=WRITER")

    assert status == 0, err
    assert "Only 10 of 200 tasks were found" in err
    assert "other results the second time" in err
    assert "its answer stands in the prompt" in err
    assert sorted(row["answers"][0] for row in rows if "answers" in row) == ["14", "15", "16", "17", "18"]
    for row in (row for row in rows if "answers" not in row):  # prose has no answer, so its call is checked
        assert (row["calls"][0]["name"], row["free_tools"]) == ("get_story", ["get_weather"])
        assert row["reply"].endswith("the key was lost.")
    assert set(write.api.authorizations) == {f"Bearer {KEY}"}


def test_the_writer_finds_a_link_that_no_name_shows(write):
    source = OFFICE.replace("find_room(team: str)", "find_room(unit: str)").replace("ROOMS[team]}", "ROOMS[unit]}")

    def lead(body):
        team = re.findall(r'"team": "(\w+)"', body["messages"][-1]["content"])
        return calling("find_room", unit=team[-1]) if team else "No."

    _, _, rows = write(source, writer(lead=lead), "--count=30")
    assert ["find_team", "find_room"] in [[call["name"] for call in row["calls"]] for row in rows]


@pytest.mark.parametrize("is_able", [True, False])
def test_a_free_wording_is_kept_only_if_the_writer_solves_it(write, is_able):
    def word(draft):
        city = draft.split("'")[1]
        return "Is it nice in Paris?" if city == "Paris" else f"How hard does it blow in {city}?"

    def solve(body):
        request, last = body["messages"][0]["content"], body["messages"][-1]
        if last["role"] == "tool":
            return "It is." if "nice" in request else f"It is {json.loads(last['content'])['wind']}."
        return calling("get_weather", city=next(city for city in NAMES["city"] if city in request))

    source = CITIES.replace(', "sky": "sunny"', "").replace(', "reading": uuid.uuid4().hex', "")
    status, err, rows = write(source, writer(word, NAMES, solve if is_able else None), "--skip=get_story")

    assert "the request may mean something else" in err
    kept = {f"How hard does it blow in {city}?" for city in NAMES["city"] if city != "Paris"}
    assert (status, {request_of(row) for row in rows}) == ((0, kept) if is_able else (1, set()))


def test_functions_start_from_the_given_state(write):
    source = (ROOT / "envs/todo.py").read_text()
    flags = ["--state", '{"items": {"milk": false}}', "--count=8"]
    status, err, rows = write(source, writer(examples={"title": ["milk", "tea", "jam"]}), *flags)

    assert status == 0, err
    assert all(row["state"] == {"items": {"milk": False}} for row in rows)
    for first in (row["calls"][0] for row in rows):
        assert first["name"] == "add_item" or first["arguments"] == {"title": "milk"}
    assert {row["calls"][0]["name"] for row in rows} == {"add_item", "finish_item", "remove_item"}


def test_a_failing_writer_loses_nothing_and_the_work_can_be_resumed(write, tmp_path):
    write(OFFICE, writer(), "--count=12")
    answered = {request_of(row) for row in read_lines(tmp_path / "tasks.jsonl")[:3]}  # of plans that make sound tasks
    for path in tmp_path.glob("tasks*.jsonl"):
        path.unlink()

    def failing(body):
        is_up = "response_format" not in body or writer()(body)["request"] in answered
        return writer()(body) if is_up else refusal(402, "no credit")

    status, err, first = write(OFFICE, failing, "--count=12")
    assert (status, sorted(map(request_of, first))) == (1, sorted(answered))
    assert "no credit" in err
    assert "add --resume" in err

    status, err, rows = write(OFFICE, writer(), "--count=12")
    assert (status, rows) == (2, first)
    assert "tasks.jsonl exists" in err

    out = tmp_path / "tasks.jsonl"
    out.write_text(out.read_text().strip().replace("\n", "\r\n"), "utf-16")  # as an editor may save it
    status, _, rows = write(OFFICE, writer(), "--count=12", "--resume")
    assert (status, len({request_of(row) for row in rows}), len({row["id"] for row in rows})) == (0, 12, 12)
    assert all(row in rows for row in first)


def test_an_interrupt_keeps_the_rows_so_far(write, monkeypatch):
    add = TaskFiles.add

    def add_two(files, task):
        if len(files) == 2:
            raise Interrupted(130)
        add(files, task)

    monkeypatch.setattr(TaskFiles, "add", add_two)
    status, err, rows = write(OFFICE, writer(), "--count=4")
    assert (status, len(rows)) == (130, 2)
    assert "add --resume" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--count=0"], "count"),
        (["--out=."], "is a folder"),
        (["--out=mine.py/tasks.jsonl"], "cannot write in"),
        (["--out=own.jsonl", "--resume"], "did not write own.jsonl"),
        (["--out=other.jsonl"], "other.heldout.jsonl exists"),
        (["--allow=send_mial"], "Did you mean send_mail?"),
        (["--allow=send_mail", "--skip=send_mail"], "both --allow and --skip"),
    ],
)
def test_bad_input_is_refused_before_the_writer_is_asked(write, tmp_path, flags, message):
    for name in ("own.jsonl", "other.heldout.jsonl"):
        write_rows(tmp_path / name, [{"prompt": "Hi?", "answer": "Ho"}])
    status, err, rows = write(OFFICE, writer(), *flags)
    assert (status, rows, write.api.bodies) == (2, [], [])
    assert message in err
