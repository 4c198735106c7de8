"""How a server starts, and what it frees as time passes. Each test has a server of its own."""

import signal
import socket
import subprocess

import requests

from tests.helpers.processes import wait_until
from tests.helpers.serving import KEY, HttpClient, batch, start_server

# The server, with a clock that jumps by ten minutes at each SIGUSR1.
WITH_JUMPING_CLOCK = """
import runpy, signal, time
clock, jumps = time.monotonic, []
time.monotonic = lambda: clock() + sum(jumps)
signal.signal(signal.SIGUSR1, lambda *_: jumps.append(600))
runpy.run_module("agentrl", run_name="__main__")
"""


def let_time_pass(server):
    server.process.send_signal(signal.SIGUSR1)
    requests.get(f"{server.url}/api/v1/healthz", headers={"X-API-Key": KEY}, timeout=300)  # wakes its loop


def test_results_and_idle_clients_are_freed_and_a_late_retry_is_not_applied(tiny, tmp_path):
    flags = ["--limits.idle_seconds=3000", "--limits.result_seconds=500", "--limits.adapters=1"]
    with start_server(tiny(), tmp_path, *flags, program=("-c", WITH_JUMPING_CLOCK)) as server:
        client = HttpClient(server.url, tiny())
        client.send("forward_backward", forward_backward_input=batch(), seq_id=900)
        step = client.send("optim_step", adam_params={})
        assert client.result(step)["metrics"]["grad_norm:max"] > 0

        def result_is_freed():
            let_time_pass(server)
            client.loss()  # keeps the session alive
            return "freed" in str(client.result(step))

        wait_until(result_is_freed)

        # The same request again is accepted, but adds no gradient.
        assert client.send("forward_backward", forward_backward_input=batch(), seq_id=900).ok
        second_step = client.send("optim_step", adam_params={})
        assert client.result(second_step)["metrics"]["grad_norm:max"] == 0

        second_model = client.create_model_body | {"model_seq_id": 1}
        assert "--limits.adapters" in client.post("create_model", **second_model).text

        # A silent client loses its session and its sampler.
        client.new_sampler()
        path = client.result(client.send("save_weights", path="kept"))["path"]
        wait_until(lambda: let_time_pass(server) or not list(tmp_path.glob(".samplers/*")))
        assert client.post("session_heartbeat", session_id=client.session_id).status_code == 404

        # Its adapter has made room, and what it saved is kept.
        next_client = HttpClient(server.url, tiny())
        assert next_client.result(next_client.send("load_weights", path=path, optimizer=True)) == {"path": path}


def test_ctrl_c_stops_a_server_with_open_requests_and_bad_clients_leave_no_traceback(tiny, tmp_path):
    head = f"POST /api/v1/asample HTTP/1.1\r\nHost: x\r\nX-API-Key: {KEY}"
    with start_server(tiny(), tmp_path, stderr=subprocess.PIPE) as server:
        client = HttpClient(server.url, tiny())
        client.new_sampler()
        with socket.create_connection(("127.0.0.1", server.port)) as malformed:
            malformed.sendall(f"{head}\0\r\n\r\n".encode())
            assert b" 400 " in malformed.recv(100)

        with socket.create_connection(("127.0.0.1", server.port)) as unfinished:
            unfinished.sendall(f"{head}\r\nContent-Length: 99\r\n\r\n{{".encode())
            assert client.loss() > 0
            server.process.send_signal(signal.SIGINT)
            _, err = server.process.communicate(timeout=300)

    assert server.process.returncode == 128 + signal.SIGINT
    assert "Traceback" not in err
    assert KEY not in err
    assert not (tmp_path / ".samplers").exists()


def test_a_key_is_made_where_none_is_set_and_a_folder_or_port_has_one_server(cli, tiny, tmp_path):
    with start_server(tiny(), tmp_path, key="") as server:
        assert server.printed_key.startswith("tml-")
        assert len(server.printed_key) > 30

        health_url = f"{server.url}/api/v1/healthz"
        assert requests.get(health_url, headers={"X-API-Key": server.printed_key}, timeout=300).status_code == 200
        assert requests.get(health_url, headers={"X-API-Key": ""}, timeout=300).status_code == 401

        status, _, err = cli("serve", "--model", tiny(), "--out", tmp_path, "--port=0")
        assert status == 2
        assert "another process" in err

        status, _, err = cli("serve", "--model", tiny(), "--out", tmp_path, "--port", server.port)
        assert status == 2
        assert "cannot listen" in err
