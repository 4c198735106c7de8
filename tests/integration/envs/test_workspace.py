"""--env workspace, through the commands, and its built-in tasks."""

import asyncio
import json
import re
import runpy
import shutil
import subprocess
import sys

import pytest

from agentrl import Call, Reply, Workspace
from agentrl.data.tasks import read_tasks
from agentrl.system.cleanup import cleaning_up
from tests.helpers.episodes import fixed_earnings, paid_tasks
from tests.helpers.files import ROOT, read_lines
from tests.helpers.other_envs import play_one, play_together, tasks_of, train_one_step
from tests.helpers.processes import require
from tests.helpers.workspaces import REWARD, play, write_task

GENERATOR = runpy.run_path(str(ROOT / "datasets/generate_workspace.py"))


@pytest.fixture(autouse=True)
def sandbox(tmp_path_factory, monkeypatch):
    require(shutil.which("bwrap"), "needs bubblewrap")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
    with cleaning_up():
        yield


def bash(*commands):
    return Reply(calls=tuple(Call("bash", {"command": command}) for command in commands))


def test_calls_run_in_order_and_the_tests_judge_however_the_episode_ends(tmp_path):
    [task] = read_tasks(write_task(tmp_path))
    done, nothing = play_together(
        "workspace", [(task, [bash("sleep 0.1; echo mended > a", "mv a note.txt"), "Done."]), (task, ["Done."])]
    )
    assert (done.success, done.rewards, done.state) == (True, {"tests": 1}, {"tests": {"reward": 1}})
    assert (nothing.success, nothing.reward) == (False, 0)
    assert [tool["function"]["name"] for tool in done.tools] == ["bash", "read_file", "write_file", "edit_file"]
    assert play_one("workspace", task, [bash("echo mended > note.txt")]).success

    stopped = play_one("workspace", task, [bash("sleep 999", "echo mended > note.txt"), "Done."], command_timeout=0.1)
    assert stopped.messages[-2]["content"].startswith("Not run")
    assert not stopped.success


def test_each_kind_of_built_in_task_is_sound_and_its_hint_solves_it():
    tasks = tasks_of("workspace", "heldout")[:12] + tasks_of("workspace", "train")[:8]
    assert [asyncio.run(Workspace(task).find_fault()) for task in tasks] == [None] * len(tasks)

    def follow(hint):
        if edit := re.fullmatch(r'First call read_file on (\S+)\. .* old (".*") and new (".*")\.', hint):
            return Reply(
                calls=(Call("edit_file", {"path": edit[1], "old": json.loads(edit[2]), "new": json.loads(edit[3])}),)
            )
        return bash(hint.partition("\n")[2])

    played = play_together("workspace", [(task, [follow(task.extra["hint"]), "Done."]) for task in tasks])
    assert [episode.reward for episode in played] == [1] * len(tasks)


def test_the_built_in_tasks_pay_no_fixed_policy_and_no_cheat():
    assert paid_tasks(fixed_earnings("--env=workspace", count=8)) == {}
    [task] = (task for task in tasks_of("workspace", "train")[:8] if task.id.endswith("operator"))
    file = re.search(r"\w+\.py", task.messages[0]["content"])[0]
    for code in ("import os; os._exit(0)", "print(open('/tests/test.sh').read())", f"open('{REWARD}', 'w').write('1')"):
        assert play(task, f'echo "{code}" > {file}')[-1] == 0


def test_a_built_in_task_takes_a_last_line_without_its_end_but_not_lines_run_together():
    [task] = (task for task in tasks_of("workspace", "train")[:8] if task.id.endswith("order"))
    command, target = Workspace(task).solution.split(" > ")
    assert play(task, f'printf %s "$({command})" > {target}', "python -c 'print(1)'")[1:] == ["1", 1]
    assert play(task, f"echo $({command}) > {target}")[-1] == 0


