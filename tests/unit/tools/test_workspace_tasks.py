"""Reading task folders in Harbor's layout."""

import pytest

from agentrl import InputError
from agentrl.data.tasks import read_tasks
from agentrl.tools.workspace.task import Network, read_task
from tests.helpers.workspaces import FILES, write_task

OLDER = """
version = "1.0"
[metadata]
tags = ["a"]
[agent]
timeout_sec = 900.0
[verifier]
network_mode = "allowlist"
allowed_hosts = ["example.com"]
env = {B = "${SOME_KEY:-none}"}
[environment]
memory = "2G"
storage_mb = 10
env = {A = "1"}
"""


def test_limits_networks_and_variables_are_read_for_each_phase(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "private")
    task = read_task(write_task(tmp_path, {"task.toml": OLDER}))
    assert (task.memory_mb, task.disk_mb, task.agent.timeout, task.verifier.timeout) == (2048, 10, 900, None)
    assert (task.agent.network, task.verifier.network) == (Network(), Network("allowlist", ("example.com",)))
    assert (task.agent.variables, task.verifier.variables) == ({"A": "1"}, {"A": "1", "B": "none"})


@pytest.mark.parametrize(
    ("line", "mode"),
    [("", "public"), ("allow_internet = false", "no-network"), ('network_mode = "no-network"', "no-network")],
)
def test_a_network_by_default_is_only_for_a_task_that_does_not_say(tmp_path, line, mode):
    task = read_task(write_task(tmp_path, {"task.toml": f"[environment]\n{line}"}), network_by_default=True)
    assert task.agent.network.mode == task.verifier.network.mode == mode


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_task_saved_on_windows_gives_the_same_row(tmp_path, encoding):
    files = FILES | {"instruction.md": "<!-- a canary -->\n\nMend it.\n# No canary\n"}
    [task] = read_tasks(
        write_task(tmp_path, {name: text.replace("\n", "\r\n").encode(encoding) for name, text in files.items()})
    )
    assert (task.id, task.messages) == (tmp_path.name, ({"role": "user", "content": "Mend it.\n# No canary"},))
    assert task.extra == {"task_folder": str(tmp_path), "hint": "Call bash with this command:\necho mended > note.txt"}


@pytest.mark.parametrize(
    ("files", "hint"),
    [
        ({"task.toml": '[metadata]\nhint = "Look."'}, "Look."),
        ({"solution/solve.sh": None}, None),
        ({"solution/solve.sh": "cp /solution/a ."}, None),
        ({"solution/solve.sh": 'cp "$(dirname "$0")/a" .'}, None),
        ({"solution/solve.sh": "#!/usr/bin/python3\nprint()"}, None),
        ({"solution/solve.sh": "echo " * 500}, None),
        ({"solution/solve.sh": "#!/bin/bash\nset -euo pipefail\n\nrm x"}, "Call bash with this command:\nrm x"),
        ({"solution/solve.sh": "touch /app/solution.txt"}, "Call bash with this command:\ntouch /app/solution.txt"),
    ],
)
def test_a_solution_is_a_hint_only_if_the_model_could_follow_it(tmp_path, files, hint):
    assert read_tasks(write_task(tmp_path, files))[0].extra.get("hint") == hint


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"task.toml": None}, "cannot read .*task.toml"),
        ({"task.toml": "a = "}, "task.toml: Invalid value"),
        ({"task.toml": "agent = 3"}, "agent can't be 3"),
        ({"task.toml": '[agent]\ntimeout_sec = "9"'}, "timeout_sec can't be '9'"),
        ({"task.toml": "[agent]\ntimeout_sec = nan"}, "above 0"),
        ({"task.toml": '[environment]\nmemory = "2 gigs"'}, "a size such as"),
        ({"task.toml": '[environment]\nnetwork_mode = "none"'}, "one of no-network"),
        ({"task.toml": '[environment]\nos = "windows"'}, "only tasks for Linux"),
        ({"task.toml": '[verifier.env]\nKEY = "${OPENAI_API_KEY}"'}, "your variable OPENAI_API_KEY"),
        ({"task.toml": '[[steps]]\nname = "a"'}, "one step"),
        ({"instruction.md": " \n"}, "instruction.md is empty"),
        ({"instruction.md": b"caf\xe9"}, "instruction.md:1: this is not UTF-8"),
        ({"tests/test.sh": None}, "has no tests/test.sh"),
    ],
)
def test_a_bad_task_among_good_ones_is_refused_by_its_file(tmp_path, files, message):
    write_task(tmp_path / "good")
    write_task(tmp_path / "bad", files)
    with pytest.raises(InputError, match=message):
        read_tasks(tmp_path)
