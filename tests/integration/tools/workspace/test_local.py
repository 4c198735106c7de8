"""The runtime `local`: the tools, the walls and the limits. Each program is bounded, and aims at the test's own."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import uuid
from pathlib import Path

import psutil
import pytest
import webencodings

import agentrl
from agentrl import Call, InputError, RunError, Workspace, run_calls
from agentrl.tools.sandbox.file_system import ImageStore
from tests.helpers.files import ROOT, readable_file
from tests.helpers.processes import alive, wait_until
from tests.helpers.workspaces import play, write_task


def call_tools(folder, *calls):
    async def episode():
        async with Workspace(folder) as workspace:
            return [(await run_calls([Call(*call)], workspace.tools))[0]["content"] for call in calls]

    return asyncio.run(episode())


def with_dockerfile(folder, lines, files=None):
    return write_task(folder, {"environment/Dockerfile": f"FROM debian:12\nWORKDIR /app\n{lines}\n", **(files or {})})


@pytest.mark.parametrize("has_overlays", [True, False])
def test_each_episode_changes_only_its_own_copy(tmp_path, monkeypatch, has_overlays):
    if not has_overlays:
        monkeypatch.setattr(ImageStore, "_has_attributes", lambda self: False)
    task = write_task(tmp_path)
    replace_folder = "cd /; rm -r /app && mkdir /app && echo mended > /app/note.txt; touch /app/conftest.py; ls /app"
    assert play(task, replace_folder) == ["conftest.py\nnote.txt", 1]
    assert play(task, "ls; cat note.txt") == ["note.txt\nbroken", 0]
    assert (task / "environment/note.txt").read_text() == "broken\n"


def test_the_shell_keeps_its_folder_its_variables_and_its_background(tmp_path):
    commands = {
        "cd /tmp; export A='x y'; sleep 999 & echo $! > pid; echo é >/dev/stderr": "é",
        "pwd; echo $A; kill -0 $(cat pid)": "/tmp\nx y",
        "echo last; exit 3": "last\n[exit status 3]",
        "set -e; exec >/dev/null; false": "[exit status 1]",
        "read line; echo $?": "1",
        "kill -9 -1; kill -9 1; echo on": "on",
        r"printf 'a\0\xffb'": "a\ufffdb",
    }
    assert play(write_task(tmp_path), *commands) == [*commands.values(), 0]


def test_long_output_keeps_its_start_and_end(tmp_path):
    output, endless, _ = play(write_task(tmp_path), "seq 100000; false", "yes")
    assert output.startswith("1\n2\n")
    assert output.endswith("99999\n100000\n[exit status 1]")
    assert "[cut: 586" in output
    assert len(output) <= 2000
    assert endless.endswith("[stopped: it printed over 16 MB]")


def test_files_are_read_written_and_edited_as_they_are(tmp_path):
    text = "'$(id)' \"é\" \\n `x`\n" * 9000
    task = write_task(tmp_path, {"environment/note.txt": b"a\r\nb\r\n\xff"})
    calls = [
        ("write_file", {"path": "-new/a b", "content": text}, "Written."),
        ("bash", {"command": "cd ./-new; wc -c < 'a b'"}, str(len(text.encode()))),
        ("edit_file", {"path": "a b", "old": "é", "new": ""}, "it occurs 9000 times"),
        ("edit_file", {"path": "../note.txt", "old": "a\nb", "new": "c\nd"}, "Edited."),
        ("bash", {"command": "od -An -c ../note.txt | tr -d ' '"}, r"c\r\nd\r\n377"),
        ("write_file", {"path": "~/x", "content": "home"}, "Written."),
        ("read_file", {"path": "/root/x"}, "home"),
        ("read_file", {"path": "/dev/zero"}, "there is no file /dev/zero"),
        ("write_file", {"path": "/usr/bin/x", "content": ""}, "Read-only file system"),
        ("bash", {"command": "echo \0"}, "NUL"),
    ]
    results = call_tools(task, *(call[:2] for call in calls))
    for (*_, expected), result in zip(calls, results, strict=True):
        assert expected in result


def test_the_model_sees_no_tests_solution_files_or_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "private-value")
    search = "grep -rlsw 'mende[d]' /app /etc /home /logs /opt /root /run /tmp /var /dev/shm"
    with readable_file() as file:
        commands = [f"cat {file} /tests/* /solution/* {tmp_path}/tests/* 2>/dev/null", search]
        commands.append("cat /proc/*/environ /proc/*/cmdline | grep -c 'private-valu[e]'")
        outputs = play(write_task(tmp_path), *commands)
        assert outputs == ["[exit status 1]", "[exit status 1]", "0\n[exit status 1]", 0]
        link = ("bash", {"command": f"ln -s {file} link"})
        results = call_tools(
            tmp_path, link, ("read_file", {"path": "link"}), ("write_file", {"path": "link", "content": ""})
        )
        assert "there is no file" in results[1]
        assert file.read_text() == "kept"


@pytest.mark.parametrize(
    ("config", "is_reached"),
    [
        ("", False),
        ('[environment]\nnetwork_mode = "public"', True),
        ("[environment]\nallow_internet = true", True),
        ('[environment]\nnetwork_mode = "public"\n[agent]\nnetwork_mode = "no-network"', False),
    ],
)
def test_there_is_a_network_only_if_the_task_asks(tmp_path, config, is_reached):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = f": 2>/dev/null >/dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert play(write_task(tmp_path, {"task.toml": config}), command)[0] == f"[exit status {int(not is_reached)}]"


HOLD = "python3 -c 'import time; x = b\"x\" * ({} << 20); time.sleep(999)'"
FORKS = """python3 -c '
import os, time
children = []
try:
    for n in range(100):
        children.append(os.fork() or (time.sleep(999), os._exit(0)))
