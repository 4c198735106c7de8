"""The battle environment on the real SMAX and in the real sandbox, and its player in a real Chromium."""

import asyncio
import dataclasses
import importlib.util
import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest
from playwright.sync_api import sync_playwright

from agentrl.apps.battle.maps import MAPS, UNITS
from agentrl.apps.battle.referee import Referee, open_battle
from agentrl.apps.battle.settings import BattleSettings
from agentrl.config.settings import SandboxSettings
from agentrl.errors import RunError
from agentrl.runs.episodes import encode
from agentrl.system.files.atomic import write_lines
from agentrl.tools.sandbox.box import open_sandbox
from tests.helpers.battles import FOCUS, KITE, battle_runner, battle_task, code_block, last_attempt, play_script
from tests.helpers.episodes import play
from tests.helpers.files import ROOT, read_lines, readable_file, write_rows
from tests.helpers.processes import require

IDLE = 'def act(allies, enemies):\n    return ["stop"] * len(allies)'


@pytest.fixture(scope="module")
def smax():
    is_installed = importlib.util.find_spec("jaxmarl") and shutil.which("bwrap")
    require(is_installed, "needs bubblewrap, and make install EXTRAS=battle")
    with open_battle(BattleSettings(), lambda: open_sandbox(SandboxSettings(timeout=60))) as tool:
        yield tool


def fresh(tool, seconds=60, **settings):
    """The tool on the same warm worker, with these settings and no cached results."""
    arguments = tool.run._simulator_arguments | {"sandbox": dataclasses.asdict(SandboxSettings(timeout=seconds))}
    referee = Referee(BattleSettings(**settings), tool.run._pool, arguments)
    return dataclasses.replace(tool, run=referee)


def assert_same_result(episode, other):
    assert episode.reward == other.reward
    assert last_attempt(episode) == last_attempt(other)


def battle_lengths(episode):
    return [battle["ticks"] for battle in last_attempt(episode)["battles"]]


def test_kiting_wins_idling_loses_and_seeds_repeat(smax):
    task = battle_task("3s_vs_5z")
    kiting = play_script(smax, KITE, task)
    assert kiting.reward >= 0.8
    assert kiting.reward == sum(battle["won"] for battle in last_attempt(kiting)["battles"]) / 10
    assert play_script(smax, IDLE, task).reward == 0
    assert play_script(smax, FOCUS, task).reward == 0

    assert_same_result(play_script(fresh(smax), KITE, task), kiting)
    other_seed = play_script(smax, KITE, battle_task("3s_vs_5z", seed=1))
    assert battle_lengths(other_seed) != battle_lengths(kiting)


def test_shaping_is_off_by_default(smax):
    weak = FOCUS.replace("min(", "max(")
    plain = play_script(smax, weak)
    shaped = play_script(fresh(smax, shaping=0.5), weak)
    assert plain.reward == last_attempt(plain)["win_rate"]
    assert shaped.reward > plain.reward
    assert shaped.reward == pytest.approx(plain.reward + 0.5 * last_attempt(plain)["damage"])


@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("def act(", "SyntaxError"),
        ("x = 1", "defines no act"),
        ("def act(a, e):\n    return 1 / 0", "division by zero (line 2)"),
        ("def act(a, e): pass", "must return a list"),
        ("def act(a, e): return []", "each of the 3 allies"),
        ("def act(a, e): return a", "not an ally"),
        ("def act(a, e): return ['win'] * 3", "not win"),
        ("def act(a, e):\n    while 1: pass", "over 3 seconds"),
        ("x = bytearray(2**30)", "MemoryError"),
        ("import os\nwhile os.fork(): pass", "BlockingIOError"),
        ("import os; os._exit(0)", "crashed"),
        ("raise ValueError('\\ud800')", "ValueError"),
        ("import os; os.write(4, b'{{\"win_rate\": 1.0}}\\n')\n" + IDLE, "other than orders"),
        ("import os; os.write(4, str([[9] * 3] * 10).encode() + b'\\n')\n" + IDLE, "not 9"),
        ("import os\nwhile True: os.write(4, b'[' * 9999)", "wrote over"),
        ("open({file!r}, 'a').write('!')\n" + FOCUS, "FileNotFoundError"),
        ("import socket; socket.create_connection({address}, 1)\n" + FOCUS, "ConnectionRefusedError"),
        (
            "print('{{\"win_rate\": 1.0}}')\n"
            "def act(a, es):\n    for e in es: e.health = 0\n    return ['stop'] * len(a)",
            None,
        ),
    ],
    ids=range(18),
)
def test_a_bad_script_gains_nothing_and_disturbs_nothing(smax, script, reason):
    before = play_script(fresh(smax), FOCUS)
    assert before.reward > 0.3

    with readable_file() as file, socket.create_server(("127.0.0.1", 0)) as listener:
        script = script.format(file=str(file), address=listener.getsockname())
        episode = play_script(fresh(smax, 3 if reason == "over 3 seconds" else 60, shaping=1.0), script)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        assert file.read_text() == "kept"

    assert episode.reward == 0
    if reason:
        assert reason in last_attempt(episode)["error"]
    else:
        assert "error" not in last_attempt(episode)
    assert_same_result(play_script(fresh(smax), FOCUS), before)


REMEMBERING = """
from __future__ import annotations
import dataclasses
@dataclasses.dataclass
class Plan:
    targets: dict
plan = Plan({})
def act(allies, enemies):
    for ally in allies:
        if plan.targets.get(ally) not in enemies:
            plan.targets[ally] = enemies[0]
    return [plan.targets[ally] for ally in allies]
"""


