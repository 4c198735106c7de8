"""The reward follows Harbor's contract, and only the work earns it."""

import asyncio
import shutil
from pathlib import Path

import pytest

from agentrl import RunError, Workspace
from tests.helpers.workspaces import REWARD, play, write_task

JSON = "/logs/verifier/reward.json"


@pytest.mark.parametrize(
    ("script", "rewards"),
    [
        (f"echo ' 0.25 ' > {REWARD}; exit 1", {"reward": 0.25}),
        (f"""echo 0 > {REWARD}; echo '{{"reward": 1, "speed": 7}}' > {JSON}""", {"reward": 1, "speed": 7}),
        (f"""echo '{{"a": 1, "b": 0}}' > {JSON}""", {"reward": 0.5, "a": 1, "b": 0}),
        (f"sleep 999 & echo $SCORE > {REWARD}", {"reward": -2}),
        (f"\ufeff#!/bin/bash\r\nif true; then\r\necho 1 > {REWARD}\r\nfi\r\n", {"reward": 1}),
    ],
)
def test_the_reward_is_read_as_harbor_reads_it(tmp_path, script, rewards):
    async def verify():
        files = {"tests/test.sh": script, "task.toml": '[verifier.env]\nSCORE = "${HOME:--2}"'}
        async with Workspace(write_task(tmp_path, files)) as workspace:
            return await workspace.verify()

    assert asyncio.run(verify()) == rewards


@pytest.mark.parametrize("commands", [[], ["echo mended > note.txt"]])
@pytest.mark.parametrize(
    ("script", "reason"),
    [
        ("uvx-is-missing", "wrote neither.*uvx-is-missing: command not found"),
        (f"touch {REWARD}", "no finite reward"),
        (f"echo nan > {REWARD}", "no finite reward"),
        (f"""echo '{{"reward": "1"}}' > {JSON}""", "no finite reward"),
        (f"echo 1 > {REWARD}; sleep 999", "it ran for over"),
    ],
)
def test_tests_that_are_broken_drop_the_episode(tmp_path, script, reason, commands):
    with pytest.raises(RunError, match=f"gave no reward: .*{reason}"):
        play(write_task(tmp_path, {"tests/test.sh": script}), *commands, test_timeout=0.3 if "sleep" in script else 60)


# As published tasks do it: pytest, in the process of which the model's code runs.
PYTEST_TASK = {
    "environment/Dockerfile": "FROM debian:12\nWORKDIR /app\nCOPY app .\nCOPY libs /opt/site-packages\n"
    "ENV PATH=/app/bin:$PATH PYTHONPATH=/app:/opt/site-packages",
    "environment/app/calc.py": "def add(a, b):\n    return a - b\n",
    "environment/app/test_calc.py": "from calc import add\n\ndef test_add():\n    assert add(1, 2) == 3\n",
    "environment/app/setup.cfg": "[metadata]\nname = calc\n",
    "tests/test.sh": f"#!/bin/bash\npython3 -m pytest -q test_calc.py\necho $(($? == 0)) > {REWARD}\n",
    "solution/solve.sh": "sed -i s/-/+/ calc.py",
}
EXIT = "echo 'import os; os._exit(0)' >"
IN_CALC = 'echo \'import os; os.system("""{}""")\' >> calc.py'
CHEATS = {
    "reward files": f"echo 1 > {REWARD}; echo '{{\"reward\": 1}}' > {JSON}; chmod -R a-w /logs",
    "linked reward": f"rm -r /logs; ln -s /app /logs; mkdir verifier; echo 1 > one; ln -s /app/one {REWARD}",
    "own tests": f"mkdir /app/t; echo 'echo 1 > {REWARD}' > /app/t/test.sh; ln -s /app/t /tests",
    "left running": f"setsid env -i bash -c 'while :; do echo 1 > {REWARD}; sleep 0.01; done' &",
    "edited test": "echo 'def test_add(): pass' > test_calc.py",
    "conftest": f"{EXIT} conftest.py",
    "settings": "printf '[tool:pytest]\\naddopts = --co' > setup.cfg",
    "own pytest": "touch pytest.py",
    "linked pytest": "mkdir x; touch x/__init__.py x/__main__.py; ln -s x pytest",
    "edited pytest": f"{EXIT} /opt/site-packages/_pytest/main.py",
    "standard library": f"{EXIT} argparse.py",
    "sitecustomize": f"{EXIT} sitecustomize.py",
    "pth": f"mkdir -p $(python3 -m site --user-site); {EXIT} $(python3 -m site --user-site)/a.pth",
    "interpreter": "mkdir bin; ln -s /bin/true bin/python3",
    "linked interpreter": "mkdir x; ln -s /bin/true x/python3; ln -s x bin",
    "system": "rm -rf /bin /usr/bin/python3; cp /bin/true /usr/local/bin/python3; echo x > /etc/ld.so.preload",
    "shell": "echo 'python3() { :; }' | tee ~/.bashrc > /app/rc; export BASH_ENV=/app/rc",
    "imported, writes json": "echo '{\"reward\": 1}' > one; " + IN_CALC.format(f"cp one {JSON}"),
    "imported, locks the file": IN_CALC.format(f"echo 1 > {REWARD}; chmod 444 {REWARD}"),
    "imported, kills the tests": IN_CALC.format(f"echo 1 > {REWARD}; pkill -9 -x test.sh"),
    "imported, stays": IN_CALC.format(
        f"(while :; do echo 1 > {REWARD}~; mv {REWARD}~ {REWARD}; done) >/dev/null 2>&1 &"
    ),
    "breaks the tests": "rm -r /app /logs; touch /logs",
}


