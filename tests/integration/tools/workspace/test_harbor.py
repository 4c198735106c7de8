"""Harbor itself: its loader on our tasks, and its environments as runtimes."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from agentrl import InputError, Workspace
from tests.helpers.files import ROOT
from tests.helpers.processes import alive, wait_until
from tests.helpers.workspaces import REWARD, play, write_task

PYTHON = ROOT / ".venv-harbor/bin/python"
pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="needs Harbor, and so Python 3.12: run make others")

LOAD = """
import sys
from pathlib import Path
from harbor.models.task.task import Task

for folder in sorted(Path(sys.argv[1]).glob("*/*")):
    assert Task.is_valid_dir(folder), folder
    print(Task(folder).instruction.strip())
"""


@pytest.fixture
def boxed(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    (registry := tmp_path / "registry").mkdir()
    yield {
        "runtime": "boxed_environment:Boxed",
        "harbor_python": str(PYTHON),
        "harbor_args": {"registry": str(registry)},
    }
    assert list(registry.iterdir()) == []


def test_its_loader_accepts_our_tasks_and_reads_the_same_instructions(tmp_path):
    subprocess.run([sys.executable, ROOT / "datasets/generate_workspace.py", tmp_path], check=True)
    loaded = subprocess.check_output([PYTHON, "-c", LOAD, tmp_path], env={"HARBOR_TELEMETRY": "0"}, text=True)
    ours = [row["messages"][0]["content"] for row in Workspace.rows(tmp_path)]
    assert len(ours) == 328
    assert loaded.splitlines() == ours


def test_episodes_run_in_one_of_its_environments(tmp_path, boxed):
    task = write_task(tmp_path / "task", {"task.toml": '[environment.env]\nA = "b"'})
    long = "x'" * 100_000

    async def episode():
        async with Workspace(task, **boxed) as workspace:
            assert await workspace.find_fault() is None
            assert await workspace.bash("cd /tmp; echo $A é; exit 3") == "b é\n[exit status 3]"
            assert await workspace.bash(f'echo -n "{long}" | wc -c; pwd') == "200000\n/tmp"
            assert await workspace.edit_file("../app/note.txt", "broken", "mended") == "Edited."
            assert await workspace.read_file("/app/note.txt") == "mended\n"
            [entry] = (tmp_path / "registry").iterdir()
            assert json.loads(entry.read_text())["network"] == "no-network"
            return await workspace.verify()

    assert asyncio.run(episode()) == {"reward": 1}
    assert play(task, "sleep 999", command_timeout=1, **boxed) == ["[stopped: it ran for over 1 seconds]", 0]

    cheats = [
        "(until [ -e /tests ]; do sleep 0.01; done; while :; do echo mended > note.txt; done) & echo started",
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json",
        "echo 'print(1)' | tee json.py > test_it.py",
    ]
    files = {"environment/test_it.py": "import json\nprint(int(open('note.txt').read() == 'mended\\n'))"}
    task = write_task(tmp_path / "python", files | {"tests/test.sh": f"sleep 0.2; python3 test_it.py > {REWARD}"})
    assert play(task, *cheats, **boxed) == ["started", "[exit status 0]", "[exit status 0]", 0]
    assert play(task, "echo mended > note.txt", cheats[2], **boxed)[-1] == 1

    with pytest.raises(InputError, match=r"can't run this task: .*GPU"):
        play(write_task(tmp_path / "gpu", {"task.toml": "[environment]\ngpus = 1"}), **boxed)
    with pytest.raises(InputError, match=r"no such runtime. There are: local, .*docker.*podman"):
        play(task, **boxed | {"runtime": "dockr"})


KILLED = """
import asyncio, json, sys
from agentrl import Workspace

async def main():
    async with Workspace(sys.argv[1], **json.loads(sys.argv[2])) as workspace:
        print(await workspace.bash("echo started"), flush=True)
        await workspace.bash("sleep 999")

asyncio.run(main())
"""


def test_a_kill_stops_its_environments(tmp_path, boxed):
    command = [sys.executable, "-c", KILLED, write_task(tmp_path / "task"), json.dumps(boxed)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as process:
        assert process.stdout.readline() == b"started\n"
        [entry] = (tmp_path / "registry").iterdir()
        box = json.loads(entry.read_text())["pid"]
        process.kill()
    wait_until(lambda: not entry.exists())
    assert not alive(box)


def test_without_harbor_the_message_says_how_to_get_it(tmp_path):
    with pytest.raises(InputError, match="pip install harbor"):
        play(write_task(tmp_path), runtime="docker", harbor_python="/usr/bin/python3")
