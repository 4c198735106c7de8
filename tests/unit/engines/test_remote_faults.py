"""The remote engine with one stand-in SGLang server that fails on demand."""

import asyncio
import functools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentrl import Tool
from agentrl.engines.engine import SamplingParams
from agentrl.errors import InputError, RunError
from tests.helpers.episodes import ask, call, make_runner
from tests.helpers.files import shared
from tests.helpers.models import VOCAB, make_policy, plain_model
from tests.helpers.processes import wait_until
from tests.helpers.sglang_stand_in import engine_on, let_time_out, never_answer, running_stand_in, skip_backoff


@pytest.fixture
def policy(tiny):
    return make_policy(tiny())


@pytest.fixture(autouse=True)
def generous_limits(monkeypatch):
    monkeypatch.setattr("agentrl.engines.sglang.api.ABORT_SECONDS", 300)
    monkeypatch.setattr("agentrl.engines.remote.transport.KEEPALIVE_SECONDS", 300)


@pytest.fixture
def server(policy, monkeypatch):
    skip_backoff(monkeypatch)
    with running_stand_in(policy) as stand_in:
        yield stand_in


@pytest.fixture
def connect(server, policy, tmp_path):
    """Takes settings, and opens an engine on the server."""
    return functools.partial(engine_on, [server], policy, tmp_path)


def generate(engine, ids=(5, 6)):
    return asyncio.run(engine.generate(ids, SamplingParams(0.8, 9, frozenset([2]))))


@pytest.mark.parametrize("fault", ["abort", "drop", "hang", "uneven", (503, "queue full"), (200, {"odd": 1})], ids=str)
def test_a_failed_request_is_tried_again_from_a_clean_start(server, connect, fault):
    server.script = [fault, [8, 2]]

    with connect() as engine, ThreadPoolExecutor(1) as thread:
        reply = thread.submit(generate, engine)
        if fault == "hang":
            wait_until(lambda: fault not in server.script)
            let_time_out(engine)
        turn = reply.result()

    assert turn.output_ids == (8, 2)
    assert turn.logprobs == (-0.5, -0.5)
    first, second = server.bodies("/generate")[-2:]
    assert first["input_ids"] == [5, 6]
    assert second["input_ids"] == [5, 6]
    assert first["rid"] != second["rid"]
    if fault == "hang":
        assert {"rid": first["rid"]} in server.bodies("/abort_request")


def test_an_abort_in_turn_two_leaves_ids_mask_and_logprobs_aligned(server, connect):
    async def seven(arguments):
        return 7

    runner = make_runner([Tool("f", "", {}, seven)], max_tokens=256)
    tool_call = [*runner.chat.codec.encode(call("f")), 2]
    server.script = [tool_call, "abort", [8, 2]]

    with connect() as engine:
        [[episode]] = asyncio.run(runner.sample(engine, [ask()], 1, "seed"))

    sampled_ids = [token for token, mask in zip(episode.ids, episode.mask, strict=True) if mask]
    assert sampled_ids == [*tool_call, 8, 2]
    assert len(episode.logprobs) == sum(episode.mask)


def test_retries_are_bounded(server, connect):
    server.script = ["abort"] * 5

    with connect(retries=2) as engine, pytest.raises(RunError, match="aborted"):
        generate(engine)

    assert len(server.script) == 2


def test_each_recorded_refusal_is_reported_in_the_servers_words_and_not_repeated(server, connect):
    exchanges = map(json.loads, shared("sglang/exchanges.jsonl").read_text().splitlines())
    refusals = [exchange["response"] for exchange in exchanges if exchange["status"] in (400, 404)]
    assert len(refusals) > 10

    with connect() as engine:
        for body in refusals:
            server.script = [(400, body)]
            with pytest.raises(RunError, match=r"with 400: [^{]") as caught:
                generate(engine)
            reason = str(caught.value).partition("400: ")[2]
            assert reason.split()[0] in json.dumps(body)


def test_a_restarted_server_gets_the_weights_again_and_its_stale_reply_is_dropped(server, connect):
    server.script = ["restart", [8, 2]]

    with connect() as engine:
        assert generate(engine).output_ids == (8, 2)

    before, again = server.bodies("/update_weights_from_disk")[-2:]
    assert before == again


def test_weights_go_once_for_each_version_over_one_pooled_connection(server, connect, policy, tmp_path):
    server.script = [[2]] * 3

    with connect() as engine:
        server.client_ports.clear()
        for version in (0, 1, 1):
            asyncio.run(engine.update_weights(policy, version))
            assert generate(engine).policy_version == version

    updates = server.bodies("/update_weights_from_disk")
    assert [body["weight_version"].rpartition("-")[2] for body in updates] == ["start", "0", "1"]
    assert all(body["flush_cache"] is True for body in updates)
    assert len(server.client_ports) == 1
    assert not list(tmp_path.iterdir())


