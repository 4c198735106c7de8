"""Logs as the makers' own libraries write them, of one agent with a provider on loopback."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from agentrl.data.tasks import read_tasks
from agentrl.errors import InputError
from tests.helpers.files import ROOT, read_lines, write_rows
from tests.helpers.logs import outline
from tests.helpers.processes import require

FIRST_TURN = ["Any apples or figs?", "stock:apples stock:figs", "6 left", "4 left", "There are some."]
CONVERSATIONS = [
    [*FIRST_TURN, "And pears?", "stock:pears", "5 left", "There are some."],
    ["Any figs?", "stock:figs", "4 left", "There are some."],
]
EXPORTERS = ("console_{}.json", "otlp_{}.jsonl")
FILES = {
    "sdks": [
        *(f"wire_{api}.jsonl" for api in ("chat", "responses", "stored", "messages")),
        *(f"objects_{api}.jsonl" for api in ("chat", "responses", "messages")),
    ],
    "lite_llm": [f"litellm_{way}.jsonl" for way in ("chat", "stream", "translated", "responses", "stored", "messages")],
    "opentelemetry": [file.format(name) for name in ("spans", "events", "pydantic_ai") for file in EXPORTERS],
    "opentelemetry_1_30": [file.format("v1_30") for file in EXPORTERS],
    "langfuse": [f"langfuse_{way}.jsonl" for way in ("chat", "responses", "langchain")],
}
# Each library has a public host as its default, and LiteLLM would fetch its tables.
OFFLINE = dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL"), "http://127.0.0.1:0")
OFFLINE |= dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True")
OFFLINE |= {"LANGSMITH_TRACING": "false"}


@pytest.fixture
def written_by(tmp_path_factory):
    python = ROOT / ".venv-logs/bin/python"
    require(python.exists(), "needs the libraries that write logs: run make clients")

    def write(library):
        folder = tmp_path_factory.mktemp(library)
        command = [python, Path(__file__).parent / "log_writers/write.py", library, folder]
        done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return folder

    return write


def outlines(path):
    return sorted(map(outline, read_tasks(path)))


def check_files(cli, folder, library, tmp_path):
    for name in FILES[library]:
        file = folder / name
        assert outlines(file) == CONVERSATIONS, name
        for task in read_tasks(file):
            [function] = (tool["function"] for tool in task.tools)
            assert (task.messages[0]["content"], function["parameters"]["required"]) == ("You run a shop.", ["item"])
            assert function.get("description") == "Counts an item." or function["inferred"]

        status, out, err = cli("data", file)
        assert (status, "warning" in err, "sk-test" in out + err) == (0, False, False), name
        if file.suffix == ".jsonl":
            lines = read_lines(file)
            shuffled = write_rows(tmp_path / name, random.Random(0).sample(lines, len(lines)))
            assert cli("data", shuffled)[1] == out


@pytest.mark.parametrize("library", ["sdks", "lite_llm", "opentelemetry"])
def test_each_log_gives_the_same_conversations_in_any_order(cli, written_by, library, tmp_path):
    check_files(cli, written_by(library), library, tmp_path)


def test_opentelemetrys_older_events_and_spans_without_messages(cli, written_by, tmp_path):
    folder = written_by("opentelemetry_1_30")
    check_files(cli, folder, "opentelemetry_1_30", tmp_path)
    for file in EXPORTERS:
        with pytest.raises(InputError, match="OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"):
            read_tasks(folder / file.format("bare"))


def test_langfuses_observations_and_scores(cli, written_by, tmp_path):
    folder = written_by("langfuse")
    check_files(cli, folder, "langfuse", tmp_path)

    (export := tmp_path / "export").mkdir()
    shutil.copy(folder / "langfuse_chat.jsonl", export)
    scores = [score for batch in read_lines(folder / "scores_chat.jsonl") for score in batch]
    (export / "scores.json").write_text(json.dumps(scores))
    assert outlines(export) == CONVERSATIONS[:1]

    # It drops previous_response_id, so the second turn can't be placed.
    assert outlines(folder / "langfuse_stored.jsonl") == [FIRST_TURN, CONVERSATIONS[1]]
