"""Tools that answer from a table in their schema file."""

import json

import pytest

from agentrl.errors import InputError
from tests.helpers.tooling import call_tool, open_plugin

MOCKS = """
- type: function
  function:
    name: town
    parameters: {type: object, properties: {zip: {type: string}, exact: {enum: [yes, no]}}, required: [zip]}
  mock:
    - {arguments: {zip: 02134}, result: {town: Allston, since: 2025-03-07, people: 28621}}
    - {arguments: {zip: "0"}, error: no such code}
- name: ping
  mock: [{result: pong}]
"""


def test_a_mock_answers_from_its_table_which_the_model_never_sees(tmp_path):
    (tmp_path / "mocks.yaml").write_text(MOCKS)
    with open_plugin(tmp_path) as tools:
        allston = {"town": "Allston", "since": "2025-03-07", "people": 28621}
        assert call_tool(tools, "town", zip="02134", exact="no") == allston
        assert call_tool(tools, "town", zip="0") == {"error": "no such code"}
        assert "no result" in call_tool(tools, "town", zip="1")["error"]
        assert call_tool(tools, "ping") == "pong"
        assert "Allston" not in json.dumps(tools[0].schema())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: f\nmock: [{arguments: {}}]", r"mock\[0\]"),
        (MOCKS.replace("02134", "10001"), "never match: zip: 10001 is not of type 'string'"),
        (MOCKS.replace("zip: 02134", "zipp: a"), "never match: .*zipp"),
    ],
    ids=["no result", "wrong type", "unknown argument"],
)
def test_a_bad_table_is_refused_at_load(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(InputError, match=message), open_plugin(tmp_path / "a.yaml"):
        pass