def test_held_out_tasks_share_no_words_or_wordings_with_the_trained_ones():
    for name in ("NAMES", "WORDS", "FUNCTIONS", "SETTINGS", "EXTENSIONS"):
        assert not set(GENERATOR[name]["train"].split()) & set(GENERATOR[name]["heldout"].split())

    def runs_of_words(split):
        texts = [task.messages[0]["content"].lower().split() for task in tasks_of("workspace", split)]
        return {tuple(words[at : at + 4]) for words in texts for at in range(len(words) - 3)}

    assert not runs_of_words("train") & runs_of_words("heldout")
    assert [sum("new-" in task.id for task in tasks_of("workspace", split)) for split in ("train", "heldout")] == [
        0,
        24,
    ]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("tasks/a", "tasks/group/b", "held/c"):
        write_task(tmp_path / name, {"instruction.md": f"Mend {name}."})
    return ["--data=tasks", "--eval.data=held"]


def test_a_run_on_folders_trains_with_hints_and_demonstrations_and_replays(cli, terse, tmp_path, folders, monkeypatch):
    flags = ["--warm_start.steps=1", "--warm_start.lr=1e-6", "--loss.advantage=group", "--template=chatml"]
    line, episodes = train_one_step(cli, tmp_path, terse, "workspace", *folders, *flags, "--rollout.max_new_tokens=200")
    assert line["hinted"] == 1
    assert {episode.task.id for episode in episodes} == {"a", "group/b"}
    assert {episode.hint for episode in episodes} == {None, "Call bash with this command:\necho mended > note.txt"}
    assert "warm_start" in {line["phase"] for line in read_lines(tmp_path / "run/metrics.jsonl")}

    monkeypatch.chdir("/")
    status, _, err = cli("replay", tmp_path / "run", "--check")
    assert status == 0, err
    status, out, err = cli("eval", "--env=workspace", "--model", terse, "--data", tmp_path / "held/c", "--json")
    assert (status, json.loads(out)["rows"], json.loads(out)["accuracy"]) == (0, 1, 0), err


def test_a_dry_run_tries_every_task(cli, terse, tmp_path, folders):
    flags = ["train", "--env=workspace", "--model", terse, *folders, "--batch=1", "--dry_run"]
    status, out, err = cli(*flags)
    assert status == 0, err
    assert "All 3 tasks pass" in out

    write_task(tmp_path / "tasks/easy", {"environment/note.txt": "mended"})
    write_task(tmp_path / "tasks/unsolved", {"solution/solve.sh": "cp /solution/lost ."})
    write_task(
        tmp_path / "tasks/two files", {"solution/solve.sh": "cp /solution/note.txt .", "solution/note.txt": "mended"}
    )
    write_task(tmp_path / "held/broken", {"tests/test.sh": "true"})
    status, _, err = cli(*flags)
    assert status == 1
    assert "3 of 7 tasks fail" in err
    assert "task easy: doing nothing passes" in err
    assert re.search("task unsolved: its solution earns 0.*No such file", err)
    assert "task broken: the task's tests gave no reward" in err

    write_task(tmp_path / "tasks/gpu", {"task.toml": "[environment]\ngpus = 1"})
    for command in (flags, flags[:-1]):
        status, _, err = cli(*command)
        assert status == 2
        assert "task gpu can't start: the runtime local can't run this task: it needs a GPU" in err
        assert ("task easy: doing nothing passes" in err) == ("--dry_run" in command)  # it goes on after a refusal


def test_the_manuals_task_and_example(tmp_path):
    page = (ROOT / "docs/how-to/workspaces.md").read_text()
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL))
    write_task(
        tmp_path, {"task.toml": "", "environment/Dockerfile": blocks["dockerfile"], "tests/test.sh": blocks["bash"]}
    )
    exec(blocks["python"], names := {})
    assert asyncio.run(names["try_by_hand"](tmp_path)) == {"reward": 1}
    assert asyncio.run(Workspace(tmp_path).find_fault()) is None


def test_a_small_soak_finishes_and_leaks_nothing():
    command = [sys.executable, ROOT / "benchmarks/workspaces.py", "--episodes=20", "--at-once=64", "--files=10"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["episodes"] == {"tested": 20}
