"""The Ray actor that runs one inference server. The server listens on its node's loopback, so requests come here."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from agentrl.engines.remote.backend import Backend, GpuPlace
from agentrl.engines.remote.client import HttpClient
from agentrl.engines.remote.server import StartedServer
from agentrl.engines.remote.starting import start_server
from agentrl.errors import InputError, RunError
from agentrl.model.distributed.ray.actors import node_address

# In a process of its own, or the actor would hold GPU memory for as long as it lives.
_ASK_GPU_MEMORY = "import torch; print(*torch.cuda.mem_get_info(0))"


class ServerHost:
    """Its methods mirror those of `StartedServer` and `HttpClient`. The server's key never leaves it."""

    _client: HttpClient
    _process: StartedServer

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()

    async def gpu(self) -> GpuPlace:
        """The first of the GPUs that Ray has given this actor, which sees no others."""
        answer = subprocess.run([sys.executable, "-c", _ASK_GPU_MEMORY], capture_output=True, text=True)
        if answer.returncode:
            reason = answer.stderr.strip().rpartition("\n")[2]
            raise RunError(f"the Ray node {node_address()} can't use its GPU: {reason}")
        free_bytes, total_bytes = answer.stdout.split()[-2:]
        return GpuPlace(0, int(free_bytes), int(total_bytes))

    async def start(
        self,
        backend: Backend,
        flags: list[str],
        scratch: Path,
        log_path: Path,
        working_folder: Path,
        variables: dict[str, str],
    ) -> str:
        """Starts the server, and does not wait for it. Returns its name, as a URL."""
        for folder in (scratch.parent, working_folder):
            if not folder.is_dir():
                raise InputError(f"the Ray node {node_address()} can't see {folder}, which all nodes must share")
        os.chdir(working_folder)
        os.environ.update(variables)

        server = self._stack.enter_context(start_server(backend, flags, scratch, log_path))
        assert server.process
        self._client = server.api.client
        self._process = server.process

        # Servers on two nodes may have the same port, and a broadcast of weights needs the way to the node.
        host = f"[{node_address()}]" if ":" in node_address() else node_address()
        url = self._client.url.replace("127.0.0.1", host)
        self._client.description = f"the {backend.kind.name} server at {url}"
        return url

    async def is_running(self) -> bool:
        return self._process.is_running()

    async def wait_until_ready(self) -> None:
        await asyncio.to_thread(self._process.wait_until_ready)

    async def request(self, route: str, body: Any, admin: bool, timeout: float | None, parse: bool) -> Any:
        return await self._client.request_async(route, body, admin=admin, timeout=timeout, parse=parse)

    async def stop(self) -> None:
        self._stack.close()
