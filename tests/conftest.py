import json
import os
import shutil

import pytest

from tests.helpers.models import VOCAB, save_tiny_model

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model, by architecture and seed."""
    made = {}

    def make(kind="llama", seed=0):
        if (kind, seed) not in made:
            made[kind, seed] = str(save_tiny_model(tmp_path_factory.mktemp(kind), kind, seed))
        return made[kind, seed]

    return make


@pytest.fixture(scope="session")
def builtin_tools():
    from agentrl.config.settings import ToolSettings
    from agentrl.tools.plugins import open_tools

    with open_tools([], ToolSettings()) as tools:
        yield tools


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process. Returns its exit status, stdout and stderr."""
    from agentrl.cli import main

    monkeypatch.setattr("agentrl.cli.process.prepare_process", lambda: None)  # pytest keeps its signal handlers

    def run(*flags):
        try:
            status = main([str(flag) for flag in flags])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def make_terse(tiny, tmp_path_factory):
    """The weights of `tiny(kind)`, with most tokens as stop tokens. Replies end by themselves, and so reach `step`."""

    def make(kind):
        folder = shutil.copytree(tiny(kind), tmp_path_factory.mktemp("terse") / "model")
        stop_ids = [token for token in range(VOCAB) if token % 4]
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
        return str(folder)

    return make


@pytest.fixture(scope="session")
def terse(make_terse):
    return make_terse("llama")
