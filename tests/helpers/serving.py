"""agentrl serve as a process on loopback, a plain HTTP client for it, and a proxy in front of it that loses answers."""

import contextlib
import http.server
import itertools
import json
import os
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import requests

KEY = "tml-a-key-for-this-test"


@dataclass(frozen=True)
class RunningServer:
    process: subprocess.Popen
    url: str
    printed_key: str
    out: Path

    @property
    def port(self):
        return int(self.url.rpartition(":")[2])


@contextlib.contextmanager
def start_server(model, out, *flags, key=KEY, stderr=None, program=("-m", "agentrl")):
    """Run agentrl serve for the length of the block."""
    command = [sys.executable, *program, "serve", "--model", model, "--out", out, "--port=0", *flags]
    env = os.environ | {"AGENTRL_API_KEY": key}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True, env=env) as process:
        try:
            url = _exported_value(process.stdout.readline())
            printed_key = _exported_value(process.stdout.readline())
            assert url.startswith("http://127.0.0.1:")
            yield RunningServer(process, url, printed_key, out)
        finally:
            process.kill()


def _exported_value(line):
    return line.strip().partition("=")[2]


def model_input(ids):
    return {"chunks": [{"type": "encoded_text", "tokens": ids}]}


def datum(ids=(5, 6), **loss_inputs):
    """A datum whose targets are its own tokens."""
    columns = {"target_tokens": ids} | loss_inputs
    tensors = {name: {"data": values} for name, values in columns.items()}
    return {"model_input": model_input(ids), "loss_fn_inputs": tensors}


def batch(ids=(5, 6), **loss_inputs):
    """A batch of one datum."""
    return {"data": [datum(ids, **loss_inputs)], "loss_fn": "cross_entropy"}


class HttpClient:
    """A session with one model, over plain HTTP."""

    def __init__(self, url, base_model):
        self.api_url = f"{url}/api/v1/"
        self.seq_ids = itertools.count(1)
        self.session_id = self.post("create_session").json()["session_id"]
        self.create_model_body = {
            "session_id": self.session_id,
            "model_seq_id": 0,
            "base_model": base_model,
            "lora_config": {"rank": 2},
        }
        self.model_id = self.result(self.post("create_model", **self.create_model_body))["model_id"]

    def post(self, route, **body):
        # Not json=, which refuses the NaN that one test sends.
        return requests.post(self.api_url + route, data=json.dumps(body), headers={"X-API-Key": KEY}, timeout=300)

    def send(self, route, **body):
        """Post with the model's id and the next sequence number, unless `body` has its own."""
        defaults = {"model_id": self.model_id, "seq_id": next(self.seq_ids)}
        return self.post(route, **(defaults | body))

    def result(self, response):
        """The result of a request that was queued, or the refusal of one that was not."""
        if not response.ok:
            return response.json()
        return self.post("retrieve_future", request_id=response.json()["request_id"]).json()

    def new_sampler(self):
        """The id of a new sampler with the model's weights."""
        response = self.send("save_weights_for_sampler", sampling_session_seq_id=next(self.seq_ids))
        return self.result(response)["sampling_session_id"]

    def loss(self):
        response = self.send("forward", forward_input=batch())
        return self.result(response)["metrics"]["loss:sum"]


class ProxiedRequest(NamedTuple):
    path: str
    body: bytes


class LossyProxy(NamedTuple):
    url: str
    lost: list[ProxiedRequest]  # those whose first answer was lost


@contextlib.contextmanager
def lossy_proxy(server_url):
    """Passes every request on. The first answer to each that changes a model is lost, so the client sends it again."""
    lost = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            url = server_url + self.path
            response = requests.request(self.command, url, data=body, headers=dict(self.headers), timeout=300)

            status = response.status_code
            request = ProxiedRequest(self.path, body)
            if self.path.endswith(("forward_backward", "optim_step")) and request not in lost:
                lost.append(request)
                status = 502

            self.send_response(status)
            self.send_header("content-type", response.headers["content-type"])
            self.send_header("content-length", str(len(response.content)))
            self.end_headers()
            self.wfile.write(response.content)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Proxy(http.server.ThreadingHTTPServer):
        request_queue_size = 1024

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield LossyProxy(f"http://127.0.0.1:{proxy.server_port}", lost)
        finally:
            proxy.shutdown()
