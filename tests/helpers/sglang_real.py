"""The real SGLang server and router, on the CPU and on loopback."""

import contextlib
import subprocess

import requests

from agentrl.engines.sglang.backend import SglangBackend
from agentrl.engines.sglang.flags import CPU_FLAGS
from tests.helpers.launching import free_port
from tests.helpers.processes import wait_until
from tests.helpers.servers import running_server

KEY = "a-key-for-this-test"
AUTHORIZATION = {"Authorization": f"Bearer {KEY}"}


@contextlib.contextmanager
def users_server(python, model, log):
    """A server as a user would start it, with a key and a tokenizer. Gives its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"{CPU_FLAGS} --model-path {model} --host 127.0.0.1 --port {port} --dtype float32 --api-key {KEY}"
    flags += " --context-length 512 --max-total-tokens 4096"
    command = [python, "-P", SglangBackend.launcher, *flags.split()]

    with running_server(command, f"{url}/ready", log):
        yield url


@contextlib.contextmanager
def users_router(python, worker_url):
    """SGLang's router in front of one server. Gives its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"--worker-urls {worker_url} --host 127.0.0.1 --port {port} --api-key {KEY}"
    flags += f" --prometheus-host 127.0.0.1 --prometheus-port {free_port()}"
    command = [python, "-m", "sglang_router.launch_router", *flags.split()]

    def knows_the_worker():
        try:
            return worker_url in requests.get(f"{url}/workers", headers=AUTHORIZATION, timeout=5).text
        except requests.RequestException:
            return False

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as router:
        try:
            wait_until(knows_the_worker)
            yield url
        finally:
            router.kill()