except OSError:
    print("refused", n < 20)
for child in children:
    os.kill(child, 9)
    os.wait()'"""
SHARED = """python3 -c '
import mmap, time
memory = mmap.mmap(-1, 200 << 20)
for _ in range(200):
    memory.write(b"x" * 2**20)
time.sleep(999)'"""


@pytest.mark.parametrize(
    ("command", "settings", "expected"),
    [
        (HOLD.format(200), {"memory_mb": 100}, "MemoryError"),
        (f"for i in 1 2 3 4; do {HOLD.format(50)} & done; wait", {"memory_mb": 100}, "it used over 100 MB of memory"),
        (SHARED, {"memory_mb": 100}, "it used over 100 MB of memory"),
        ("python3 -c 'import os; os.memfd_create(\"x\")'", {}, "not implemented"),
        (FORKS, {"processes": 20}, "refused True"),
        ("for f in /a /tmp/a /etc/a /dev/shm/a; do head -c 3M /dev/zero > $f; done", {"disk_mb": 10}, "No space left"),
        ("mkdir a; cd a; seq 2000 | xargs touch 2>&1 | head -1; cd ..; rm -r a", {"disk_mb": 10}, "No space left"),
        ("touch /dev/a /etc/ssl/a /usr/a 2>&1 | grep -c Read-only", {}, "3"),
    ],
    ids=["allocation", "sum", "shared", "memfd", "processes", "bytes", "files", "elsewhere"],
)
def test_a_limit_stops_the_command_and_the_episode_goes_on(tmp_path, command, settings, expected):
    _, output, after, reward = play(write_task(tmp_path), "echo mended > note.txt", command, "echo on", **settings)
    assert expected in output
    assert (after, reward) == ("on", 1)


def test_a_command_that_hangs_is_stopped_with_all_that_runs(tmp_path):
    async def episode():
        async with Workspace(write_task(tmp_path), command_timeout=0.5) as workspace:
            assert (await workspace.bash("setsid sleep 999 & sleep 999")).endswith("ran for over 0.5 seconds]")
            assert "sleep" not in [process.name() for process in psutil.Process().children(recursive=True)]
            assert not workspace.is_out_of_time
        write_task(tmp_path, {"task.toml": "[agent]\ntimeout_sec = 0.2"})
        async with Workspace(tmp_path) as workspace:
            await workspace.bash("sleep 999")
            assert workspace.is_out_of_time

    asyncio.run(episode())


