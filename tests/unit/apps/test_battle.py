"""The battle environment's tasks, and a user's own simulator. Neither needs SMAX or the sandbox."""

import asyncio
import contextlib
import json
import sys

import pytest

from agentrl import Tool
from agentrl.apps.battle.referee import Referee, open_battle
from agentrl.apps.battle.settings import BattleSettings
from agentrl.data.tasks import overlap, read_tasks
from agentrl.tools.sandbox.box import TOO_SLOW
from agentrl.training.setup.tasks import load_tasks
from tests.helpers.battles import FOCUS, KITE, battle_runner, battle_task, code_block, last_attempt, play_script
from tests.helpers.episodes import Script, play
from tests.helpers.files import ROOT, read_lines, write_rows
from tests.helpers.processes import alive, wait_until

# It logs each request, and prints the script as its result.
SIMULATOR = """
import json, pathlib, subprocess, sys, time
request = json.load(sys.stdin)
with pathlib.Path(sys.argv[1]).open("a") as log:
    print(json.dumps(request), file=log)
print("starting the game")
if request["script"] == "hang":
    pathlib.Path(sys.argv[1] + ".pid").write_text(str(subprocess.Popen(["sleep", "999"]).pid))
    time.sleep(999)
sys.exit("no licence") if request["script"] == "exit" else print(request["script"])
"""


def simulator_command(folder):
    program = folder / "my sim.py"
    program.write_text(SIMULATOR)
    return f"{sys.executable} '{program}' {folder}/asked"


@contextlib.contextmanager
def custom_simulator(folder, **settings):
    with open_battle(BattleSettings(command=simulator_command(folder), **settings), None) as tool:
        yield tool


def extra_values(tasks, key):
    return {task.extra[key] for task in tasks}


def test_held_out_tasks_have_new_seeds_and_two_new_maps():
    train = load_tasks("battle", "train", "data")
    held_out = load_tasks("battle", "heldout", "data")
    assert not overlap(train, held_out)
    assert not extra_values(train, "seed") & extra_values(held_out, "seed")
    assert extra_values(held_out, "map") - extra_values(train, "map") == {"3s5z", "5m_vs_6m"}


@pytest.mark.parametrize("name", ["train", "heldout"])
def test_the_jsonl_and_parquet_files_start_the_same_episodes(name):
    runner = battle_runner(Tool("battle", "", {}, Referee(BattleSettings(), None, {})))

    def start(task):
        env = runner.env_specs[""].make_env()
        return asyncio.run(env.reset(task)).messages, env.map_and_seed

    jsonl_tasks = load_tasks("battle", name, "data")
    parquet_tasks = read_tasks(ROOT / f"datasets/battle/{name}.parquet")
    for jsonl_task, parquet_task in zip(jsonl_tasks, parquet_tasks, strict=True):
        assert start(jsonl_task) == start(parquet_task)


def test_the_demonstrations_have_both_example_scripts_and_others():
    assert {KITE, FOCUS} < extra_values(load_tasks("battle", "demonstrations", "data"), "script")


def test_the_last_block_outside_the_reasoning_is_scored_and_equal_scripts_only_once(tmp_path):
    reasoning = "<think>" + code_block('{"win_rate": 0.1}') + "</think>"
    first_try = code_block('{"win_rate": 0.2}')
    indented = '\n1. Better:\n   ```\n   {"win_rate": 0.75}\n   ```\nDone.'
    with custom_simulator(tmp_path, battles=2, workers=2) as tool:
        runner = battle_runner(tool)
        engine = Script(runner.chat, [reasoning + first_try + indented] * 4)
        [group] = asyncio.run(runner.sample(engine, [battle_task("corridor", seed=3)], 4, "seed"))
        only_reasoning = play(runner, ["<think>" + code_block('{"win_rate": 1}') + "</think>No."], battle_task())

    assert [episode.reward for episode in group] == [0.75] * 4
    assert only_reasoning.reward == 0
    request = {"script": '{"win_rate": 0.75}', "map": "corridor", "seeds": [3000, 3001]}
    assert read_lines(tmp_path / "asked") == [request]


