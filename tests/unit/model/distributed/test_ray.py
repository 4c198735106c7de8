"""What the Ray launcher decides without Ray. None of these tests starts it."""

import json
import signal
import socket
from pathlib import Path

import pytest

from agentrl.engines.remote.retries import ServerUnreachable
from agentrl.errors import InputError, RankLost, RunError
from agentrl.model.distributed.ray import cluster, rank, relay
from agentrl.model.distributed.ray.job import Job, portable_variables
from agentrl.model.distributed.ray.relay import RankExit, Relay, cause_of_failure
from agentrl.system.files.reading import file_digest
from agentrl.system.packages import NOT_INSTALLED, package_version
from tests.helpers.files import ROOT, contents
from tests.helpers.runs import toy_flags

RAY = ["--parallel.launcher=ray", "--parallel.workers=2"]


@pytest.fixture(autouse=True)
def ray_is_installed_and_never_started(monkeypatch):
    monkeypatch.setattr("agentrl.training.setup.checks.ray.package_version", lambda name: "2.61.0")
    monkeypatch.setattr(cluster, "open_cluster", lambda *args: pytest.fail("the run was not refused"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel.launcher=ray"], "--parallel.workers N"),
        (["--parallel.workers=2"], "Add --parallel.launcher ray"),
        (["--parallel.address=auto"], "Add --parallel.launcher ray"),
        ([*RAY, "--parallel.address=ray://127.0.0.1:10001"], "HOST:PORT of the cluster's head"),
        ([*RAY, "--parallel.address=127.0.0.1"], "HOST:PORT of the cluster's head"),
        ([*RAY, "--compute.device=cuda:1"], "Ray chooses each rank's device"),
        ([*RAY, "--engine=sglang", "--sglang.args=[--tp, many]"], "sglang.args"),
        ([*RAY, "--dry_run"], "without Ray's settings"),
    ],
)
def test_bad_settings_are_refused_and_leave_no_folder(cli, tiny, tmp_path, flags, message):
    status, _, err = cli(*toy_flags(tmp_path, tiny()), *flags)

    assert status == 2, err
    assert message in err
    assert not (tmp_path / "run").exists()


def test_an_address_where_nothing_listens_is_refused(cli, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        status, _, err = cli("train", *RAY, f"--parallel.address={address}", f"--out={tmp_path}")

    assert status == 2
    assert f"nothing answers at {address}" in err


def test_ray_is_refused_under_torchrun(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    status, _, err = cli("train", *RAY, f"--out={tmp_path}")

    assert status == 2
    assert "without torchrun" in err


def test_a_folder_that_holds_a_run_is_refused_and_left_as_it_is(cli, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    before = contents(tmp_path)
    status, _, err = cli("train", *RAY, f"--out={tmp_path}")

    assert status == 2
    assert "already exists" in err
    assert contents(tmp_path) == before


def test_train_and_doctor_say_how_to_install_a_missing_ray(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("agentrl.training.setup.checks.ray.package_version", lambda name: NOT_INSTALLED)
    status, _, err = cli("train", *RAY, f"--out={tmp_path}")
    assert status == 2
    assert "-m pip install 'ray[train]>=2.61,<2.62'" in err
    assert '"ray[train]>=2.61,<2.62"' in (ROOT / "pyproject.toml").read_text()

    status, out, _ = cli("doctor", "--json", *RAY, f"--model={tiny()}")
    [failed] = (check for check in json.loads(out)["checks"] if check["status"] == "fail")
    assert (status, failed["name"]) == (1, "ray")
    assert failed["fix"] in err


def test_a_node_says_what_it_lacks(tmp_path):
    version = package_version("agentrl")
    data = tmp_path / "tasks.jsonl"
    data.write_text("{}")
    missing = tmp_path / "missing"

    assert cluster.find_lack(version, data, [tmp_path], {str(data): file_digest(data)[:16]}) is None
    assert "Install the same" in cluster.find_lack("0.0.1", data, [], {})
    assert f"does not share {tmp_path}" in cluster.find_lack(version, missing, [], {})
    assert f"can't see {missing}" in cluster.find_lack(version, data, [missing], {})
    assert f"can't see {missing}" in cluster.find_lack(version, data, [], {str(missing): "0"})
    assert f"has another {data}" in cluster.find_lack(version, data, [], {str(data): "0" * 16})


def test_keys_travel_and_what_describes_a_host_does_not(monkeypatch):
    of_the_host = ["PATH", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "RAY_AUTH_TOKEN", "RANK"]
    for name in [*of_the_host, "OPENAI_API_KEY"]:
        monkeypatch.setenv(name, "a-secret")
    variables = portable_variables()

    assert variables["OPENAI_API_KEY"] == "a-secret"
    assert not variables.keys() & of_the_host
    assert "a-secret" not in repr(Job({}, Path(), variables))


@pytest.mark.parametrize(
    ("raised", "kind"),
    [(InputError, InputError), (RankLost, RankLost), (ServerUnreachable, RunError), (OSError, RunError)],
)
def test_a_ranks_error_reaches_its_worker(tmp_path, monkeypatch, raised, kind):
    monkeypatch.setenv(rank.ERROR_FILE_VARIABLE, str(tmp_path / "error"))
    with pytest.raises(SystemExit), rank.reporting_errors():
        raise raised("the words")

    error = rank.read_error(tmp_path / "error")
    assert (type(error), str(error)) == (kind, "the words")


@pytest.fixture
def started():
    """A relay that two ranks have joined."""
    actor = Relay()
    actor.submit(Job({"resume": False}, Path(), {}))
    actor.begin()
    assert [actor.join(number).recipe for number in (0, 1)] == [{"resume": False}] * 2
    return actor


@pytest.mark.parametrize("status", [-9, 128 + 15])
def test_a_killed_rank_restarts_the_run_which_then_resumes(started, status):
    assert not started.leave(RankExit(0, 1, RankLost("another rank was killed")))
    assert started.leave(RankExit(1, status))

    started.begin()
    assert started.join(0).recipe == {"resume": True}
    progress = started.progress(is_stopping=False)
    assert (progress.restarts, progress.exits) == (1, [])


def test_nothing_restarts_once_the_user_has_asked_to_stop(started):
    started.progress(is_stopping=True)

    assert started.exchange([]) == signal.SIGHUP
    assert not started.leave(RankExit(0, 128 + signal.SIGHUP))
    started.begin()
    assert started.join(0) is None


@pytest.mark.parametrize("error", [InputError("no such tool"), None], ids=["message", "traceback"])
def test_a_rank_that_outlasts_a_failed_one_is_killed_and_nothing_restarts(started, monkeypatch, error):
    started.leave(RankExit(1, 1, error))
    assert started.exchange([]) == 0

    monkeypatch.setattr(relay, "GRACE_SECONDS", -1)
    assert started.exchange([]) == signal.SIGKILL
    assert not started.leave(RankExit(0, -9))


def test_the_user_is_told_the_cause_and_not_what_followed_from_it():
    follower = RankExit(0, 1, RankLost("rank 1 stopped, and says why."))
    cause = InputError("no such tool")

    assert cause_of_failure([follower, RankExit(1, 1, cause)]) is cause
    assert "rank 1 exited with status 1" in str(cause_of_failure([follower, RankExit(1, 1)]))
    assert cause_of_failure([RankExit(0, 0), RankExit(1, 0)]) is None
