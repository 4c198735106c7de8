"""Where started servers go on a GPU machine, and how much memory they take."""

import os

import pytest

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.backend import GIB, GpuPlace
from agentrl.engines.remote.launching import server_gpus
from agentrl.engines.remote.process import server_path
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.engines.sglang.flags import server_flags
from agentrl.errors import InputError
from tests.helpers.models import make_policy


@pytest.mark.parametrize("free_gib", [79, 50, 36])
def test_the_servers_memory_is_a_share_of_the_card_whatever_the_trainer_holds(tiny, tmp_path, free_gib):
    flags = server_flags(ServerSettings(), make_policy(tiny()), tmp_path, GpuPlace(0, free_gib * GIB, 80 * GIB), 99)
    fraction_of_free = float(flags[flags.index("--mem-fraction-static") + 1])
    assert fraction_of_free * free_gib == pytest.approx(32, abs=0.05)


def test_a_share_that_is_not_free_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"would take 32\.0 GiB, but only 20\.0 GiB are free"):
        server_flags(ServerSettings(), make_policy(tiny()), tmp_path, GpuPlace(0, 20 * GIB, 80 * GIB), 99)


@pytest.mark.parametrize(
    ("args", "servers", "ranks", "first_gpus"),
    [([], None, 3, [0, 1, 2]), (["--tp-size", "2"], None, 8, [0, 2, 4, 6]), (["--tp=4"], 2, 1, [0, 4])],
)
def test_no_two_servers_share_a_gpu(args, servers, ranks, first_gpus):
    assert server_gpus(SglangBackend(ServerSettings(args=args, servers=servers)), 0, 8, ranks) == first_gpus


def test_more_servers_than_fit_are_refused():
    with pytest.raises(InputError, match="don't fit on 4"):
        server_gpus(SglangBackend(ServerSettings(args=["--tp-size", "2"], servers=3)), 0, 4, 1)


def test_a_server_finds_the_programs_of_its_own_environment_first():
    assert server_path("/envs/sglang/bin/python").split(os.pathsep) == ["/envs/sglang/bin", *os.get_exec_path()]