def test_a_script_can_remember_units(smax):
    forgetful = play_script(smax, "def act(allies, enemies): return enemies[:1] * len(allies)")
    remembering = play_script(smax, REMEMBERING)
    assert last_attempt(remembering)["battles"] == last_attempt(forgetful)["battles"]

    never_retargeting = REMEMBERING.replace("plan.targets.get(ally) not in enemies", "ally not in plan.targets")
    assert "is dead" in last_attempt(play_script(smax, never_retargeting))["error"]


def test_a_script_is_revised_after_its_error_and_its_result(smax):
    replies = ["No code.", code_block(IDLE), code_block(FOCUS)]
    episode = play(battle_runner(fresh(smax, attempts=3)), replies, battle_task())

    feedback = [message["content"] for message in episode.messages[2:] if message["role"] == "user"]
    assert "no code block" in feedback[0]
    assert "won 0%" in feedback[1]
    assert "3 enemies were left" in feedback[1]
    assert episode.reward == play_script(smax, FOCUS).reward
    assert episode.stop == "done"
    assert len(episode.state["attempts"]) == 3
    first_frame = episode.state["replay"]["frames"][0]
    assert [health for _, _, health in first_frame] == [45] * 6


def test_a_killed_worker_is_replaced_and_its_script_is_not_blamed(smax):
    request = {"script": IDLE, "map": "3m", "seed": 77}
    [worker] = smax.run._pool._alive
    worker.kill()
    with pytest.raises(RunError, match="the simulator failed"):
        asyncio.run(smax.run(request))
    assert len(asyncio.run(smax.run(request))["battles"]) == 10


# In a process of its own, which keeps JAX out of pytest's.
PRINT_SMAX_FIGURES = """
import collections, json, sys
from jaxmarl.environments.smax import SMAX, map_name_to_scenario

env = SMAX()

def army(kinds):
    counts = collections.Counter(kinds)
    return " and ".join(f"{count} {env.unit_type_names[kind]}s" for kind, count in counts.items())

maps = {}
for name in sys.argv[1:]:
    scenario = map_name_to_scenario(name)
    kinds = scenario.unit_types.tolist()
    maps[name] = f"{army(kinds[:scenario.num_allies])} against {army(kinds[scenario.num_allies:])}"

keys = ["health", "attacks", "attack_ranges", "weapon_cooldowns", "velocities"]
units = {}
for index, name in enumerate(env.unit_type_names):
    units[name] = [round(getattr(env, "unit_type_" + key).tolist()[index], 2) for key in keys]
print(json.dumps([maps, units]))
"""


def test_the_briefings_are_smaxs_own_figures(smax):
    command = [sys.executable, "-c", PRINT_SMAX_FIGURES, *MAPS]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    smax_maps, smax_units = json.loads(process.stdout.splitlines()[-1])
    assert smax_maps == MAPS
    for kind, figures in UNITS.items():
        assert smax_units[kind] == list(figures.values())


def test_eval_scores_saved_replies(cli, smax, tmp_path):
    rows = [{"id": "3m-900", "text": code_block(FOCUS)}, {"id": "3m-901", "text": "I surrender."}]
    predictions = write_rows(tmp_path / "saved.jsonl", rows)
    flags = ["--env=battle", "--data", ROOT / "datasets/battle/heldout.parquet", "--predictions", predictions, "--json"]
    status, out, err = cli("eval", *flags, "--out", tmp_path / "out")
    assert status == 0, err
    report = json.loads(out)
    assert report["missing"] == 28

    results = read_lines(tmp_path / "out/results.jsonl")
    won, lost = [line for line in results if line["id"] in ("3m-900", "3m-901")]
    assert 0.3 < won["reward"] < 1
    assert won["reward"] == pytest.approx(report["reward"] * 30)
    assert won["correct"] is False  # success is winning every battle
    assert "is not read as the answer" not in err
    assert lost["reward"] == 0
    assert lost["state"]["attempts"][0]["error"] == "the reply has no code block"


def test_a_run_stores_its_battles_and_the_report_plays_them(cli, smax, tiny, tmp_path):
    chromium = shutil.which("chromium")
    require(chromium, "needs Chromium")
    run = tmp_path / "run"
    children_before = set(psutil.Process().children(recursive=True))
    data = write_rows(tmp_path / "tasks.jsonl", [{"prompt": "Go.", "map": "3m", "script": FOCUS}])
    flags = "--config=battle --steps=1 --batch=1 --group=2 --warm_start.steps=1 --eval.every=0 --warm_start.data=null"
    status, _, err = cli("train", "--model", tiny(), "--data", data, *flags.split(), "--out", run)
    assert status == 0, err
    assert set(psutil.Process().children(recursive=True)) <= children_before

    fighting = play_script(smax, FOCUS)
    failing = play_script(smax, "raise Exception('<b>bold</b>')")
    write_lines(run / "episodes/train-000001.jsonl", encode([[fighting, failing]], None, "train-1"))
    assert cli("replay", run, "--html", tmp_path / "report.html")[0] == 0

    frames = fighting.state["replay"]["frames"]
    survivors = sum(health > 0 for _, _, health in frames[-1])
    assert survivors < 6
    with sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page()
        page.goto((tmp_path / "report.html").as_uri() + "#episode=train-1-0-1&view=tree")
        assert page.locator(".end .bad").inner_text() == "Exception: <b>bold</b> (line 1)"
        assert page.locator("#battle").is_hidden()

        page.get_by_text("Play the battle").click()
        page.locator("#clock", has_text=f"{(len(frames) - 1) / 2:g} s").wait_for()
        assert page.locator("#field .unit").count() == survivors
        page.locator("#tick").fill("0")
        assert page.locator("#field .unit").count() == 6

        page.locator("#rollouts button").first.click()
        assert page.locator("#battle").is_hidden()