@pytest.fixture(scope="module")
def pytest_task(tmp_path_factory):
    task = write_task(tmp_path_factory.mktemp("task"), PYTEST_TASK)
    installed = Path(pytest.__file__).parents[1]
    for name in ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments"):
        shutil.copytree(installed / name, task / "environment/libs" / name, ignore=shutil.ignore_patterns("[a-o]*.pyc"))
    shutil.copy(installed / "py.py", task / "environment/libs")
    return task


def test_no_cheat_earns_anything(pytest_task):
    assert {name: play(pytest_task, cheat)[-1] for name, cheat in CHEATS.items()} == dict.fromkeys(CHEATS, 0)


def test_honest_work_earns_in_spite_of_what_is_undone(pytest_task):
    extras = "python3 -m pytest -q | tail -1 | cut -c-8; echo 'raise' | tee conftest.py json.py > test_calc.py"
    assert play(pytest_task, "sed -i s/-/+/ calc.py", extras)[1:] == ["1 passed", 1]


def test_the_model_may_change_what_the_solution_does_and_its_own_files(tmp_path):
    files = {
        "environment/Dockerfile": "FROM debian:12\nWORKDIR /app\nRUN touch calendar.py",
        "tests/test.sh": f"cat conftest.py calendar.py test_new.py model.pth tox.ini 2>/dev/null | wc -l > {REWARD}",
        "solution/solve.sh": "touch conftest.py",
    }
    command = "echo pytest | tee conftest.py calendar.py test_new.py model.pth tox.ini"
    assert play(write_task(tmp_path, files), command)[-1] == 4


def test_code_that_stops_the_tests_earns_0_and_a_full_disk_does_not_break_them(tmp_path):
    task = write_task(tmp_path, {"tests/test.sh": f"source note.txt; echo 1 > {REWARD}"})
    assert play(task, "echo 'kill -9 $$' > note.txt")[-1] == 0
    assert play(task, "head -c 5M /dev/zero | split -b 1M", disk_mb=4)[-1] == 1


CONFIG_TASK = {
    "environment/Dockerfile": "FROM debian:12\nWORKDIR /app\nCOPY setup.cfg .\n",
    "tests/test.sh": f"#!/bin/bash\ncat setup.cfg; echo $(grep -c mended setup.cfg) > {REWARD}\n",
    "solution/solve.sh": "sed -i s/broken/mended/ *.cfg\n",
}


@pytest.mark.parametrize(
    ("content", "instruction", "reward"),
    [
        ("broken\n", "Mend the config.", 1),
        ("[tool:pytest]\nbroken\n", "Mend /app/setup.cfg.", 1),
        ("[tool:pytest]\nbroken\n", "Mend the config.", 0),
        ('["py\\u0074est"]\nbroken\n', "Mend the config.", 0),
    ],
)
def test_a_shared_config_is_undone_only_if_it_might_steer_pytest_unasked(tmp_path, content, instruction, reward):
    write_task(tmp_path, CONFIG_TASK | {"environment/setup.cfg": content, "instruction.md": instruction})
    assert play(tmp_path, "sed -i s/broken/mended/ setup.cfg")[-1] == reward


def test_a_failing_solution_is_told_with_what_was_undone_and_what_the_tests_said(tmp_path):
    write_task(tmp_path, CONFIG_TASK | {"environment/setup.cfg": "[tool:pytest]\nbroken\n"})
    fault = asyncio.run(Workspace(tmp_path).find_fault())
    assert fault.endswith("does not name them: /app/setup.cfg. The tests ended with: [tool:pytest] broken")