def test_a_script_that_the_simulator_blames_earns_nothing(tmp_path):
    script = '{"error": "it fled", "win_rate": 1}'
    with custom_simulator(tmp_path) as tool:
        episode = play_script(tool, script)
    assert episode.reward == 0
    assert last_attempt(episode) == {"script": script, "win_rate": 0, "error": "it fled"}


def test_eval_drops_a_reply_that_the_simulator_fails_on_and_compares_win_rates(cli, tmp_path):
    def write_predictions(name, scripts):
        rows = [{"id": task, "text": code_block(script)} for task, script in zip("abcd", scripts, strict=False)]
        return write_rows(tmp_path / name, rows)

    data = write_rows(tmp_path / "tasks.jsonl", [{"id": name, "prompt": name, "map": "m"} for name in "abcd"])
    predictions = write_predictions("one", ['{"win_rate": 1}', "exit", '{"win_rate": 0.5}'])
    baseline = write_predictions("other", ['{"win_rate": 0.25}'] * 4)
    flags = ["eval", "--env=battle", "--json", f"--battle.command={simulator_command(tmp_path)}"]
    flags += ["--predictions", predictions, "--data", data]

    status, out, err = cli(*flags, "--against", baseline)
    assert status == 0
    assert "row b" in err
    report = json.loads(out)
    assert report["reward"] == 0.5
    assert report["dropped"] == 1
    assert report["missing"] == 1
    comparison = report["against"]["reward"]
    assert comparison["rows"] == 3
    assert comparison["difference"] == 0.25
    assert comparison["better"] == 2
    assert comparison["worse"] == 1

    write_rows(data, [{"id": "a", "prompt": "a"}])
    status, _, err = cli(*flags)
    assert status == 2
    assert "task a can't start" in err


def test_a_script_that_ran_out_of_time_gets_another_chance(tmp_path):
    slow = json.dumps({"error": f"{TOO_SLOW} 5 seconds"})
    broken = json.dumps({"error": "it fled"})
    with custom_simulator(tmp_path) as tool:
        for script in (slow, broken, slow, broken):
            assert play_script(tool, script).reward == 0
    assert [request["script"] for request in read_lines(tmp_path / "asked")] == [slow, broken, slow]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit", "no licence"),
        ("hang", "timed out"),
        ("oops", "must be JSON"),
        ('{"win_rate": 7}', "from 0 to 1"),
        ("[1]", "must be JSON"),
    ],
)
def test_a_failure_of_the_simulator_drops_the_episode(tmp_path, caplog, script, message):
    with custom_simulator(tmp_path, timeout=3 if script == "hang" else 120) as tool:
        runner = battle_runner(tool)
        engine = Script(runner.chat, [code_block(script), code_block('{"win_rate": 0.5}')])
        [group] = asyncio.run(runner.sample(engine, [battle_task()], 2, "seed"))

    assert [episode.reward for episode in group] == [0.5]
    assert message in caplog.text
    if script == "hang":
        child_pid = int((tmp_path / "asked.pid").read_text())
        wait_until(lambda: not alive(child_pid))


@pytest.mark.parametrize(
    ("flags", "row", "message"),
    [
        ("--battle.command=no-such-program", {"map": "3m"}, "no program"),
        ("--battle.command=true", {}, 'names its "map"'),
        ("--battle.command=true", {"map": "3m", "seed": "1"}, '"seed"'),
        ("--battle.attempts=11", {"map": "3m"}, "--rollout.turns 11"),
    ],
)
def test_bad_input_is_refused(cli, tiny, tmp_path, flags, row, message):
    data = write_rows(tmp_path / "tasks.jsonl", [{"prompt": "Go.", **row}])
    status, _, err = cli("train", "--env=battle", "--model", tiny(), "--data", data, flags, "--out", tmp_path / "run")
    assert status == 2, err
    assert message in err
