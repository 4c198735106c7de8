"""The real llama.cpp and Ollama, as `make llama.cpp` installs them."""

import contextlib
import os
import subprocess

import pytest
import requests

from tests.helpers.files import ROOT
from tests.helpers.launching import free_port
from tests.helpers.processes import require, wait_until
from tests.helpers.ray_cluster import NEW_NAMESPACE

BIN = ROOT / ".venv-llama.cpp" / "bin"
OLLAMA = BIN.parent / "ollama" / "bin" / "ollama"
OLLAMA_URL = "http://127.0.0.1:11434"  # within its own network namespace


def require_llama_cpp():
    require((BIN.parent / ".installed").exists(), "needs llama.cpp: install micromamba, and run make llama.cpp")


@contextlib.contextmanager
def _running(command, log, env=None):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()  # Ollama then ends its runner


def _wait_for(process, log, is_ready):
    wait_until(lambda: process.poll() is not None or is_ready())
    assert process.poll() is None, log.read_text()[-2000:]


@contextlib.contextmanager
def llama_server(gguf, *flags):
    """Yields its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [BIN / "llama-server", "-m", gguf, "--jinja", "--offline", "--host", "127.0.0.1", "--port", str(port)]
    small = ["--threads", "1", "--ctx-size", "2048", "--parallel", "1", "--no-warmup", "--fit", "off"]

    def is_ready():
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=300).ok

    log = gguf.with_suffix(".log")
    with _running([*command, *small, *flags], log) as process:
        _wait_for(process, log, is_ready)
        yield url


@contextlib.contextmanager
def ollama(home):
    """Yields a function that runs a command beside it. It knows public hosts, so it gets nothing but loopback."""
    try:
        subprocess.run([*NEW_NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Ollama is started only in a network namespace, which needs iproute2 and the right to make one")

    home.mkdir()
    env = {name: value for name, value in os.environ.items() if not name.startswith("OLLAMA_")}
    env |= {"HOME": str(home), "OLLAMA_HOST": OLLAMA_URL, "OLLAMA_NO_CLOUD": "1", "HF_HUB_OFFLINE": "1"}
    log = home / "ollama.log"
    with _running([*NEW_NAMESPACE, OLLAMA, "serve"], log, env) as process:
        _wait_for(process, log, lambda: "Listening on" in log.read_text())

        def run(*command):
            enter = ["nsenter", f"--target={process.pid}", "--user", "--net", "--preserve-credentials"]
            return subprocess.run([*enter, *command], env=env, capture_output=True, text=True, check=False)

        yield run
