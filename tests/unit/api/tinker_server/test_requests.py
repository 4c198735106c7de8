"""What the server refuses, and that it serves on afterwards. All tests share one server, over plain HTTP."""

import contextlib
import json
import re
import socket

import pytest
import requests

from tests.helpers.models import VOCAB
from tests.helpers.processes import wait_until
from tests.helpers.serving import KEY, HttpClient, batch, datum, model_input, start_server

FLAGS = [
    "--alias=hosted/model",
    "--limits.body_mb=1",
    "--limits.tokens=2048",
    "--limits.samples=4",
    "--limits.queue=3",
    "--limits.rank=8",
    "--limits.samplers=2",
]
ONE_TOKEN_SAMPLE = {"prompt": model_input([1]), "sampling_params": {"max_tokens": 1}}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with start_server(tiny(), tmp_path_factory.mktemp("serve") / "state", *FLAGS) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return HttpClient(server.url, "hosted/model")


@pytest.mark.parametrize(
    "headers", [{}, {"X-API-Key": ""}, {"X-API-Key": KEY + "x"}, {"X-API-Key": "é"}, {"Authorization": "Bearer no"}]
)
def test_every_route_needs_the_key(server, client, headers):
    routes = [("POST", "api/v1/create_session"), ("GET", "api/v1/healthz"), ("GET", "docs"), ("GET", "openapi.json")]
    for method, route in routes:
        response = requests.request(method, f"{server.url}/{route}", json={}, headers=headers, timeout=300)
        assert response.status_code == 401

    assert requests.get(client.api_url + "healthz", headers={"Authorization": f"Bearer {KEY}"}, timeout=300).ok


@pytest.mark.parametrize(
    ("body", "content_type", "status"),
    [
        pytest.param(b"{" + b" " * 2**20 + b"}", "application/json", 413, id="too large"),
        pytest.param(iter([b" " * 2**19] * 3), "application/json", 413, id="too large, in chunks"),
        pytest.param(b"", "application/json", 400, id="empty"),
        pytest.param(b'{"model_id": ', "application/json", 400, id="cut off"),
        pytest.param(b"[" * 9999, "application/json", 400, id="too deep"),
        pytest.param(b'{"model_id": "\\ud800"}', "application/json", 400, id="lone surrogate"),
        pytest.param(b'{"seq_id": 1' + b"0" * 5000 + b"}", "application/json", 400, id="huge integer"),
        pytest.param(b"\xff\xfe\x00", "application/json", 400, id="no UTF-8"),
        pytest.param(b"\xff\xfe\x00", "application/x-protobuf", 400, id="no protobuf"),
        pytest.param(b"", "application/x-protobuf", 404, id="empty protobuf, which names no model"),
    ],
)
def test_oversized_and_malformed_bodies_are_refused_and_serving_goes_on(client, body, content_type, status):
    loss_before = client.loss()
    headers = {"X-API-Key": KEY, "Content-Type": content_type}

    response = requests.post(client.api_url + "forward_backward", data=body, headers=headers, timeout=300)

    assert response.status_code == status
    assert len(response.json()["detail"]) < 400
    assert client.loss() == loss_before


@pytest.mark.parametrize("route", ["api/v1/asample", "v1/chat/completions", "v1/messages"])
def test_a_client_that_sends_far_too_much_still_reads_its_refusal(server, route):
    response = requests.post(f"{server.url}/{route}", data=b" " * 50 * 2**20, headers={"X-API-Key": KEY}, timeout=300)

    assert response.status_code == 413
    assert "1048576 bytes" in response.text.replace(",", "")


@pytest.mark.parametrize(
    ("method", "route", "message"),
    [
        ("GET", "api/v1/create_session", "does not support GET /api/v1/create_session"),
        ("DELETE", "api/v1/healthz", "does not support DELETE"),
        ("POST", "chat/completions", "must end in /v1"),
        ("POST", "v1/embeddings", "It has /v1/chat/completions"),
    ],
)
def test_an_unknown_route_is_named(server, method, route, message):
    response = requests.request(method, f"{server.url}/{route}", headers={"X-API-Key": KEY}, timeout=300)

    assert response.status_code == 404
    assert message in response.text


def test_a_client_that_stops_waiting_for_a_result_can_fetch_it_later(client):
    long_data = [datum([first_id, *range(300, 600)] * 6) for first_id in range(20)]
    client.send("forward", forward_input={"data": long_data, "loss_fn": "cross_entropy"})
    queued = client.send("forward", forward_input=batch())

    with contextlib.suppress(requests.ReadTimeout):
        url = client.api_url + "retrieve_future"
        requests.post(url, json=queued.json(), headers={"X-API-Key": KEY}, timeout=(300, 0.05))

    assert client.result(queued)["metrics"]["loss:sum"] == client.loss()


def test_a_new_model_and_one_that_was_loaded_report_their_rank(client):
    path = client.result(client.send("save_weights", path="ranked"))["path"]
    new_model = {"session_id": client.session_id, "model_seq_id": next(client.seq_ids)}
    loaded = client.result(client.post("load_weights", path=path, optimizer=True, **new_model))

    for model_id in (client.model_id, loaded["model_id"]):
        info = client.post("get_info", model_id=model_id).json()
        assert (info["lora_rank"], info["model_data"]["arch"]) == (2, "llama")


