"""Real ranks on a CPU, started by Ray: on an instance of their own, or on a cluster of two nodes."""

import contextlib
import os
import signal
import subprocess
import sys
import uuid

import psutil
import pytest

from tests.helpers.files import read_lines
from tests.helpers.launching import torchrun
from tests.helpers.processes import alive, wait_until
from tests.helpers.ray_cluster import isolation, running_cluster
from tests.helpers.runs import SLOW_ENV, record, toy_flags
from tests.helpers.servers import assert_on_policy
from tests.integration.engines.conftest import sglang_python  # noqa: F401

# It needs a key, a file in the working folder, and the main thread. It waits for as long as the test asks it to.
USERS_REWARD = """
import os, pathlib, signal, time

async def keyed(episodes):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    while os.path.exists("pause"):
        time.sleep(0.05)
    return [len(os.environ["USERS_KEY"]) * float(pathlib.Path("weight.txt").read_text()) for _ in episodes]
"""
USERS_TOOL = 'import agentrl\n@agentrl.tool\ndef shout(text: str) -> str:\n    """Shouts."""\n    return text.upper()\n'
KEY = uuid.uuid4().hex
STEPS = 20


@pytest.fixture(scope="module")
def alone():
    with isolation() as place:
        yield place


@pytest.fixture(scope="module")
def cluster():
    with running_cluster() as place:
        yield place


@pytest.fixture(scope="module")
def project(tiny, tmp_path_factory):
    """A user's folder, and the flags of a run that names its files by relative paths. They have no --out."""
    folder = tmp_path_factory.mktemp("project")
    flags = [
        flag.replace(f"{folder}/", "") for flag in toy_flags(folder, tiny(), STEPS) if not flag.startswith("--out")
    ]
    (folder / "toy.py").write_text(SLOW_ENV)
    (folder / "reward.py").write_text(USERS_REWARD)
    (folder / "shout.py").write_text(USERS_TOOL)
    (folder / "weight.txt").write_text("0.01")
    flags += ["--reward.functions=reward.py:keyed", "--tools=shout.py", "--template=chatml"]
    return folder, [*flags, "--parallel.mode=fsdp", "--checkpoint.every=2", "--eval.every=0"]


@pytest.fixture(scope="module")
def by_torchrun(alone, project):
    folder, flags = project
    command = [*alone.prefix, *torchrun(2, "-m", "agentrl", *flags, "--out=torchrun")]
    done = subprocess.run(command, cwd=folder, env=alone.variables | {"USERS_KEY": KEY}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(line["grad_norm"] > 0 for line in read_lines(folder / "torchrun/metrics.jsonl"))
    return folder / "torchrun"


@contextlib.contextmanager
def on_ray(place, folder, flags, workers=2, wrapper=()):
    """Runs the command in a process group of its own, as a shell would."""
    command = [*place.prefix, *wrapper, sys.executable, "-m", "agentrl", *flags]
    command += ["--parallel.launcher=ray", f"--parallel.workers={workers}"]
    if place.address:
        command.append(f"--parallel.address={place.address}")
    variables = place.variables | {"USERS_KEY": KEY}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True, **pipes) as run:
        try:
            yield run
        finally:
            run.kill()
            (folder / "pause").unlink(missing_ok=True)


def read_until_step(run, step):
    """Reads the command's stderr up to the first line of this training step, or of a later one."""
    text = ""
    for line in run.stderr:
        text += line
        if line.startswith("train ") and int(line.split()[1]) >= step:
            return text
    pytest.fail(f"the run ended before step {step}:\n{text}")


def processes_below(pid, word):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(word in part for part in process.cmdline()):
                found.append(process)
    return found


def rank_process(pid, rank):
    [process] = (found for found in processes_below(pid, "recipe.yaml") if found.environ()["RANK"] == str(rank))
    return process


def assert_no_file_has_the_key(*folders):
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    assert any(path.name == "raylet.out" for path in files)
    assert [path for path in files if KEY.encode() in path.read_bytes()] == []


def node_of(process):
    return next(parent for parent in process.parents() if parent.name() == "raylet")


def test_ctrl_c_saves_and_stops_and_the_resumed_run_ends_with_the_weights_of_torchrun(alone, project, by_torchrun):
    folder, flags = project
    with on_ray(alone, folder, [*flags, "--out=local", "--checkpoint.every=100"]) as run:
        read_until_step(run, 1)
        (folder / "pause").touch()
        started = psutil.Process(run.pid).children(recursive=True)
        os.killpg(run.pid, signal.SIGINT)
        assert any(line.startswith("Stopping once this step is saved") for line in run.stderr)
        (folder / "pause").unlink()
        err = run.communicate(timeout=900)[1]

    assert run.returncode == 128 + signal.SIGINT, err
    assert "To go on, add --resume" in err
    assert "Traceback" not in err
    steps = len(read_lines(folder / "local/metrics.jsonl"))
    assert steps < STEPS
    assert [int(path.name) for path in folder.glob("local/checkpoints/*")] == [steps]
    wait_until(lambda: not any(alive(process.pid) for process in started))

    with on_ray(alone, folder, ["train", "--out=local", "--resume", "--checkpoint.every=2"]) as run:
        out, err = run.communicate(timeout=1800)
    assert run.returncode == 0, err
    assert "The model is in" in out
    assert record(folder / "local") == record(by_torchrun)
    assert (folder / "local/config.yaml").read_text() == (by_torchrun / "config.yaml").read_text()
    assert_no_file_has_the_key(alone.folder, folder)


