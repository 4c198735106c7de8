import json
import random

import pytest

from agentrl.cli import main
from tests.helpers.files import ROOT, write_rows
from tests.helpers.processes import require


@pytest.fixture(scope="session")
def agents_python():
    """The interpreter that has the agent SDKs, and no agentrl."""
    python = ROOT / ".venv-agents/bin/python"
    require(python.exists(), "needs the agent SDKs: run make clients")
    return str(python)


@pytest.fixture(autouse=True)
def nothing_leaves_loopback(monkeypatch, tmp_path):
    """Each SDK has a public host as its default. Should one miss the episode's URL, it finds only a closed port."""
    for name in ("OPENAI_BASE_URL", "OPENAI_API_BASE", "ANTHROPIC_BASE_URL"):
        monkeypatch.setenv(name, "http://127.0.0.1:0")
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy"))
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(scope="session")
def caller(tiny, tmp_path_factory):
    """A tiny model that has learned, whatever the prompt, to call `add` and then to answer 3 or 4."""
    folder = tmp_path_factory.mktemp("caller")
    rng = random.Random(0)
    words = json.dumps(json.loads((ROOT / "tools/unit_converter.json").read_text())).split()
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}

    rows = []
    for _ in range(400):
        description = " ".join(rng.choices(words, k=rng.randint(1, 30)))
        messages = [
            {"role": "user", "content": f"What is {rng.randint(1, 99)} + {rng.randint(1, 99)}?"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "3"},
            {"role": "assistant", "content": rng.choice("34")},
        ]
        rows.append({"messages": messages, "tools": [{"name": "add", "description": description}]})

    flags = {
        "model": tiny(),
        "data": write_rows(folder / "rows.jsonl", rows),
        "out": folder / "run",
        "loss.name": "sft",
    }
    flags |= {"steps": 150, "batch": 2, "lora.rank": 0, "optim.lr": 0.005, "warm_start.steps": 0, "eval.every": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agentrl.cli.process.prepare_process", lambda: None)
        assert main(["train", *(f"--{name}={value}" for name, value in flags.items()), "--checkpoint.every=0"]) == 0
    return str(folder / "run/model")
