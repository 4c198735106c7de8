"""Python functions as tools: decorated ones, those with a written schema, and the state that they keep."""

import asyncio
import os

import pytest

from agentrl.errors import InputError
from tests.helpers.episodes import Script, ask, call, make_runner, play
from tests.helpers.tooling import call_tool, open_plugin, write_unruly_plugin

DECORATED_FUNCTIONS = '''
from __future__ import annotations
import dataclasses, datetime, time
from typing import Literal
import agentrl

@dataclasses.dataclass
class Guest:
    name: str

@agentrl.tool
async def book(day: datetime.date, guests: list[Guest], schema: Literal["in", "out"] = "in") -> Guest:
    """Book a table.

    Args:
        day: The evening.
    """
    return Guest(f"{guests[0].name} {day:%A} {schema}")

@agentrl.tool(name="count.up")
def count(state: dict, wait: float = 0, fail: bool = False):
    time.sleep(wait)
    state["n"] = state.get("n", 0) + 1
    assert not fail, "failed"
    return state["n"]

def helper(): ...
'''


@pytest.fixture(scope="module")
def decorated_tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decorated")
    (folder / "mine.py").write_text(DECORATED_FUNCTIONS)
    (folder / "train.py").write_text("raise SystemExit('a script beside the tools is never run')")
    with open_plugin(folder) as tools:
        yield tools


def test_a_decorated_function_gets_its_schema_from_its_types_and_docstring(decorated_tools):
    book, count = decorated_tools
    assert book.description == "Book a table."
    assert book.parameters["required"] == ["day", "guests"]
    assert book.parameters["properties"]["day"] == {"description": "The evening.", "format": "date", "type": "string"}
    assert count.name == "count.up"
    assert list(count.parameters["properties"]) == ["wait", "fail"]


def test_a_decorated_function_gets_its_arguments_as_the_annotated_types(decorated_tools):
    booking = call_tool(decorated_tools, "book", day="2025-03-07", guests=[{"name": "Ada"}])
    assert booking == {"name": "Ada Friday in"}


def test_arguments_that_do_not_fit_the_annotations_are_an_error(decorated_tools):
    assert call_tool(decorated_tools, "book", day="soon", guests=[])["error"].startswith("day: ")
    assert "'name' is a required" in call_tool(decorated_tools, "book", day="2025-03-07", guests=[{}])["error"]
    assert "not permitted" in call_tool(decorated_tools, "count.up", other=1)["error"]


def test_state_lasts_for_one_episode_follows_call_order_and_survives_a_failed_call(decorated_tools):
    runner = make_runner(decorated_tools)
    task = ask(extra={"state": {"n": 10}})
    three_calls = call("count.up", wait=0.3) + call("count.up", fail=True) + call("count.up")
    engine = Script(runner.chat, [three_calls, three_calls, "Done.", "Done."])

    [group] = asyncio.run(runner.sample(engine, [task], 2, "seed"))

    for episode in group:
        results = [message["content"] for message in episode.messages if message["role"] == "tool"]
        assert results == ["11", '{"error": "failed"}', "12"]
        assert episode.state == {"n": 12}
    assert task.extra["state"] == {"n": 10}


def test_a_handler_with_a_schema_keeps_state_too(tmp_path):
    (tmp_path / "s.yml").write_text("name: add-up\nparameters: {properties: {n: {type: integer}}}")
    (tmp_path / "s.py").write_text("def add_up(n, state):\n    state['sum'] = state.get('sum', 0) + n")
    with open_plugin(tmp_path / "s.py") as tools:
        episode = play(make_runner(tools), [call("add-up", n=2), call("add-up", n=3), "5"])
    assert episode.state == {"sum": 5}


def test_an_async_handler_can_import_a_helper_beside_it(tmp_path):
    (tmp_path / "helper.py").write_text("TABLE = {'a': 1}")
    code = "from helper import TABLE\nasync def unruly(key): return TABLE[key]"
    with open_plugin(write_unruly_plugin(tmp_path, code)) as tools:
        assert len(tools) == 1
        assert call_tool(tools, "unruly", key="a") == 1
        assert call_tool(tools, "unruly", key="b") == {"error": "KeyError('b')"}


@pytest.mark.parametrize("target", ["shop_tools", "shop_tools:book"])
def test_an_entry_point_names_a_module_or_a_function(tmp_path, monkeypatch, target):
    (tmp_path / "shop_tools.py").write_text(DECORATED_FUNCTIONS)
    dist_info = tmp_path / "shop_tools-1.0.dist-info"
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Metadata-Version: 2.1\nName: shop-tools\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text(f"[agentrl.tools]\nshop = {target}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # for the worker

    with open_plugin("shop") as tools:
        assert call_tool(tools, "book", day="2025-03-08", guests=[{"name": "Bo"}]) == {"name": "Bo Saturday in"}
    with pytest.raises(InputError, match="Installed plugins: shop"), open_plugin("shops"):
        pass
