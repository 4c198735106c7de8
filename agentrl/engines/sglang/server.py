"""Finds SGLang, and runs a server of our own on loopback."""

import contextlib
import importlib.util
import logging
import os
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.engines.sglang.client import Client
from agentrl.errors import InputError, RunError
from agentrl.settings import SglangSettings

if TYPE_CHECKING:
    from agentrl.learn.policy import Policy

log = logging.getLogger(__name__)

HERE = Path(__file__).parent
CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --disable-overlap-schedule --grammar-backend none "
    "--max-running-requests 64 --mem-fraction-static 0.8 "
    "--sleep-on-idle"  # or it polls on a core that the trainer needs, and updates take many times as long
)
GPU_FLAGS = "--mem-fraction-static 0.4"  # the rest is the trainer's


def find_python(settings: SglangSettings) -> str:
    """The setting, then AGENTRL_SGLANG_PYTHON, then this environment, then the one beside it ending in -sglang."""
    if chosen := settings.python or os.environ.get("AGENTRL_SGLANG_PYTHON"):
        if not (found := shutil.which(Path(chosen).expanduser())):
            raise InputError(f"sglang.python: there is no program {chosen}")
        return str(found)
    if importlib.util.find_spec("sglang"):
        return sys.executable
    beside = f"{sys.prefix}-sglang"
    if Path(beside, "bin", "python").is_file():
        return f"{beside}/bin/python"
    raise InputError(
        "SGLang is not installed. Do one of these:\n"
        f"  on a GPU:  {shlex.join([sys.executable, '-m', 'pip', 'install', 'sglang==0.5.23'])}\n"
        f"  on a CPU:  {shlex.join(['bash', str(HERE / 'install_cpu.sh'), beside])}\n"
        "  or pass --sglang.url for a running server, or --sglang.python for an environment that has it."
    )


def check_available(settings: SglangSettings) -> None:
    """What can be known before a model is loaded."""
    if not settings.url:
        find_python(settings)
        return
    with contextlib.closing(Client(settings.url, settings)) as client:
        try:
            client.insist("/model_info", timeout=min(settings.timeout, 30))
        except RunError as error:
            raise InputError(f"sglang.url: {error}") from None


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _flags(policy: "Policy", max_tokens: int) -> list[str]:
    context = max_tokens + 8  # SGLang refuses a prompt within 6 tokens of its limit
    context = min(context, getattr(policy.config, "max_position_embeddings", context))
    if policy.device.type == "cpu":
        device = f"{CPU_FLAGS} --max-total-tokens {max(16384, 2 * context)}"
    else:
        device = f"{GPU_FLAGS} --base-gpu-id {policy.device.index or 0}"
    dtype = str(policy.dtype).removeprefix("torch.")
    return f"{device} --dtype {dtype} --context-length {context} --skip-tokenizer-init --log-level warning".split()


class OwnServer:
    """A server on loopback that starts from the weights in `scratch`/model. It writes `log_path`."""

    def __init__(self, settings: SglangSettings, flags: list[str], scratch: Path, log_path: Path) -> None:
        (port, spare), self._key = _free_ports(2), secrets.token_hex(16)
        self._command = [find_python(settings), "-P", str(HERE / "launch.py"), *flags, *settings.args]
        self._command += ["--host", "127.0.0.1", "--port", str(port), "--nccl-port", str(spare)]
        self._command += ["--model-path", str(scratch / "model")]
        self._scratch, self._log, self._timeout = scratch, log_path, settings.timeout
        self._process: subprocess.Popen[bytes] | None = None
        self.client = Client(f"http://127.0.0.1:{port}", settings, self._key)

    def ensure_running(self) -> None:
        if self._process and self._process.poll() is None:
            return
        log.info("Starting %s SGLang server at %s.", "another" if self._process else "an", self.client.url)
        self._stop()
        (self._scratch / "store").unlink(missing_ok=True)  # where the last one's workers met
        with self._log.open("a") as output:
            self._process = process = subprocess.Popen(
                self._command,
                env={**os.environ, "AGENTRL_SERVER_KEY": self._key, "AGENTRL_SERVER_SCRATCH": str(self._scratch)},
                stdin=subprocess.PIPE,  # the launcher ends when this closes, as it does even if we are killed
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        deadline = time.monotonic() + self._timeout
        while not self.client.ready():
            if process.poll() is not None or time.monotonic() > deadline:
                how = "exited" if process.poll() is not None else f"was not ready in {self._timeout:g} seconds"
                tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-8:])
                raise RunError(f"the SGLang server {how}. Its last output:\n{tail}")
            time.sleep(0.5)

    def _stop(self) -> None:
        if self._process:
            with self._process, contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        self._stop()
        self.client.close()


@contextlib.contextmanager
def started_server(settings: SglangSettings, policy: "Policy", max_tokens: int, folder: Path) -> Iterator[OwnServer]:
    with tempfile.TemporaryDirectory(prefix="sglang-", dir=folder.resolve()) as scratch:
        policy.save_merged(Path(scratch, "model"))
        server = OwnServer(settings, _flags(policy, max_tokens), Path(scratch), folder / "sglang.log")
        with contextlib.closing(server):
            server.ensure_running()
            yield server
