"""Where started servers go on a GPU machine, and how much memory they take."""

import os

import pytest

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.backend import GIB, GpuPlace
from agentrl.engines.remote.launching import server_gpus
from agentrl.engines.remote.process import server_path
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.engines.sglang.flags import server_flags
from agentrl.engines.vllm import flags as vllm_flags
from agentrl.errors import InputError
from tests.helpers.models import make_policy
from tests.helpers.todays_models import save_todays_model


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


def test_vllms_cache_is_sized_for_a_model_whose_layers_differ(tmp_path):
    save_todays_model(tmp_path, "gemma4")
    flags = vllm_flags.server_flags(ServerSettings(), make_policy(str(tmp_path)), tmp_path, None, 1, 99)
    layers, kv_heads, largest_head = 4, 2, 32
    expected = vllm_flags.MIN_CPU_CACHE_TOKENS * layers * 2 * kv_heads * largest_head * 4
    assert int(flags[flags.index("--kv-cache-memory-bytes") + 1]) == expected


def test_an_adapter_that_sglang_has_no_layers_for_is_refused_before_a_server_is_started_or_asked(tiny, tmp_path):
    backend = SglangBackend(ServerSettings(weights="adapter"))
    policy = make_policy(tiny("granite4"))

    with pytest.raises(InputError, match=r"input_linear and output_linear\. Use disk"):
        backend.server_flags(policy, tmp_path, None, 99)
    with pytest.raises(InputError, match="input_linear"):
        backend.transfer(tmp_path / "adapter", policy.device).stage(policy, "v1")
    assert "--enable-lora" in backend.server_flags(make_policy(tiny()), tmp_path, None, 99)