def test_a_run_goes_on_after_a_killed_worker_and_the_users_key_reaches_no_file(cluster, project, by_torchrun):
    folder, flags = project
    with on_ray(cluster, folder, [*flags, "--out=killed"]) as run:
        err = read_until_step(run, 3)
        (folder / "pause").touch()
        lead = rank_process(cluster.pid, 0)
        lead.parent().kill()
        wait_until(lambda: not alive(lead.pid))
        (folder / "pause").unlink()
        out, rest = run.communicate(timeout=1800)

    assert run.returncode == 0, rest
    assert "A worker was lost" in rest
    assert "Resuming after" in rest
    assert record(folder / "killed") == record(by_torchrun)
    assert read_lines(folder / "killed/metrics.jsonl")[-1]["reward/keyed"] == pytest.approx(len(KEY) * 0.01)

    assert_no_file_has_the_key(cluster.folder, folder)
    assert KEY not in out + err + rest


def test_bad_input_in_the_ranks_is_said_once_and_as_without_ray(cluster, project, cli, monkeypatch):
    folder, flags = project
    flags = [*flags, "--out=bad", "--data=weight.txt", "--parallel.mode=ddp"]
    monkeypatch.chdir(folder)
    status, _, plain_err = cli(*flags)

    with on_ray(cluster, folder, flags) as run:
        err = run.communicate(timeout=900)[1]

    assert run.returncode == status == 2, err
    assert err.endswith(plain_err)
    assert err.count("error:") == 1
    assert not (folder / "bad").exists()


FROM_PYTHON = """
import sys, threading, agentrl
config, address = sys.argv[1:]
on_ray = {"config": config, "parallel": {"launcher": "ray", "workers": 2, "address": address}}
try:
    agentrl.train(**on_ray, data="weight.txt", out="bad")
except agentrl.InputError as error:
    print("refused:", error)
print(agentrl.train(**on_ray, out="python").folder, threading.active_count(), "ray" in sys.modules)
"""


def test_from_python_a_run_on_ray_raises_its_errors_and_leaves_nothing_behind(cluster, project, by_torchrun):
    folder, _ = project
    command = [*cluster.prefix, sys.executable, "-c", FROM_PYTHON, by_torchrun / "config.yaml", cluster.address]
    variables = cluster.variables | {"USERS_KEY": KEY}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, timeout=1800)

    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith(f"refused: {folder / 'weight.txt'}")
    assert done.stdout.endswith(f"{folder / 'python'} 1 False\n")
    assert record(folder / "python") == record(by_torchrun)


def test_a_run_folder_that_the_nodes_do_not_share_is_refused(cluster, project, tmp_path):
    folder, flags = project
    private_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(tmp_path)]

    with on_ray(cluster, folder, [*flags, f"--out={tmp_path}/run"], wrapper=private_disk) as run:
        err = run.communicate(timeout=900)[1]

    assert run.returncode == 2, err
    assert f"does not share {tmp_path}/run" in err


@pytest.mark.usefixtures("sglang_python")
def test_a_server_is_an_actor_on_another_node_and_comes_back_when_that_is_killed(cluster, project):
    folder, flags = project
    with on_ray(cluster, folder, [*flags, "--engine=sglang", "--out=served"], workers=1) as run:
        read_until_step(run, 2)
        (folder / "pause").touch()
        [server] = processes_below(cluster.pid, "--nccl-port")
        actor = server.parent()
        assert "ServerHost" in actor.cmdline()[0]
        assert node_of(actor) != node_of(rank_process(cluster.pid, 0))
        port = server.cmdline()[server.cmdline().index("--port") + 1]
        sockets = subprocess.check_output([*cluster.prefix, "ss", "-Hltn", f"sport = :{port}"], text=True)
        assert [line.split()[3] for line in sockets.splitlines()] == [f"127.0.0.1:{port}"]

        actor.kill()
        (folder / "pause").unlink()
        err = run.communicate(timeout=1800)[1]

    assert run.returncode == 0, err
    assert "Starting another SGLang server" in err
    assert_on_policy(folder / "served", STEPS)
    assert_no_file_has_the_key(cluster.folder, folder)
    wait_until(lambda: not alive(server.pid) and not processes_below(cluster.pid, "--nccl-port"))
