"""Training and evaluating through a real SGLang server that the user has started, on the CPU."""

import contextlib

import psutil
import pytest
import requests
import torch

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.identity import ModelIdentity
from agentrl.engines.remote.pool import ServerPool
from agentrl.engines.remote.retries import ServerUnreachable
from agentrl.engines.remote.server import RemoteServer
from agentrl.engines.sglang.api import SglangApi
from agentrl.engines.sglang.backend import SglangBackend
from agentrl.engines.sglang.broadcast import BroadcastTransfer
from agentrl.runs.episodes import read_episodes
from tests.helpers.agents import agent_flags
from tests.helpers.faults import assert_each_was_closed_once, faulty_flags
from tests.helpers.files import read_lines
from tests.helpers.launching import run_on
from tests.helpers.models import make_policy
from tests.helpers.processes import wait_until
from tests.helpers.runs import toy_flags
from tests.helpers.servers import assert_on_policy, train_metrics
from tests.helpers.sglang_real import AUTHORIZATION, KEY, users_router, users_server


@pytest.fixture(scope="module")
def url(sglang_python, tiny, tmp_path_factory):
    with users_server(sglang_python, tiny(), tmp_path_factory.mktemp("server") / "log") as address:
        yield address


@pytest.fixture(autouse=True)
def key_in_environment(monkeypatch):
    monkeypatch.setenv("SGLANG_API_KEY", KEY)


@pytest.fixture
def client(url, key_in_environment):
    with contextlib.closing(SglangBackend(ServerSettings()).new_client(url)) as opened:
        yield opened


@pytest.mark.parametrize(("kind", "seed", "message"), [("llama", 1, "log-probs differ"), ("qwen3", 0, "its type is")])
def test_a_server_with_another_model_is_refused(cli, url, tiny, tmp_path, kind, seed, message):
    status, _, err = cli(*toy_flags(tmp_path, tiny(kind, seed)), "--engine=sglang", f"--sglang.url={url}")

    assert status == 2, err
    assert message in err


def test_an_idle_server_leaves_the_cores_to_the_trainer(url):
    processes = psutil.Process().children(recursive=True)

    assert any("sglang" in process.name() for process in processes)
    wait_until(lambda: all(process.cpu_percent(0.5) < 25 for process in processes))


