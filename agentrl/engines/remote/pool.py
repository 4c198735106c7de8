"""The servers of a run: which of them hold the current weights, and bringing back those that don't."""

import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from agentrl.engines.remote.identity import ModelIdentity
from agentrl.engines.remote.protocol import WeightTransfer
from agentrl.engines.remote.retries import ServerUnreachable, TransientError, backoff_seconds
from agentrl.engines.remote.server import RemoteServer, StartedServer
from agentrl.errors import RunError

log = logging.getLogger(__name__)


class ServerPool:
    """Routes requests to servers, and keeps the servers' weights current.

    A server that fails is marked as lost, and the others take its work. It may rejoin at the next weight update, or
    at once if none is left. `patience` is how many seconds to wait for one then.

    The methods block the event loop, so no request is sent while one of them runs.
    """

    def __init__(
        self, servers: Sequence[RemoteServer], identity: ModelIdentity, transfer: WeightTransfer, patience: float
    ) -> None:
        self.servers = servers
        self.identity = identity
        self.transfer = transfer
        self._patience = patience
        self._final_failure = ""  # why the pool gave up waiting for a server, once it has

    def live_servers(self) -> list[RemoteServer]:
        """Those that hold the current weights."""
        return [server for server in self.servers if server.is_up]

    def server_for(self, group: int) -> RemoteServer:
        """The server for a group of rollouts. A group keeps to one, which has its prompt in the prefix cache."""
        if not self.live_servers():
            self._wait_for_any_server()

        round_number, index = divmod(group, len(self.servers))
        if self.servers[index].is_up:
            return self.servers[index]

        # A lost server's groups are spread over the others.
        live = self.live_servers()
        return live[round_number % len(live)]

    def mark_lost(self, server: RemoteServer, reason: Exception) -> None:
        """Sends the server no more requests until it has rejoined."""
        if server.is_up and len(self.servers) > 1:
            log.warning("%s. Its work goes to the other servers until it is back.", reason)
        server.is_up = False

    def deliver_weights(self, require_all: bool = False) -> None:
        """Sends the staged weights to every server. Lost ones rejoin if they can.

        A server that is down is marked as lost, unless `require_all` makes that an error.
        """
        update = functools.partial(self._update_server, required=require_all)
        num_threads = len(self.servers) if self.transfer.is_concurrent else 1
        with ThreadPoolExecutor(num_threads) as executor:
            list(executor.map(update, self.servers))  # reading the results raises their errors

    def drop_cancelled_requests(self, request_id_prefix: str) -> None:
        """A server that still works on one can't empty its cache. No other request of the run may be in flight."""
        for server in self.live_servers():
            if server.has_cancelled_requests:
                server.has_cancelled_requests = False
                with contextlib.suppress(RunError):  # the call that follows deals with a server that fails
                    server.api.abort_all(request_id_prefix)
                    server.api.wait_until_idle()

    def release_memory(self) -> None:
        """Puts the servers to sleep until the next `deliver_weights`."""
        for server in self.live_servers():
            if server.is_asleep:
                continue
            try:
                # Base weights can go only if the next delivery replaces them.
                server.api.sleep(include_weights=self.transfer.replaces_base)
                server.is_asleep = True
            except TransientError as error:
                self.mark_lost(server, error)

    def close(self, request_id_prefix: str) -> None:
        """Clears this run's requests and leftovers from the servers that outlive it."""
        for server in self.live_servers():
            if server.process or not self.transfer.label:
                continue  # it ends with the run, or was never sent anything
            with contextlib.suppress(RunError):
                server.api.abort_all(request_id_prefix)
                self.transfer.detach(server.api.client)
        self.transfer.close()

    def _update_server(self, server: RemoteServer, required: bool) -> None:
        try:
            if server.is_up:
                self._load_weights(server)
            else:
                self._rejoin(server, wait_for_startup=False)
        except RunError as error:
            refused_weights = server.is_up and not isinstance(error, TransientError)
            if required or refused_weights:
                raise
            self.mark_lost(server, error)

    def _load_weights(self, server: RemoteServer) -> None:
        if server.is_asleep:
            server.is_asleep = False  # even if the call fails, since waking a server twice can kill it
            server.api.wake_up(include_weights=self.transfer.replaces_base)
        if self.transfer.replaces_base:
            server.api.wait_until_idle()  # it can't empty its cache until then, and may be busy just after a reply
        self.transfer.deliver(server.api.client)

    def _rejoin(self, server: RemoteServer, wait_for_startup: bool) -> None:
        """Brings a lost server back with the current weights, or raises `RunError`."""
        if server.process:
            if not _is_alive(server.process, wait_for_startup):
                server.process.start()
                server.is_asleep = False
            if wait_for_startup:
                server.process.wait_until_ready()

        client = server.api.client
        if not server.api.is_ready():
            raise ServerUnreachable(f"cannot reach {client.description}")
        self.transfer.detach(client)
        if not server.is_asleep:  # one that sleeps can't score the probe
            self.identity.check(server.api, self.transfer.replaces_base)
        self._load_weights(server)

        log.warning("The server at %s was lost, restarted or given other weights. It has ours again.", client.url)
        server.is_up = True
        server.times_rejoined += 1

    def _wait_for_any_server(self) -> None:
        """Returns once a server has rejoined. A failure is remembered, or every episode would wait as long again."""
        deadline = time.monotonic() + self._patience
        has_warned = False
        while not self._final_failure:
            errors = []
            for server in self.servers:
                try:
                    self._rejoin(server, wait_for_startup=True)
                    return
                except RunError as error:
                    errors.append(error)

            may_recover = any(isinstance(error, TransientError) for error in errors)
            if not may_recover or time.monotonic() >= deadline:
                self._final_failure = str(errors[0])
            elif not has_warned:
                log.warning("%s. Waiting up to %g seconds for it.", errors[0], self._patience)
                has_warned = True
            time.sleep(backoff_seconds(1))
        raise RunError(self._final_failure)


def _is_alive(process: StartedServer, wait: bool) -> bool:
    """A server that was just killed refuses connections a moment before it has exited. Only a `wait` tells."""
    if wait and process.is_running():
        try:
            process.wait_until_ready()
        except RunError:
            if process.is_running():
                raise
    return process.is_running()
