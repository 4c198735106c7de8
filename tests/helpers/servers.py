"""Real inference servers of any kind, on the CPU and on loopback."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest
import requests

from agentrl.config.config import Config
from agentrl.engines.backends import backend_of
from agentrl.engines.remote.installs import find_python
from agentrl.errors import InputError
from tests.helpers.files import read_lines
from tests.helpers.processes import wait_until


def server_python(engine):
    """The interpreter that has the server. CI installs it, so there it is a failure if there is none."""
    try:
        return find_python(backend_of(Config(engine=engine)))
    except InputError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs the server: run make {engine}")


@contextlib.contextmanager
def running_server(command, ready_url, log, headers=None, **variables):
    """Runs a server until the block ends, which begins once `ready_url` answers."""

    def is_ready():
        assert server.poll() is None, log.read_text()
        try:
            return requests.get(ready_url, headers=headers, timeout=5).ok
        except requests.RequestException:
            return False

    with log.open("w") as out:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=out, stderr=out, start_new_session=True)
    with server:
        try:
            wait_until(is_ready, 900)
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@contextlib.contextmanager
def agentrl_process(*flags):
    """Runs the command as a child, whose stderr the test reads."""
    with subprocess.Popen([sys.executable, "-m", "agentrl", *flags], stderr=subprocess.PIPE, text=True) as run:
        try:
            yield run
        finally:
            run.kill()


def servers_of(pid):
    """The servers that a process has started."""
    return [child for child in psutil.Process(pid).children() if "--port" in child.cmdline()]


def listening_addresses(processes):
    addresses = set()
    for process in processes:
        for connection in process.net_connections():
            if connection.status == "LISTEN":
                addresses.add(connection.laddr.ip)
    return addresses


def train_metrics(run):
    """The metrics of the run's RL steps."""
    return [line for line in read_lines(run / "metrics.jsonl") if line["phase"] == "train"]


def assert_on_policy(run, steps):
    """The run trained, and at each step the server sampled from the trainer's weights."""
    lines = train_metrics(run)
    assert len(lines) == steps
    assert lines[0]["grad_norm"] > 0
    for line in lines:
        assert line["logprob_gap"] < 1e-3
        assert line["dropped"] == 0
