"""What differs on other systems. The code for Windows runs here as far as it needs nothing of Windows itself."""

import shutil
import subprocess
import sys
from importlib import metadata

import pytest
import torch

from agentrl.config.settings import ParallelSettings, SandboxSettings, ServerSettings
from agentrl.engines.remote.installs import find_python
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.errors import InputError
from agentrl.model.cpu import onednn
from agentrl.model.distributed.launch import open_ranks
from agentrl.system import processes
from agentrl.tools.sandbox.box import open_sandbox
from tests.helpers.processes import alive, require, wait_until

PARENT = """
import subprocess, sys, time
child = subprocess.Popen(["sh", "-c", "(sleep 999 & echo $! $$); sleep 999"], start_new_session=True)
time.sleep(999)
"""
HANGING = """
import sys, time
from agentrl.system.processes import dying_after
sys.platform = sys.argv[1]
with dying_after(300):
    pass
print("left in time", flush=True)
with dying_after(1):
    time.sleep(999)
"""

each_way = pytest.mark.parametrize("platform", ["linux", "win32"])


@each_way
def test_a_silent_child_times_out(monkeypatch, platform):
    with subprocess.Popen(["sh", "-c", "echo hello; exec sleep 999"], stdout=subprocess.PIPE) as child:
        monkeypatch.setattr(sys, "platform", platform)
        lines = [processes.read_line(child.stdout, 300), processes.read_line(child.stdout, 0.05)]
        child.kill()
    assert lines == [b"hello\n", None]


@pytest.mark.parametrize("platform", ["linux", "darwin"])
def test_a_tree_is_killed_with_its_other_sessions_and_their_orphans(monkeypatch, platform):
    require(platform == "linux" or shutil.which("pgrep"), "pgrep is not installed")
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE, start_new_session=True) as parent:
        pids = [int(word) for word in parent.stdout.readline().split()]
        assert [alive(pid) for pid in pids] == [True, True]
        monkeypatch.setattr(sys, "platform", platform)
        processes.kill_tree(parent)
    wait_until(lambda: not any(map(alive, pids)))


@each_way
def test_a_process_that_hangs_ends_itself(platform):
    result = subprocess.run([sys.executable, "-c", HANGING, platform], capture_output=True, text=True, timeout=120)
    assert result.stdout == "left in time\n"
    assert result.returncode != 0


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_what_needs_linux_says_so(monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    with pytest.raises(InputError, match="model's code needs Linux"):
        open_sandbox(SandboxSettings())
    with pytest.raises(InputError, match="SGLang server needs Linux"):
        find_python(SglangBackend(ServerSettings()))
    with pytest.raises(InputError, match="processes needs Linux"), open_ranks(ParallelSettings(mode="fsdp"), "cpu"):
        pass


def test_onednn_is_not_used_where_its_kernel_is_missing_or_wrong(monkeypatch):
    def missing(weight):
        raise RuntimeError("could not create a primitive descriptor")

    monkeypatch.setattr(onednn, "pack_weight", missing)
    assert not onednn.kernels_work()
    monkeypatch.setattr(onednn, "pack_weight", torch.zeros_like)
    assert not onednn.kernels_work()
    monkeypatch.undo()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert onednn.kernels_work()


def test_the_command_runs_where_the_package_has_no_metadata(cli, monkeypatch):
    def not_found(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", not_found)
    assert cli("--version")[:2] == (0, "not installed\n")