def test_an_id_that_would_kill_the_server_is_never_sent(server, connect):
    with connect() as engine, pytest.raises(RunError, match="outside the model's vocabulary"):
        generate(engine, (5, VOCAB))

    assert all(VOCAB not in body["input_ids"] for body in server.bodies("/generate"))


def test_keys_come_from_the_environment_and_stay_out_of_messages(server, connect, monkeypatch):
    server.key = "user-secret"
    server.admin_key = "admin-secret"
    server.script = [[2]]

    with pytest.raises(InputError, match="Set SGLANG_API_KEY"), connect():
        pass

    monkeypatch.setenv("SGLANG_API_KEY", "user-secret")
    with pytest.raises(InputError, match="Set SGLANG_ADMIN_API_KEY") as caught, connect():
        pass
    assert "secret" not in str(caught.value)

    monkeypatch.setenv("SGLANG_ADMIN_API_KEY", "admin-secret")
    with connect() as engine:
        assert generate(engine).output_ids == (2,)


def test_a_server_that_was_down_gets_the_weights_before_it_is_asked_for_a_rollout(connect, server):
    real_answer = server.answer
    requests_to_drop = 9  # longer than the retries last

    def answer_after_an_outage(route, body):
        nonlocal requests_to_drop
        if not requests_to_drop:
            return real_answer(route, body)
        requests_to_drop -= 1
        server.forget_weights()
        return None

    with connect() as engine:
        server.answer = answer_after_an_outage
        server.script = [[7, 2]]
        server.received.clear()
        assert generate(engine).output_ids == (7, 2)

    rollouts_and_updates = []
    for request in server.received:
        fields = set(request.body or ())
        is_probe = "logprob_start_len" in fields
        if fields & {"sampling_params", "model_path"} and not is_probe:
            rollouts_and_updates.append(request.route)
    assert rollouts_and_updates == ["/generate", "/update_weights_from_disk", "/generate"]


def test_a_server_that_stays_down_is_waited_for_only_once(connect, server):
    with connect(patience=0.2) as engine:
        server.answer = never_answer
        with pytest.raises(RunError, match="cannot reach"):
            generate(engine)

        server.received.clear()
        with pytest.raises(RunError, match="cannot reach"):
            generate(engine)
        assert not server.bodies("/ready")


def test_a_cancelled_request_is_aborted_before_the_next_update(tiny, tmp_path):
    policy = make_policy(tiny())

    async def cancel_and_update(engine, server):
        reply = asyncio.create_task(engine.generate((5, 6), SamplingParams(1.0, 3, frozenset())))
        await asyncio.to_thread(wait_until, server.sampled_prompts)
        reply.cancel()
        await engine.update_weights(policy, 1)

    with running_stand_in(policy, ["hang"]) as server, engine_on([server], policy, tmp_path) as engine:
        asyncio.run(cancel_and_update(engine, server))
        routes = [request.route for request in server.received[-4:]]

    assert routes[:2] == ["/abort_request", "/flush_cache?timeout=60"]
    assert routes[-1] == "/update_weights_from_disk"


def test_every_update_waits_until_the_server_is_idle(tiny, tmp_path):
    policy = make_policy(tiny())
    with running_stand_in(policy) as server, engine_on([server], policy, tmp_path) as engine:
        asyncio.run(engine.update_weights(policy, 1))
        routes = [request.route for request in server.received]

    before_updates = [routes[index - 1] for index, route in enumerate(routes) if route == "/update_weights_from_disk"]
    assert len(before_updates) > 1
    assert set(before_updates) == {"/flush_cache?timeout=60"}


def test_a_server_whose_base_weights_a_run_has_replaced_is_refused_for_adapters(tiny, tmp_path):
    policy = make_policy(tiny())
    with running_stand_in(policy) as server:
        with engine_on([server], policy, tmp_path):
            server.model = plain_model(make_policy(tiny("llama", 1)))

        with_adapters = engine_on([server], policy, tmp_path, weights="adapter")
        with pytest.raises(InputError, match="an earlier run has replaced"), with_adapters:
            pass


def test_a_stream_is_tried_again_only_until_a_part_of_it_was_passed_on(server, connect):
    server.script = ["drop", "stream", "break", "stream"]
    seen = []
    sampling = SamplingParams(0.8, 9, frozenset([2]), on_progress=seen.append)

    with connect() as engine:
        turn = asyncio.run(engine.generate((5, 6), sampling))
        assert [part.output_ids for part in (*seen, turn)] == [(7,), (7, 7), (7, 7, 7)]
        with pytest.raises(RunError, match="a streamed reply broke off"):
            asyncio.run(engine.generate((5, 6), sampling))
    assert server.script == ["stream"]
