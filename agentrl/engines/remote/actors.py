"""Inference servers as Ray actors, each with resources of its own: the trainer's side. `hosting` is the actor's."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from agentrl.engines.remote.backend import Backend, GpuPlace
from agentrl.engines.remote.client import HttpClient
from agentrl.engines.remote.hosting import ServerHost
from agentrl.engines.remote.retries import ServerTimeout, ServerUnreachable
from agentrl.engines.remote.server import RemoteServer
from agentrl.errors import RunError
from agentrl.model.distributed.ray.actors import Actor, ActorLost
from agentrl.model.distributed.ray.cluster import open_cluster
from agentrl.model.distributed.ray.job import portable_variables

log = logging.getLogger(__name__)

ANSWER_SECONDS = 10.0  # for an actor to answer, beyond the time that its server may take


@contextlib.contextmanager
def start_actors(
    backend: Backend,
    address: str,
    on_cuda: bool,
    flags_for: Callable[[GpuPlace | None], list[str]],
    scratch: Path,
    log_path: Path,
) -> Iterator[list[RemoteServer]]:
    """Starts servers on the Ray cluster at `address`, and does not wait for them. They end with the block."""
    with open_cluster(address), contextlib.ExitStack() as stack:
        processes = []
        for number in range(backend.settings.servers or 1):
            process = ActorProcess(backend, on_cuda, scratch / str(number), log_path.resolve())
            stack.callback(process.stop)
            processes.append(process)

        servers = []
        for process in processes:
            url = process.start_first(flags_for)
            client = stack.enter_context(contextlib.closing(ActorClient(url, backend, process)))
            servers.append(RemoteServer(backend.api(client), process))
        yield servers


class ActorProcess:
    """A `StartedServer` in an actor. If the actor or its node is lost, Ray places another."""

    _started: Future[str]

    def __init__(self, backend: Backend, on_cuda: bool, scratch: Path, log_path: Path) -> None:
        self._backend = backend
        self._num_gpus = backend.gpus_per_server() if on_cuda else 0
        self._scratch = scratch
        self._log_path = log_path
        self._flags: list[str] = []
        self._actor = Actor(ServerHost, self._num_gpus)

    def start_first(self, flags_for: Callable[[GpuPlace | None], list[str]]) -> str:
        """Waits until Ray has placed the actor, and starts the server. Returns the URL that stands for it."""
        gpu = self._wait_for(self._actor.call("gpu")) if self._num_gpus else None
        self._flags = flags_for(gpu)
        self._send_start()
        url: str = self._wait_for(self._started)
        kind = self._backend.kind
        log.info("Starting %s %s server in a Ray actor, known as %s.", kind.article, kind.name, url)
        return url

    def is_running(self) -> bool:
        """One that waits for its place counts as running."""
        if not self._started.done():
            return True
        if self._started.exception():
            return False
        try:
            return self._actor.call("is_running").result(ANSWER_SECONDS)
        except (ActorLost, TimeoutError):
            return False

    def start(self) -> None:
        log.info("Starting another %s server in a Ray actor.", self._backend.kind.name)
        self.stop()
        self._actor = Actor(ServerHost, self._num_gpus)
        self._send_start()

    def wait_until_ready(self) -> None:
        self._wait_for(self._started)
        self._wait_for(self._actor.call("wait_until_ready"))

    def stop(self) -> None:
        """Kills the server, and gives the actor's resources back."""
        with contextlib.suppress(ActorLost, TimeoutError):
            self._actor.call("stop").result(ANSWER_SECONDS)
        self._actor.kill()

    async def request(self, route: str, body: Any, admin: bool, timeout: float, parse: bool) -> Any:
        """Has the actor send a request to its server."""
        if not self._started.done() or self._started.exception():
            raise ActorLost("it has not started")
        return await self._actor.call_async("request", route, body, admin, timeout, parse)

    def _send_start(self) -> None:
        self._started = self._actor.call(
            "start", self._backend, self._flags, self._scratch, self._log_path, Path.cwd(), portable_variables()
        )

    def _wait_for(self, call: Future[Any]) -> Any:
        name = self._backend.kind.name
        timeout = self._backend.settings.timeout
        try:
            return call.result(timeout + ANSWER_SECONDS)
        except ActorLost as error:
            raise ServerUnreachable(f"the Ray actor of the {name} server was lost: {error}") from None
        except TimeoutError:
            raise RunError(
                f"in {timeout:g} seconds, Ray found no node with a CPU and {self._num_gpus} GPUs free "
                f"for the {name} server"
            ) from None


class ActorClient(HttpClient):
    """Sends each request through the server's actor. Its `url` only names the server: nothing listens there."""

    def __init__(self, url: str, backend: Backend, process: ActorProcess) -> None:
        super().__init__(url, backend.kind, backend.settings.timeout, backend.settings.retries)
        self._process = process

    async def request_events(self, route: str, body: Any, on_event: Callable[[Any], None]) -> None:
        """An actor's call has one result, so the whole reply is one event."""
        on_event(await self.request_async(route, body | {"stream": False}))

    async def _request(self, route: str, body: Any, admin: bool, timeout: float | None, parse: bool) -> Any:
        timeout = timeout or self._timeout
        try:
            async with asyncio.timeout(timeout + ANSWER_SECONDS):
                return await self._process.request(route, body, admin, timeout, parse)
        except ActorLost:
            raise ServerUnreachable(f"cannot reach the Ray actor of {self.description}") from None
        except TimeoutError:
            raise ServerTimeout(f"the Ray actor of {self.description} did not answer {route}") from None
