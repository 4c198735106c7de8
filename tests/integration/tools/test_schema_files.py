"""Tool files as people write them, through the command line."""

import json

import pytest


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tool, schema: tool | {"input_schema": schema, "cache_control": {"type": "ephemeral"}},
        lambda tool, schema: {"tools": [tool | {"inputSchema": schema, "annotations": {"readOnlyHint": True}}]},
        lambda tool, schema: [{"functionDeclarations": [tool | {"parameters": schema | {"type": "OBJECT"}}]}],
    ],
)
def test_a_file_of_anthropic_mcp_or_gemini_loads(cli, tmp_path, wrap):
    schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"^[\p{L} ]+$"}}}
    file = tmp_path / "uni.json"
    file.write_text(json.dumps(wrap({"name": "uni", "mock": [{"result": "ok"}]}, schema)))
    assert cli("tools", "call", "uni", '{"name": "Zoë Núñez"}', "--tools", file)[1] == '"ok"\n'
    assert "does not match" in "".join(cli("tools", "call", "uni", '{"name": "R2"}', "--tools", file)[1:])


def test_dates_and_numpy_values_reach_the_model_as_json(cli, tmp_path):
    body = 'return {"total": np.arange(3).sum(), "all": np.ones(2), "day": datetime.date(2025, 3, 7)}\n'
    imports = "import datetime\nimport numpy as np\n"
    (tmp_path / "typed.py").write_text(f"{imports}import agentrl\n@agentrl.tool\ndef typed():\n    {body}")
    (tmp_path / "written.py").write_text(f"{imports}def written():\n    {body}")
    (tmp_path / "written.json").write_text('{"name": "written"}')
    for name in ("typed", "written"):
        _, out, _ = cli("tools", "call", name, "{}", "--tools", tmp_path)
        assert json.loads(out) == {"total": 3, "all": [1.0, 1.0], "day": "2025-03-07"}
