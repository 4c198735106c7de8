"""An object in a process of its own, on whichever node of the Ray cluster has room for it."""

import asyncio
from concurrent.futures import Future
from typing import Any

import ray

from agentrl.model.distributed.ray.cluster import reason_of

MAX_CALLS_AT_ONCE = 100_000  # the caller has its own limit. With Ray's, a health check could wait behind replies.


class ActorLost(Exception):
    """The actor's process or its node has died."""


class Actor:
    """An instance of a class with asynchronous methods. It holds one CPU and its GPUs, and ends with this process."""

    def __init__(self, kind: type, num_gpus: int) -> None:
        options = {"num_cpus": 1, "num_gpus": num_gpus, "max_concurrency": MAX_CALLS_AT_ONCE}
        self._handle = ray.remote(kind).options(**options).remote()

    def call(self, method: str, *args: Any) -> Future[Any]:
        """Starts a call, which waits until the actor is placed. It raises what the method does, or `ActorLost`."""
        return _outcome_of(getattr(self._handle, method).remote(*args))

    async def call_async(self, method: str, *args: Any) -> Any:
        """Like `call`. Cancelling it cancels the method too."""
        reference = getattr(self._handle, method).remote(*args)
        try:
            return await asyncio.wrap_future(_outcome_of(reference))
        except asyncio.CancelledError:
            ray.cancel(reference)
            raise

    def kill(self) -> None:
        ray.kill(self._handle)


def node_address() -> str:
    """The IP address by which the cluster knows the node of this process."""
    return ray.util.get_node_ip_address()


def _outcome_of(reference: Any) -> Future[Any]:
    """A future without Ray's wrapping of errors, which puts a traceback in their message."""
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()  # so that it can't be cancelled while Ray's thread sets it

    def settle(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            outcome.set_result(done.result())
        elif isinstance(error, ray.exceptions.RayTaskError):
            outcome.set_exception(error.cause)
        else:
            outcome.set_exception(ActorLost(reason_of(error)))

    reference.future().add_done_callback(settle)
    return outcome