def test_a_machine_that_runs_short_of_memory_drops_the_largest_episode(tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.tools.sandbox.file_system.LEAST_FREE_SHARE", 2)
    monkeypatch.setattr("agentrl.tools.sandbox.file_system.LARGE_ROOT_BYTES", 30 * 2**20)

    async def episodes():
        async with Workspace(write_task(tmp_path)) as large, Workspace(tmp_path) as small:
            await small.bash("echo mended > note.txt")
            with pytest.raises(RunError, match="ran short of memory"):
                await large.bash("head -c 40M /dev/zero > a; sleep 999")
            return await small.verify()

    assert asyncio.run(episodes()) == {"reward": 1}


def test_without_bubblewrap_the_message_says_what_is_needed(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: "/missing/bwrap")
    with pytest.raises(RunError, match=r"(?s)did not start: .*/missing/bwrap.*apt install bubblewrap"):
        play(write_task(tmp_path, {"environment/Dockerfile": "FROM a"}))


KILLED = """
import asyncio, sys
from agentrl import Workspace

async def main():
    async with Workspace(sys.argv[1]) as workspace:
        await workspace.bash("trap '' HUP TERM; setsid sleep 999 & (sleep 999 &); head -c 1M /dev/zero > /tmp/a")
        print(flush=True)
        await workspace.bash("sleep 999")

asyncio.run(main())
"""


def test_a_kill_leaves_no_process_file_or_mount(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    command = [sys.executable, "-c", KILLED, write_task(tmp_path / "task")]
    variables = os.environ | {"TMPDIR": str(scratch), "HOME": str(scratch)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables, cwd=ROOT) as process:
        assert process.stdout.readline() == b"\n"
        started = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(started) > 6
    wait_until(lambda: not any(alive(child.pid) for child in started))
    assert list(scratch.iterdir()) == []
    assert "scratch /sys" not in Path("/proc/mounts").read_text()


def test_a_program_gets_variables_and_mounts(tmp_path):
    (private := tmp_path / "private").mkdir(mode=0o700)
    (private / "agent").mkdir()
    (private / "agent/run.py").write_text(
        "import os, subprocess\n"
        "subprocess.Popen(['sleep', '999'])\n"
        "print(input(), os.environ['KEY'], os.access(__file__, os.W_OK))\n"
        "open('note.txt', 'w').write('mended')\n"
        "raise SystemExit(3)"
    )

    async def episode(**streams):
        async with Workspace(write_task(tmp_path / "task")) as workspace:
            mounts = {"/opt/agent": private / "agent"}
            ran = await workspace.run_program(["python3", "/opt/agent/run.py"], {"KEY": "k"}, mounts, **streams)
            assert "sleep" not in [process.name() for process in psutil.Process().children(recursive=True)]
            return ran.status, await workspace.verify()

    with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout:
        stdin.write(b"task\n")
        stdin.seek(0)
        assert asyncio.run(episode(stdin=stdin, stdout=stdout)) == (3, {"reward": 1})
        stdout.seek(0)
        assert stdout.read() == b"task k False\n"


def test_the_dockerfile_is_followed(tmp_path):
    lines = r"""
ARG NAME=data
env GREETING="hello there" \
    # a comment
    PATH=/app/bin:$PATH
ENV OLD two words
COPY . /all
COPY --chmod=755 hello bin/
COPY ["note.txt", "renamed.txt"]
COPY note.txt /tmp
COPY --chown=a:b data/*.csv ${NAME}/
WORKDIR /usr/src/app
RUN echo $NAME > built && \
    hello >> built
RUN cat >> built <<'END'
# $kept
END
CMD ["bash"]
"""
    files = {"hello": "#!/bin/sh\necho $GREETING", "data/a.csv": "", "data/b.log": "", ".dockerignore": "**/*.log\n.*"}
    task = with_dockerfile(tmp_path, lines, {f"environment/{name}": text for name, text in files.items()})
    listing, built, _ = play(task, "find /all /app /tmp -type f | sort | xargs", "pwd; cat built; echo $OLD $NAME")
    in_all = "/all/Dockerfile /all/data/a.csv /all/hello /all/note.txt"
    assert listing == f"{in_all} /app/bin/hello /app/data/a.csv /app/renamed.txt /tmp/note.txt"
    assert built == "/usr/src/app\ndata\nhello there\n# $kept\ntwo words"


def test_an_image_is_built_once_for_episodes_side_by_side(tmp_path):
    task = with_dockerfile(tmp_path, "RUN cat /proc/sys/kernel/random/uuid > id")

    async def episode():
        async with Workspace(task) as workspace:
            return await workspace.bash("echo x >> id; cat id")

    async def episodes():
        return await asyncio.gather(*(episode() for _ in range(8)))

    [output] = set(asyncio.run(episodes()))
    assert uuid.UUID(output.removesuffix("\nx"))


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"environment/Dockerfile": "FROM a\nRUN touch /usr/bin/tool"}, "Dockerfile:2 failed.*Read-only"),
        ({"environment/Dockerfile": "FROM a\nCOPY note.txt /usr/local/bin/"}, "Dockerfile:2 failed.*Read-only"),
        ({"environment/Dockerfile": "FROM a\nFROM b"}, "Dockerfile:2: it builds in several stages"),
        ({"environment/Dockerfile": "FROM a\nCOPY --from=b x y"}, "COPY --from=b"),
        ({"environment/Dockerfile": "FROM a\nCOPY ../tests /app"}, "there is no ../tests"),
        ({"environment/Dockerfile": "FROM a\nUSER web"}, "can't follow USER"),
        ({"environment/Dockerfile": 'FROM a\nENTRYPOINT ["x"]'}, "can't follow ENTRYPOINT"),
        ({"environment/Dockerfile": None, "task.toml": '[environment]\ndocker_image = "x:1"'}, "the image x:1"),
        ({"environment/docker-compose.yaml": ""}, "the services of docker-compose.yaml"),
        ({"task.toml": "[environment]\ngpus = 1"}, "a GPU"),
        ({"task.toml": '[agent]\nnetwork_mode = "allowlist"'}, "allowed hosts"),
        ({"task.toml": '[agent]\nuser = "web"'}, "the user web"),
        ({"task.toml": '[verifier]\nenvironment_mode = "separate"'}, "a container of their own"),
    ],
)
def test_what_it_cannot_honour_is_refused_with_the_reason(tmp_path, files, reason):
    with pytest.raises(InputError, match=f"run this task: .*{reason}"):
        play(write_task(tmp_path, files))