def test_a_huge_chat_prompt_is_refused_without_being_counted_to_its_end(server):
    body = {"messages": [{"role": "user", "content": "§" * 150_000}]}

    response = requests.post(f"{server.url}/v1/chat/completions", json=body, headers={"X-API-Key": KEY}, timeout=300)

    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert 2048 < int(re.search(r"at least (\d+) tokens", error["message"])[1]) < 150_000


def test_a_client_that_hangs_up_half_way_disturbs_nothing(server, client):
    unfinished = f"POST /api/v1/asample HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}\r\nContent-Length: 99\r\n\r\n{{"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(unfinished.encode())
        assert client.loss() > 0
    assert client.loss() > 0


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("forward_backward", {"forward_backward_input": batch([VOCAB])}, "outside the vocabulary"),
        ("forward_backward", {"forward_backward_input": batch([10**30])}, "token ids"),
        ("forward_backward", {"forward_backward_input": batch([1] * 2049)}, "1 to 2048"),
        ("forward_backward", {"forward_backward_input": batch(weights=[float("nan"), 1])}, "finite"),
        ("forward_backward", {"forward_backward_input": batch(weights=["1", None])}, "numbers"),
        ("forward_backward", {"forward_backward_input": batch(mask=[1, 1])}, "mask is not supported"),
        ("forward_backward", {"forward_backward_input": batch() | {"loss_fn_config": {"beta": 1}}}, "beta is not"),
        ("optim_step", {"adam_params": {"beta1": 1}}, "betas"),
        ("optim_step", {"optimizer_params": {"type": "dimuon"}}, "only Adam"),
        ("optim_step", {"adam_params": {}, "model_id": "nobody"}, "unknown"),
        ("asample", {"num_samples": 5}, "at most 4"),
        ("asample", {"num_samples": 0}, "samples >= 1"),
        ("asample", {"prompt": model_input([-1])}, "outside the vocabulary"),
        ("asample", {"prompt": {"chunks": [{"type": "image", "data": ""}]}}, "only text"),
        ("asample", {"sampling_params": {"max_tokens": 2048}}, "at most 2047"),
        ("asample", {"sampling_params": {"stop": [VOCAB]}}, "outside the vocabulary"),
        ("create_model", {"lora_config": {"rank": 9}}, "from 1 to 8"),
        (
            "create_model",
            {"lora_config": {"rank": 1, "train_attn": False, "train_mlp": False, "train_unembed": False}},
            "some layers",
        ),
        ("mint/checkpoints/interpolate", {}, "does not support"),
    ],
)
def test_requests_past_a_limit_get_a_clear_error(client, route, body, message):
    if route == "asample":
        valid_body = ONE_TOKEN_SAMPLE | {"sampling_session_id": client.new_sampler()}
    else:
        valid_body = client.create_model_body | {"model_seq_id": next(client.seq_ids)}

    result = client.result(client.send(route, **(valid_body | body)))

    # A refusal at once has a detail, and one from the queue an error.
    assert message in (result.get("detail") or result["error"])


@pytest.mark.parametrize(
    "name", ["..", "../x", "/tmp/x", "a/../../../x", ".hidden", "", "a\0", "a\n", "x" * 300, "..\\x"]
)
def test_names_cannot_leave_the_state_folder(server, client, name):
    files_before = sorted(server.out.parent.rglob("*"))

    for route in ("save_weights", "save_weights_for_sampler"):
        assert client.send(route, path=name).status_code == 400
    for path in (name, f"tinker://{name}/weights/x", f"tinker://{client.model_id}/weights/{name}"):
        assert client.send("load_weights", path=path, optimizer=False).status_code == 400
        assert client.send("weights_info", tinker_path=path).status_code == 400
        sampler = {"session_id": client.session_id, "sampling_session_seq_id": 0, "model_path": path}
        assert client.send("create_sampling_session", **sampler).status_code == 400

    assert sorted(server.out.parent.rglob("*")) == files_before


def test_a_full_queue_answers_429_and_the_same_request_is_taken_later(client):
    long_data = [datum([first_id, *range(300, 600)] * 6) for first_id in range(20)]
    burst = [{"data": long_data, "loss_fn": "cross_entropy"}, *[batch()] * 5]
    responses = []
    for forward_input in burst * 5:  # again, if this process stood still until the long one was done
        responses.append(client.send("forward", forward_input=forward_input))
        if not responses[-1].ok:
            break

    assert responses[-1].status_code == 429
    for response in responses:
        if response.ok:
            assert "metrics" in client.result(response)

    refused_body = json.loads(responses[-1].request.body)
    assert "metrics" in client.result(client.post("forward", **refused_body))


def test_the_least_recently_used_sampler_gives_way(server, client):
    first = client.new_sampler()
    second = client.new_sampler()
    assert client.send("asample", sampling_session_id=first, **ONE_TOKEN_SAMPLE).ok

    client.new_sampler()

    assert client.send("asample", sampling_session_id=first, **ONE_TOKEN_SAMPLE).status_code == 200
    assert client.send("asample", sampling_session_id=second, **ONE_TOKEN_SAMPLE).status_code == 404
    wait_until(lambda: len(list(server.out.glob(".samplers/*"))) == 2)
