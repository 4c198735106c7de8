"""An argument that equals its default is the same call as one that leaves it out."""

import pytest

from agentrl import Call, Episode, Reply, StopReason, Task, is_correct
from agentrl.config.settings import ToolSettings
from agentrl.tools.plugins import open_tools
from agentrl.training.evaluation.verdicts import verdict
from tests.helpers.episodes import ask, call, make_runner, play

PAGE = {"type": "object", "properties": {"size": {"default": 10}, "next": {"$ref": "#/$defs/Page", "default": {}}}}
PROPERTIES = {
    "query": {"type": "string", "default": "all"},
    "limit": {"type": "integer", "default": 1},
    "tag": {"default": None},
    "page": {"anyOf": [{"$ref": "#/$defs/Page"}, {"type": "null"}], "default": {"size": 10}},
    "pages": {"type": "array", "items": {"$ref": "#/$defs/Page"}},
}
PARAMETERS = {"properties": PROPERTIES, "required": ["query"], "$defs": {"Page": PAGE}}
SEARCH = {"type": "function", "function": {"name": "search", "parameters": PARAMETERS}}
OWN_TOOL = """
from agentrl import tool

@tool
def search(query: str, limit: int = 5) -> str:
    return ""
"""


def episode(gold, made, row_tools=None, offered=()):
    messages = ({"role": "user", "content": "Search."},)
    task = Task("1", messages, tools=row_tools, calls=(Call("search", gold),))
    return Episode(task, messages, (), StopReason.DONE, replies=(Reply(calls=(Call("search", made),)),), tools=offered)


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ({}, {"limit": 1}, True),
        ({}, {"limit": 1.0, "tag": None}, True),
        ({}, {"page": {}}, True),
        ({"pages": [{}]}, {"pages": [{"size": 10}]}, True),
        ({}, {"limit": 2}, False),
        ({}, {"limit": True}, False),
        ({}, {"limit": None}, False),
        ({}, {"pages": None}, False),
        ({}, {"page": {"size": 5}}, False),
        ({}, {"query": "all"}, False),  # it is required
    ],
)
def test_a_default_may_be_passed_or_left_out_on_either_side(first, second, is_same):
    for gold, made in ((first, second), (second, first)):
        for played in (episode(gold, made, row_tools=(SEARCH,)), episode(gold, made, offered=(SEARCH,))):
            assert is_correct(played) is is_same
            assert verdict(played)["calls_correct"] is is_same


def test_the_default_of_a_python_function_counts(tmp_path):
    (tmp_path / "own.py").write_text(OWN_TOOL)
    with open_tools([str(tmp_path / "own.py")], ToolSettings()) as tools:
        runner = make_runner(tools)
        for gold, made, is_same in [({}, {"limit": 5}, True), ({"limit": 5}, {}, True), ({}, {"limit": 6}, False)]:
            task = ask(calls=(Call("search", {"query": "a", **gold}),))
            assert play(runner, [call("search", query="a", **made), "Done."], task).success is is_same
