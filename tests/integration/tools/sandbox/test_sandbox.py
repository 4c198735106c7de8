"""The sandbox and the python tool, with harmless programs that go past a limit or reach for what the test has made."""

import asyncio
import contextlib
import json
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from agentrl.config.settings import SandboxSettings
from agentrl.data.tasks import read_tasks
from agentrl.errors import RunError
from agentrl.tools.sandbox.box import Sandbox, open_sandbox
from agentrl.tools.sandbox.python_tool import open_python
from agentrl.training.setup.env_classes import load_environment
from tests.helpers.episodes import make_runner
from tests.helpers.files import readable_file, shared
from tests.helpers.processes import alive, require, wait_until


@pytest.fixture(autouse=True)
def bubblewrap():
    require(shutil.which("bwrap"), "needs bubblewrap")


@contextlib.contextmanager
def python_tool(**settings):
    """Gives a function that runs code and returns the tool's result. No process may be left afterwards."""
    before = set(psutil.Process().children(recursive=True))
    with open_python(open_sandbox(SandboxSettings(**{"timeout": 60} | settings)), 2) as tool:
        yield lambda code: asyncio.run(tool.run({"code": code}))
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("code", "result"),
    [
        ("import math, fractions\nprint('é', math.factorial(5))", {"output": "é 120"}),
        ("x = 6\nx * 7", {"output": "42"}),
        ("", {"output": ""}),
        ("print(1)\n1 / 0", {"error": "ZeroDivisionError: division by zero", "output": "1"}),
        ("def", {"error": "SyntaxError: invalid syntax (<code>, line 1)"}),
        ("input()", {"error": "EOFError: EOF when reading a line"}),
        ("print(2); exit(); 1 / 0", {"output": "2"}),
        ("import os; os.abort()", {"error": "it crashed"}),
        ("open('a', 'w').write('own'); open('/tmp/a').read()", {"output": "'own'"}),
        ("print('first')\nwhile True: pass", {"error": "it ran for over 2 seconds", "output": "first"}),
        ("import time; time.sleep(99)", {"error": "it ran for over 2 seconds"}),
        ("x = bytearray(600 * 2**20)", {"error": "MemoryError"}),
        ("while True: print('x' * 99999)", {"error": "it wrote over 65,536 bytes", "output": "x" * 65536}),
    ],
)
def test_a_call_returns_its_output_or_error_and_the_next_call_works(code, result):
    with python_tool(timeout=2 if "ran for over" in result.get("error", "") else 60) as run:
        assert run(code) == result
        assert run("1 + 1") == {"output": "2"}


FORKS = """
import os, time
made = 0
try:
    while made < 20:
        if not os.fork():
            os.setsid(); os.close(1); os.close(2); time.sleep(99); os._exit(0)
        made += 1
finally:
    print(made)
"""


def any_process_has(text):
    """Whether the text is in the command line of any process."""
    return any(text in " ".join(process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


def descendants_with(text, pid):
    """The process's descendants that have the text in their command line. None are given while one is just ending."""
    try:
        children = psutil.Process(pid).children(recursive=True)
        return [child for child in children if text in " ".join(child.cmdline())]
    except psutil.Error:
        return []


@pytest.mark.parametrize("processes", [1, 3])
def test_processes_are_counted_and_none_outlives_the_call(processes):
    with python_tool(processes=processes, memory_mb=333) as run:
        result = run(FORKS)
        assert result["output"] == str(processes - 1)
        assert "BlockingIOError" in result["error"]

    memory_limit = f'"AS": {333 * 2**20}'  # it tells this test's sandboxes from any others
    wait_until(lambda: not any_process_has(memory_limit), 60)


def test_files_network_and_environment_are_out_of_reach(monkeypatch):
    monkeypatch.setenv("A_SECRET_OF_THIS_TEST", "1")
    with readable_file() as file, socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(0.2)
        probes = [
            f"open({str(file)!r}).read()",
            f"open({str(file)!r}, 'a').write('!')",
            f"import socket; socket.create_connection({listener.getsockname()}, 1)",
            f"import os; os.kill({psutil.Process().pid}, 0)",
        ]
        with python_tool() as run:
            for probe in probes:
                assert "error" in run(probe)
            assert "A_SECRET" not in run("import os; os.environ")["output"]
            assert "error" in run("open('/x', 'w')")
            assert "error" in run("import resource; resource.setrlimit(resource.RLIMIT_AS, (-1, -1))")
            assert "No space" in run("for i in range(9): open(str(i), 'wb').write(bytes(2**22))")["error"]
            assert run("import os; os.listdir('/tmp')") == {"output": "[]"}
        with pytest.raises(TimeoutError):
            listener.accept()

        # Without a sandbox each probe succeeds, so it was the sandbox that stopped them.
        with python_tool(backend="unsafe") as run:
            for probe in probes:
                assert "error" not in run(probe)


def test_a_killed_run_takes_its_sandbox_with_it():
    arguments = json.dumps({"code": "import time; time.sleep(99)"})
    command = [sys.executable, "-m", "agentrl", "tools", "call", "python", arguments]
    command += ["--tools=python", "--tool.builtin=false", "--sandbox.timeout=90"]
    cpu_limit = '"CPU": 92'  # it tells the call's sandbox from the probe's

    with subprocess.Popen(command) as run:
        wait_until(lambda: len(descendants_with(cpu_limit, run.pid)) == 3)  # two of bubblewrap, and Python
        processes = descendants_with(cpu_limit, run.pid)
        run.kill()
    wait_until(lambda: not any(alive(process.pid) for process in processes), 60)


@pytest.mark.parametrize(
    "fake_bwrap",
    [
        pytest.param(None, id="not installed"),
        pytest.param("echo no namespaces here; exit 1", id="fails"),
        pytest.param('while [ "$1" != --remount-ro ]; do shift; done; shift 2; exec "$@"', id="confines nothing"),
    ],
)
def test_without_a_working_sandbox_nothing_runs_unless_it_is_asked_for(cli, monkeypatch, fake_bwrap):
    flags = ["tools", "call", "python", '{"code": "6 * 7"}', "--tools=python", "--tool.builtin=false"]
    with readable_file("bwrap", f"#!/bin/sh\n{fake_bwrap}\n") as file:
        monkeypatch.setenv("PATH", str(file.parent) if fake_bwrap else "/nowhere")

        status, out, err = cli(*flags)
        assert status == 2
        assert out == ""
        assert "apt install bubblewrap" in err
        assert "--sandbox.backend unsafe" in err

        status, out, err = cli(*flags, "--sandbox.backend=unsafe")
        assert status == 0
        assert out == '{"output": "42"}\n'
        assert "unconfined" in err


def test_a_sandbox_that_breaks_in_mid_run_is_no_fault_of_the_model():
    broken = Sandbox(SandboxSettings(), "/usr/bin/no-python")
    with open_python(broken, 1) as tool, pytest.raises(RunError, match="did not start"):
        asyncio.run(tool.run({"code": "1"}))


def test_gsm8k_solutions_run_in_the_sandbox():
    tasks = read_tasks(min(shared("data/gsm8k").glob("*.jsonl")))[:10]
    with open_python(open_sandbox(SandboxSettings()), 2) as tool:
        runner = make_runner([tool], env=load_environment("gsm8k_python"))
        episodes = [asyncio.run(runner.demonstrate(task)) for task in tasks]

    for task, episode in zip(tasks, episodes, strict=True):
        tool_result = json.loads(episode.messages[-2]["content"])
        last_printed = tool_result["output"].split()[-1]
        assert float(last_printed) == pytest.approx(float(task.answers[0]))
