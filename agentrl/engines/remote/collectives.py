"""Takes part in a collective operation that a request starts on a server."""

import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

from torch import Tensor

from agentrl.engines.remote.client import HttpClient
from agentrl.episode import Json
from agentrl.model.distributed.shards import buckets

T = TypeVar("T")


class WeightBucket(NamedTuple):
    """The tensors that one request announces, and what a server must know to receive them."""

    tensors: list[Tensor]
    names: list[str]
    dtypes: list[str]
    shapes: list[list[int]]


def weight_buckets(weights: Mapping[str, Tensor]) -> Iterator[WeightBucket]:
    all_names = list(weights)
    for indices in buckets(list(weights.values())):
        names = [all_names[index] for index in indices]
        tensors = [weights[name] for name in names]
        dtypes = [str(tensor.dtype).removeprefix("torch.") for tensor in tensors]
        yield WeightBucket(tensors, names, dtypes, [list(tensor.shape) for tensor in tensors])


def request_during(collective: Callable[[], T], client: HttpClient, route: str, body: Json) -> T:
    """Runs our side of a collective operation in a thread, while a request asks the server for its side.

    The server answers only once both sides are done. If it refuses, our side is left waiting in its thread.
    """
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(collective())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()  # an executor's thread would hold up the exit
    client.request(route, body, admin=True)
    return outcome.result()