def test_a_missing_key_is_named(cli, url, tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("SGLANG_API_KEY")

    status, _, err = cli(*toy_flags(tmp_path, tiny()), "--engine=sglang", f"--sglang.url={url}")

    assert status == 2, err
    assert "Set SGLANG_API_KEY" in err


@pytest.mark.parametrize(
    "flags",
    [
        "--rollout.temperature=0.6",
        "--rollout.temperature=1 --lora.rank=0",
        "--sglang.weights=broadcast --sglang.weights_dir=/dev/null/no-disk",
        "--sglang.weights=broadcast --lora.rank=0",
    ],
)
def test_a_running_server_follows_the_weights_run_after_run(cli, url, tiny, tmp_path, flags):
    status, _, err = cli(*toy_flags(tmp_path, tiny()), "--engine=sglang", f"--sglang.url={url}", *flags.split())

    assert status == 0, err
    assert_on_policy(tmp_path / "run", 3)
    assert "the most that the server takes" in err
    for path in tmp_path.rglob("*"):
        if path.is_file():
            assert KEY.encode() not in path.read_bytes()


def test_evaluation_gives_the_same_replies_through_either_engine(cli, url, tiny, tmp_path):
    flags = ["eval", "--model", tiny(), "--data=hard", "--eval.limit=3", "--rollout.max_new_tokens=5"]

    status, _, err = cli(*flags, "--compute.device=cpu", "--out", tmp_path / "local")
    assert status == 0, err
    status, _, err = cli(*flags, "--engine=sglang", f"--sglang.url={url}", "--out", tmp_path / "served")
    assert status == 0, err

    assert read_lines(tmp_path / "local/results.jsonl") == read_lines(tmp_path / "served/results.jsonl")


def test_a_server_that_has_forgotten_its_broadcast_group_gets_another(client, tiny):
    policy = make_policy(tiny())
    label = f"{ModelIdentity(policy).label_prefix}-again"
    transfer = BroadcastTransfer(torch.device("cpu"), timeout=20)
    transfer.stage(policy, label)
    transfer.deliver(client)

    # As a restart does.
    group_name = transfer._groups[client.url].name
    client.request("/destroy_weights_update_group", {"group_name": group_name}, admin=True)
    with pytest.raises(ServerUnreachable):
        transfer.deliver(client)

    transfer.stage(policy, label + "2")
    transfer.deliver(client)
    transfer.detach(client)
    assert client.request("/model_info")["weight_version"] == label + "2"


def test_a_server_that_is_still_busy_survives_being_asked_for_its_memory(client, tiny):
    server = RemoteServer(SglangApi(client))
    transfer = BroadcastTransfer(torch.device("cpu"), timeout=20)
    pool = ServerPool([server], ModelIdentity(make_policy(tiny())), transfer, patience=1)
    long_request = {"input_ids": [5, 6], "sampling_params": {"max_new_tokens": 500, "ignore_eos": True}, "stream": True}

    with requests.post(f"{client.url}/generate", json=long_request, headers=AUTHORIZATION, stream=True) as reply:
        lines = reply.iter_lines()
        next(lines)
        pool.release_memory()
        assert b"[DONE]" in b"".join(lines)
    assert server.is_up
    assert server.is_asleep

    client.request("/resume_memory_occupation", {"tags": ["kv_cache", "weights"]}, admin=True)
    short_request = {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}
    assert client.request("/generate", short_request)["output_ids"]


def test_two_ranks_sample_ahead_through_the_real_router(sglang_python, url, tiny, tmp_path):
    with users_router(sglang_python, url) as router_url:
        train = [*toy_flags(tmp_path, tiny(), 5), "--engine=sglang", f"--sglang.url={router_url}"]
        sharded = ["--parallel.mode=fsdp", "--lora.rank=0"]
        ahead = ["--rollout.staleness=2", "--sglang.weights=broadcast", "--eval.every=2", f"--out={tmp_path}/ahead"]
        run_on(2, [train + sharded, train + ahead])

    assert_on_policy(tmp_path / "run", 5)
    lines = train_metrics(tmp_path / "ahead")
    assert len(lines) == 5
    assert 0 < max(line["staleness_max"] for line in lines) <= 2


def test_a_server_loads_an_exported_model(cli, sglang_python, tiny, tmp_path):
    status, _, err = cli(*toy_flags(tmp_path, tiny()))
    assert status == 0, err
    status, _, err = cli("export", tmp_path / "run", "--model", tmp_path / "merged")
    assert status == 0, err
    turn = next(read_episodes(tmp_path / "run/episodes/eval-000003.jsonl")).turns[0]
    body = {
        "input_ids": turn.prompt_ids,
        "sampling_params": {"temperature": 0, "max_new_tokens": 6},
        "return_logprob": True,
    }

    with users_server(sglang_python, tmp_path / "merged", tmp_path / "log") as address:
        reply = requests.post(f"{address}/generate", json=body, headers=AUTHORIZATION, timeout=300).json()
        tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "object"}}}
        chat = {"model": "merged", "messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "max_tokens": 1}
        answer = requests.post(f"{address}/v1/chat/completions", json=chat, headers=AUTHORIZATION, timeout=300)

    logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
    assert logprobs == pytest.approx(turn.logprobs, abs=1e-3)
    assert answer.ok, answer.text


@pytest.mark.parametrize("staleness", [0, 1])
def test_an_environments_faults_cost_one_episode_each(cli, url, terse, tmp_path, staleness):
    flags = faulty_flags(tmp_path, terse, "AsyncFaulty", steps=10, every=7)

    status, _, err = cli(*flags, "--engine=sglang", f"--sglang.url={url}", f"--rollout.staleness={staleness}")

    assert status == 0, err
    lines = train_metrics(tmp_path / "run")
    assert [line["episodes"] + line["dropped"] for line in lines] == [8] * 10
    assert "did not return within 0.5 seconds" in err
    assert "the reward low_ids called sys.exit(0)" in err
    assert_each_was_closed_once(tmp_path / "log")


def test_an_agents_branches_train_on_the_ids_that_the_server_sampled(cli, url, terse, tmp_path):
    flags = ["--eval.every=0", "--group=30"]  # the server takes no seed, and a small group's rewards may all be equal
    status, _, err = cli(*agent_flags(tmp_path, terse), "--engine=sglang", f"--sglang.url={url}", *flags)

    assert status == 0, err
    lines = train_metrics(tmp_path / "run")
    assert [(line["branches"], line["dropped"]) for line in lines] == [(3, 0)] * 2
    assert all(line["logprob_gap"] < 1e-3 and line["grad_norm"] > 0 for line in lines)
