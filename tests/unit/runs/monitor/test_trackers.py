"""Trackers, with a stand-in for the SwanLab package."""

import os

import pytest

from agentrl.runs.monitor import trackers
from tests.helpers.files import read_lines
from tests.helpers.runs import toy_flags

KEY = "k" * 21 + "0123456789abcdefxyz"

FAULTS = {
    "raises": "import os\nkey = os.environ['SWANLAB_API_KEY']\nprint(key)\nraise OSError('bad key ' + key)",
    "crashes": "import os\nos.abort()",
    "hangs": "import time\ntime.sleep(600)",
}

# It notes, beside itself, what the service would be asked.
NOTES_REQUESTS = """
from pathlib import Path

Settings = dict

def init(id, mode, resume, **others):
    with Path(__file__).with_name("requests.txt").open("a") as file:
        print(id, mode, resume, file=file)
    raise OSError
"""


@pytest.fixture
def replace_swanlab(tmp_path, monkeypatch):
    """Makes a tracker's process import this source as `swanlab`."""

    def replace(source):
        (tmp_path / "swanlab.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return replace


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failing_tracker_never_stops_training_or_shows_its_key(
    cli, tiny, tmp_path, monkeypatch, replace_swanlab, fault
):
    replace_swanlab(FAULTS[fault])
    monkeypatch.setenv("SWANLAB_API_KEY", KEY)
    if fault == "hangs":
        monkeypatch.setattr(trackers, "CLOSE_SECONDS", 2)

    status, out, err = cli(*toy_flags(tmp_path, tiny()), "--track=swanlab")

    assert status == 0, err
    assert (tmp_path / "run/model").is_dir()
    assert "swanlab tracker stopped" in err
    assert KEY not in out + err
    if fault == "raises":
        assert "bad key $SWANLAB_API_KEY" in err


def test_online_swanlab_asks_to_continue_the_same_run(cli, tiny, tmp_path, replace_swanlab):
    replace_swanlab(NOTES_REQUESTS)

    status, _, _ = cli(*toy_flags(tmp_path, tiny(), 1), "--track=swanlab", "--tracking.online=true")
    assert status == 0
    status, _, _ = cli("train", "--resume", "--out", tmp_path / "run", "--steps=2")
    assert status == 0

    [info] = read_lines(tmp_path / "run/run.json")
    assert (tmp_path / "requests.txt").read_text() == f"{info['id']} online allow\n" * 2
