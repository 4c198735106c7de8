"""Training through real vLLM servers on the CPU, and what can be checked of its GPU paths without a GPU."""

import asyncio
import contextlib
import json
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import requests
import torch

from agentrl.config.settings import ServerSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.remote.backend import GIB, GpuPlace
from agentrl.engines.remote.protocol import GenerationRequest
from agentrl.engines.remote.retries import TransientError
from agentrl.engines.vllm import broadcast, nccl
from agentrl.engines.vllm.backend import VllmBackend
from agentrl.engines.vllm.flags import CPU_FLAGS
from agentrl.engines.vllm.launch import CPU_ENVIRONMENT, ENVIRONMENT
from tests.helpers.agents import agent_flags
from tests.helpers.files import read_lines
from tests.helpers.launching import free_port, run_on
from tests.helpers.models import make_policy
from tests.helpers.processes import alive, wait_until
from tests.helpers.runs import toy_flags
from tests.helpers.servers import agentrl_process, assert_on_policy, running_server, train_metrics
from tests.helpers.vllm_stand_in import RecordingCommunicator, broadcast_stand_in

KEY = "a-key-for-this-test"
AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}
SMALL = "--dtype float32 --max-model-len 1024 --kv-cache-memory-bytes 50000000 --host 127.0.0.1"


@pytest.fixture(scope="module")
def url(vllm_python, tiny, tmp_path_factory):
    """A server as the manual has a user start it on a CPU, with a key and a tokenizer."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"{tiny('tied')} {SMALL} --port {port} {CPU_FLAGS} --enable-scale-out --logprobs-mode processed_logprobs"
    command = [vllm_python, "-P", VllmBackend.launcher, *flags.split()]
    log = tmp_path_factory.mktemp("server") / "log"
    with running_server(command, f"{url}/health", log, AUTHORIZATION, VLLM_API_KEY=KEY):
        yield url


@pytest.fixture(autouse=True)
def key_in_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)


def through(url):
    return ["--engine=vllm", f"--vllm.url={url}"]


def test_a_server_with_another_model_is_refused(cli, url, tiny, tmp_path):
    status, _, err = cli(*toy_flags(tmp_path, tiny("tied", 1)), *through(url))

    assert status == 2, err
    assert "log-probs differ" in err


def test_a_server_in_another_precision_is_named(cli, url, tiny, tmp_path):
    _, _, err = cli(*toy_flags(tmp_path, tiny("tied", 1)), *through(url), "--compute.precision=bf16")

    assert "computes in float32" in err
    assert "--dtype bfloat16" in err


def test_a_missing_key_is_named(cli, url, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")

    status, _, err = cli(*toy_flags(tmp_path, tiny("tied")), *through(url))

    assert status == 2, err
    assert "Set VLLM_API_KEY" in err


@pytest.mark.parametrize("route", ["/collective_rpc", "/reset_prefix_cache", "/update_weight_version", "/sleep"])
def test_with_our_launcher_the_update_routes_need_the_key(url, route):
    assert requests.post(url + route, json={}, timeout=300).status_code == 401


@pytest.mark.parametrize("flags", ["--rollout.temperature=0.6", "--lora.rank=0"])
def test_a_running_server_follows_the_weights_run_after_run(cli, url, tiny, tmp_path, flags):
    status, _, err = cli(*toy_flags(tmp_path, tiny("tied")), *through(url), flags)

    assert status == 0, err
    assert_on_policy(tmp_path / "run", 3)
    assert "Episodes end at 1024 tokens" in err
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_evaluation_gives_the_same_replies_through_either_engine(cli, url, tiny, tmp_path):
    flags = ["eval", "--model", tiny("tied"), "--data=hard", "--eval.limit=3", "--rollout.max_new_tokens=5"]
    served = [*through(f"{url}/v1/"), "--vllm.weights=adapter"]  # as the config of a run may have it

    for name, engine in {"local": ["--compute.device=cpu"], "served": served}.items():
        status, _, err = cli(*flags, *engine, "--out", tmp_path / name)
        assert status == 0, err

    assert read_lines(tmp_path / "local/results.jsonl") == read_lines(tmp_path / "served/results.jsonl")


def test_two_sharded_ranks_sample_ahead(url, tiny, tmp_path):
    flags = ["--parallel.mode=fsdp", "--lora.rank=0", "--rollout.staleness=2", "--eval.every=2"]

    run_on(2, [[*toy_flags(tmp_path, tiny("tied"), 5), *through(url), *flags]])

    lines = train_metrics(tmp_path / "run")
    assert [line["dropped"] for line in lines] == [0] * 5
    assert 0 < max(line["staleness_max"] for line in lines) <= 2


def test_an_agents_branches_train_on_the_ids_that_the_server_sampled(cli, url, make_terse, tmp_path):
    status, _, err = cli(*agent_flags(tmp_path, make_terse("tied")), *through(url), "--eval.every=0")

    assert status == 0, err
    assert [line["branches"] for line in train_metrics(tmp_path / "run")] == [3, 3]
    assert_on_policy(tmp_path / "run", 2)


def running_requests(url):
    metrics = requests.get(f"{url}/metrics", headers=AUTHORIZATION, timeout=300).text.splitlines()
    return next(float(line.split()[-1]) for line in metrics if line.startswith("vllm:num_requests_running"))


def test_an_aborted_reply_is_never_taken_for_a_whole_one(url):
    backend = VllmBackend(ServerSettings())
    request = GenerationRequest("ours", (5, 6), SamplingParams(1.0, 1000, frozenset()), adapter=None)

    async def abort_in_mid_reply(api):
        reply = asyncio.create_task(api.client.request_async(api.generate_route, api.generation_body(request)))
        await asyncio.to_thread(wait_until, lambda: running_requests(url))
        await api.abort(request.request_id)
        return await reply

    with contextlib.closing(backend.new_client(url)) as client:
        api = backend.api(client)
        with pytest.raises(TransientError, match="aborted"):
            api.parse_generation(request, asyncio.run(abort_in_mid_reply(api)))


def test_doctor_names_what_a_server_lacks_for_adapters(cli, url, tiny):
    flags = ["doctor", "--model", tiny("tied"), "--compute.device=cpu", *through(url)]
    assert cli(*flags)[0] == 0

    status, out, _ = cli(*flags, "--vllm.weights=adapter")

    assert status != 0
    assert "--enable-lora --max-lora-rank 16" in out


def test_a_server_with_the_wrong_flags_is_refused_with_all_that_it_needs(cli, vllm_python, tiny, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"serve {tiny('tied')} {SMALL} --port {port} --enforce-eager"
    command = [Path(vllm_python).with_name("vllm"), *flags.split()]

    with running_server(command, f"{url}/health", tmp_path / "log", **ENVIRONMENT, **CPU_ENVIRONMENT):
        status, _, err = cli(*toy_flags(tmp_path, tiny("tied")), *through(url))

    assert status == 2, err
    assert "Loading" not in err
    for need in (
        "--logprobs-mode processed_logprobs",
        "--enable-scale-out",
        "--no-enable-chunked-prefill",
        "launch.py",
    ):
        assert need in err


@pytest.mark.usefixtures("vllm_python")
def test_a_started_server_ends_with_a_run_that_is_killed(tiny, tmp_path):
    with agentrl_process(*toy_flags(tmp_path, tiny("tied"), 5000), "--engine=vllm") as run:
        assert any(line.startswith("train") for line in run.stderr)
        children = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(signal.SIGKILL)

    assert len(children) >= 2
    wait_until(lambda: not any(alive(child.pid) for child in children))


@pytest.mark.usefixtures("vllm_python")
def test_a_server_that_dies_of_its_first_request_shows_why(cli, tiny, tmp_path):
    status, _, err = cli(*toy_flags(tmp_path, tiny("llama")), "--engine=vllm")  # its heads are too small for vLLM

    assert status == 2, err
    assert "head_dim" in err


CHECK_WITH_VLLMS_OWN_CODE = """
import json, sys
from vllm.distributed.device_communicators import pynccl_wrapper
from vllm.distributed.weight_transfer import nccl_engine
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
import torch

