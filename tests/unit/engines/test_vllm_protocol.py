"""vLLM's faults, refusals and GPU paths, which a real server on a CPU can't show."""

import contextlib
import sys

import pytest
import torch

from agentrl.config.settings import ServerSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.remote.backend import GIB, GpuPlace
from agentrl.engines.remote.protocol import GenerationRequest
from agentrl.engines.remote.retries import ServerUnreachable, TransientError
from agentrl.engines.vllm import broadcast
from agentrl.engines.vllm.api import VllmApi
from agentrl.engines.vllm.backend import VllmBackend
from agentrl.errors import InputError
from tests.helpers.models import make_policy
from tests.helpers.runs import toy_flags
from tests.helpers.vllm_stand_in import NUM_WORKERS, RecordingCommunicator, broadcast_stand_in

RESET = "/reset_prefix_cache?reset_running_requests=true"


@contextlib.contextmanager
def staged(policy, folder, weights, failures=None):
    """A transfer with staged weights, a server and its client."""
    backend = VllmBackend(ServerSettings(weights=weights))
    transfer = backend.transfer(folder / "weights", torch.device("cpu"))
    transfer.stage(policy, "new")
    with broadcast_stand_in(policy, failures) as server, contextlib.closing(backend.new_client(server.url)) as client:
        yield transfer, server, client


@pytest.fixture
def communicators(monkeypatch):
    made = []

    def make(device):
        made.append(RecordingCommunicator(device))
        return made[-1]

    monkeypatch.setattr(broadcast, "Communicator", make)
    return made


def test_a_broadcast_sends_each_tensor_that_it_announces_and_labels_the_weights_last(tiny, tmp_path, communicators):
    policy = make_policy(tiny())
    with staged(policy, tmp_path, "broadcast") as (transfer, server, client):
        transfer.deliver(client)

    [communicator] = communicators
    [update] = server.bodies("/update_weights")
    sent = dict(zip(update["update_info"]["names"], communicator.tensors, strict=True))
    torch.testing.assert_close(sent, policy.served_weights())
    assert communicator.world_size == 1 + NUM_WORKERS
    assert [request.route for request in server.received][-3:] == [
        "/finish_weight_update",
        RESET,
        "/update_weight_version",
    ]


def test_a_failed_broadcast_is_aborted_and_the_next_has_a_new_communicator(tiny, tmp_path, communicators):
    with staged(make_policy(tiny()), tmp_path, "broadcast", {"/update_weights": None}) as (transfer, server, client):
        with pytest.raises(ServerUnreachable):
            transfer.deliver(client)
        assert not server.bodies("/update_weight_version")

        transfer.deliver(client)
        transfer.deliver(client)

    assert [communicator.is_aborted for communicator in communicators] == [True, False]


@pytest.mark.usefixtures("communicators")
def test_weights_are_not_labelled_while_the_cache_holds_older_ones(tiny, tmp_path):
    failures = {RESET: (200, {"success": False})}
    with staged(make_policy(tiny()), tmp_path, "broadcast", failures) as (transfer, server, client):
        with pytest.raises(TransientError, match="prefix cache"):
            transfer.deliver(client)
        assert not server.bodies("/update_weight_version")


def test_a_failed_reload_is_not_repeated_and_names_the_folder(tiny, tmp_path):
    failures = {"/collective_rpc": (500, "no such model")}
    with staged(make_policy(tiny()), tmp_path, "disk", failures) as (transfer, server, client):
        with pytest.raises(TransientError, match=r"be restarted now, and be able to read .*weights"):
            transfer.deliver(client)
        assert len(server.received) == 1


def parse(rank=1, versions=("ours",)):
    choice = {
        "finish_reason": "stop",
        "token_ids": [7],
        "logprobs": {"content": [{"token_id": 7, "logprob": -0.5 if rank else -9999.0, "rank": rank}]},
        "weight_versions": [{"version": version} for version in versions],
    }
    request = GenerationRequest("id", (5,), SamplingParams(1.0, 1, frozenset()), adapter=None)
    return VllmApi(None, "disk", 0).parse_generation(request, {"choices": [choice]})


def test_a_reply_from_two_versions_has_no_label():
    assert parse().weights_label == "ours"
    assert parse(versions=("theirs", "ours")).weights_label is None


def test_the_number_that_stands_for_nan_is_read_as_nan():
    assert torch.tensor(parse(rank=None).logprobs).isnan().all()


def test_a_server_outside_development_mode_is_refused_with_its_whole_command(cli, tiny, tmp_path):
    with broadcast_stand_in(make_policy(tiny()), {"/server_info?config_format=json": (404, {})}) as server:
        flags = ["--engine=vllm", f"--vllm.url={server.url}", "--vllm.weights=adapter"]
        status, _, err = cli(*toy_flags(tmp_path, tiny()), *flags)

    assert status == 2
    assert "VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --enable-scale-out" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vllm.url=http://127.0.0.1:1", "Add --engine vllm"),
        ("--engine=vllm --rollout.temperature=0.001", "vLLM would raise it to 0.01"),
        ("--engine=vllm --vllm.weights=adapter --lora.rank=0", "no adapter to send"),
        ("--engine=vllm --vllm.python=PYTHON --vllm.weights=broadcast", "only on CUDA"),
        ("--engine=vllm --vllm.args=[--max-model-len,512]", "Put the number in quotes"),
        ("--engine=vllm --vllm.python=no-such-python", "there is no program"),
        ("--engine=vllm --vllm.python=no-such-python --sglang.take_turns=true", "is vllm.take_turns"),
    ],
)
def test_settings_that_cannot_work_are_named_before_the_model_loads(cli, tiny, tmp_path, flags, message):
    status, _, err = cli(*toy_flags(tmp_path, tiny()), *flags.replace("PYTHON", sys.executable).split())

    assert status == 2
    assert message in err
    assert "Loading" not in err


@pytest.mark.parametrize(("rank", "limit"), [(4, "8"), (32, "32"), (33, "64")])
def test_the_limit_of_ranks_is_one_that_vllm_accepts(tiny, tmp_path, rank, limit):
    flags = VllmBackend(ServerSettings(weights="adapter")).server_flags(make_policy(tiny(), rank), tmp_path, None, 99)
    assert flags[flags.index("--max-lora-rank") + 1] == limit


def test_a_share_of_the_gpu_that_is_not_free_is_refused(tiny, tmp_path):
    with pytest.raises(InputError, match=r"vllm\.memory: the server would take 32\.0 GiB"):
        VllmBackend(ServerSettings()).server_flags(make_policy(tiny()), tmp_path, GpuPlace(0, 20 * GIB, 80 * GIB), 99)