def test_a_link_in_the_task_copies_none_of_the_users_files(tmp_path):
    with readable_file() as file:
        task = with_dockerfile(tmp_path / "all", "COPY . .")
        (task / "environment/link").symlink_to(file)
        assert "No such file" in play(task, "cat link")[0]
        task = with_dockerfile(tmp_path / "named", "COPY link .")
        (task / "environment/link").symlink_to(file)
        with pytest.raises(InputError, match="there is no link"):
            play(task)


def test_it_works_for_a_user_who_is_not_root():
    """Root's sandboxes take another path. The system's Python may be the only one that this user can read."""
    if os.geteuid():
        pytest.skip("the other tests have shown it")
    script = "from tests.helpers.workspaces import *; import sys; print(play(sys.argv[1], *sys.argv[2:], processes=20))"
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        Path().chmod(0o755)
        for package in (agentrl, psutil, webencodings):
            shutil.copytree(Path(package.__file__).parent, package.__name__, ignore=shutil.ignore_patterns("*.pyc"))
        Path("tests/helpers").mkdir(parents=True)
        shutil.copy(ROOT / "tests/helpers/workspaces.py", "tests/helpers")
        commands = [FORKS, "echo mended > note.txt; echo > conftest.py; chmod 0 .; ls"]
        command = ["/usr/bin/python3", "-c", script, write_task(Path("task")), *commands]
        result = subprocess.run(
            command, user=65533, group=65533, extra_groups=[], env={"PATH": "/usr/bin"}, capture_output=True, text=True
        )
    assert result.stdout == "['refused True', 'conftest.py\\nnote.txt', 1.0]\n", result.stderr