given = json.load(sys.stdin)
args = make_arg_parser(FlexibleArgumentParser()).parse_args(given["flags"])
init = nccl_engine.NCCLWeightTransferInitInfo(**given["init_info"])
update = nccl_engine.NCCLWeightTransferUpdateInfo(**given["update_info"])
print(json.dumps({
    "flags": [args.device_ids, args.gpu_memory_utilization, args.enable_sleep_mode, args.hf_overrides],
    "backend": args.weight_transfer_config.backend,
    "unique_id": list(init.nccl_unique_id_bytes),
    "shapes": update.shapes,
    "types": [pynccl_wrapper.ncclDataTypeEnum.from_torch(getattr(torch, name)) for name in given["types"]],
}))
"""


def test_vllms_own_code_reads_our_gpu_flags_and_broadcast_requests(vllm_python, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY")
    monkeypatch.setattr(broadcast, "Communicator", RecordingCommunicator)
    backend = VllmBackend(ServerSettings(weights="broadcast", take_turns=True, args=["-tp", "2"]))
    policy = make_policy(tiny("tied"))
    with broadcast_stand_in(policy) as server, contextlib.closing(backend.new_client(server.url)) as client:
        transfer = backend.transfer(tmp_path, torch.device("cpu"))
        transfer.stage(policy, "label")
        transfer.deliver(client)
    given = server.bodies("/init_weight_transfer_engine")[0] | server.bodies("/update_weights")[0]
    given["flags"] = backend.server_flags(policy, tmp_path, GpuPlace(2, 64 * GIB, 80 * GIB), 99)
    given["types"] = [str(dtype).removeprefix("torch.") for dtype in nccl.DATA_TYPES]

    command = [vllm_python, "-P", "-c", CHECK_WITH_VLLMS_OWN_CODE]
    process = subprocess.run(command, input=json.dumps(given), capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == {
        "flags": [[2, 3], 0.4, True, {"head_dtype": "float32"}],
        "backend": "nccl",
        "unique_id": list(RecordingCommunicator.unique_id),
        "shapes": [list(tensor.shape) for tensor in policy.served_weights().values()],
        "types": list(nccl.DATA_TYPES.values()),
    }
