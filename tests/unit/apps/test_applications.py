"""How the core finds applications, and what it takes from them."""

import contextlib
import subprocess
import sys
import types

import pytest

import agentrl.apps
from agentrl.config.applications import applications
from agentrl.config.parsing import parse_config
from agentrl.errors import InputError
from agentrl.runs.checkpoints import Position
from agentrl.runs.resume import find_start
from agentrl.training.setup.toolbox import Toolbox
from tests.helpers.files import ROOT, STORED

DICE = '''
import contextlib
from dataclasses import dataclass

from agentrl import Tool
from agentrl.config.applications import Application
from agentrl.config.settings import bounded
from agentrl.errors import InputError

@dataclass(frozen=True)
class DiceSettings:
    """A game of dice."""

    sides: int = bounded(6, least=2)
    """Faces of a die."""
    cups: int = 1
    """Dice that roll at once."""

def check(settings, config):
    if settings.cups > config.group:
        raise InputError("too many cups")

def open_tool(settings, get_sandbox):
    return contextlib.nullcontext(Tool("dice", f"Rolls a d{settings.sides}.", {"type": "object"}, None))

APPLICATION = Application(DiceSettings, open_tool, check, harmless_on_resume=("cups",))
'''


@pytest.fixture
def dice(tmp_path, monkeypatch):
    """Puts a second application into the package."""
    (tmp_path / "dice").mkdir()
    (tmp_path / "dice/__init__.py").write_text(DICE)
    monkeypatch.setattr(agentrl.apps, "__path__", [*agentrl.apps.__path__, str(tmp_path)])
    applications.cache_clear()
    yield
    applications.cache_clear()
    sys.modules.pop("agentrl.apps.dice", None)


def test_the_core_never_names_the_battle_application():
    naming = []
    for path in (ROOT / "agentrl").rglob("*"):
        if not path.is_file() or "__pycache__" in path.parts or path.is_relative_to(ROOT / "agentrl/apps"):
            continue
        if b"battle" in path.read_bytes().lower():
            naming.append(str(path.relative_to(ROOT)))
    assert naming == []


def test_finding_the_applications_imports_nothing_heavy():
    program = "import sys; from agentrl.config.config import Config; Config(); print(*sys.modules)"
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    imported = set(process.stdout.split())
    assert "agentrl.apps.battle" in imported
    assert not imported & {"torch", "jax", "numpy", "agentrl.apps.battle.referee"}


def test_an_applications_settings_are_parsed_checked_and_shown_like_any_others(dice, cli):
    assert parse_config(["--dice.sides=20"]).as_recipe()["dice"] == {"sides": 20, "cups": 1}
    with pytest.raises(InputError, match=r"dice\.sides must be at least 2"):
        parse_config(["--dice.sides=1"])
    with pytest.raises(InputError, match="too many cups"):
        parse_config(["--dice.cups=3", "--group=2"])
    assert "Faces of a die." in cli("train", "--help")[1]


def test_an_environment_gets_an_applications_tool_by_naming_it(dice):
    with contextlib.closing(Toolbox(parse_config(["--dice.sides=20"]))) as toolbox:
        [tool] = toolbox.tools(uses=("dice",))
        assert tool.description == "Rolls a d20."
        with pytest.raises(InputError, match="`uses` takes python and battle and dice, not cards"):
            toolbox.tools(uses=("cards",))


def test_a_resumed_run_notes_only_the_changes_that_an_application_does_not_call_harmless(dice):
    flags = ["--battle.workers=2", "--battle.battles=5", "--dice.cups=2", "--dice.sides=8"]
    config = parse_config(flags, base=STORED / "v3/config.yaml")
    packages = {"torch": "0", "transformers": "0"}
    folder = types.SimpleNamespace(resumed=True, path=STORED / "v3", info={"packages": packages})
    checkpoints = types.SimpleNamespace(latest=lambda every: (Position(), None))

    changes = find_start(folder, checkpoints, config, {}, ()).changes
    assert [change["name"] for change in changes] == ["battle.battles", "dice.sides", *packages]
