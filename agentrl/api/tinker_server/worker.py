"""The one thread that touches the model. It takes work in the order in which it came."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from agentrl.api.tinker_server.errors import HttpError
from agentrl.episode import Json
from agentrl.errors import InputError, brief

log = logging.getLogger(__name__)

BATCH_WAIT_SECONDS = 0.05  # a client sends a batch's prompts one by one


@dataclass(eq=False)
class WorkItem:
    """The work of one request.

    Items with the same `batch_key` may run as one batch, ahead of others that came between them. So only work whose
    order can't matter has one.
    """

    run_batch: Callable[[Sequence[Any]], Sequence[Json]]  # from the payloads of a batch to a result for each
    payload: Any = None
    body_bytes: int = 0  # the size of the request, as it was sent
    batch_key: str | None = None
    num_samples: int = 1  # its share of a batch
    result: Future[Json] = field(default_factory=Future)


class ModelWorker:
    """A bounded queue of work, and the thread that runs it.

    Work that fails still gets a result: {"error": ..., "category": "user" or "server"}.
    """

    def __init__(self, max_items: int, max_bytes: int, max_batch_samples: int) -> None:
        self._max_items = max_items
        self._max_bytes = max_bytes
        self._max_batch_samples = max_batch_samples
        self._queue: list[WorkItem] = []
        self._closed = False
        self._changed = threading.Condition()  # guards _queue and _closed
        self._thread = threading.Thread(target=self._run_until_closed, daemon=True)
        self._thread.start()

    def submit(self, item: WorkItem, ignore_limits: bool = False) -> Future[Json]:
        """Queue an item, and return its future result. A full queue refuses it with 429."""
        with self._changed:
            if not ignore_limits and not self._has_room_for(item):
                message = "the queue is full. Send the request again later, or raise --limits.queue."
                raise HttpError(HTTPStatus.TOO_MANY_REQUESTS, message)
            item.result.set_running_or_notify_cancel()  # so that a client that stops waiting can't cancel it
            self._queue.append(item)
            self._changed.notify()
        return item.result

    def take_next(self, batch_key: str, samples_under_way: int) -> WorkItem | None:
        """For a batch that takes in more work as it runs: the oldest item, if it can join. The batch sets its result.

        No item is passed over, so that a steady flow of such work does not keep all else waiting.
        """
        with self._changed:
            if self._closed or not self._queue or self._queue[0].batch_key != batch_key:
                return None
            has_room = samples_under_way + self._queue[0].num_samples <= self._max_batch_samples
            return self._queue.pop(0) if has_room else None

    def close(self) -> None:
        """Finish the work that is under way, and drop the rest."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _has_room_for(self, item: WorkItem) -> bool:
        queued_bytes = sum(queued.body_bytes for queued in self._queue)
        return len(self._queue) < self._max_items and queued_bytes + item.body_bytes <= self._max_bytes

    def _run_until_closed(self) -> None:
        while self._wait_for_work():
            _run_batch(self._take_batch())  # no variable keeps the batch, and its adapter, alive through the wait

    def _wait_for_work(self) -> bool:
        """Returns False once the worker is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closed)
            return not self._closed

    def _take_batch(self) -> list[WorkItem]:
        """Remove the oldest item from the queue, with those that can run in one batch with it."""
        with self._changed:
            if not self._queue[0].batch_key:
                return [self._queue.pop(0)]

        time.sleep(BATCH_WAIT_SECONDS)
        with self._changed:
            first, *others = self._queue
            batch = [first]
            num_samples = first.num_samples
            for item in others:
                if item.batch_key != first.batch_key:
                    continue
                num_samples += item.num_samples
                if num_samples > self._max_batch_samples:
                    break
                batch.append(item)
            self._queue = [item for item in self._queue if item not in batch]
        return batch


def failure(error: Exception) -> Json:
    """The result of work that has raised."""
    if isinstance(error, InputError):
        return {"error": str(error), "category": "user"}
    log.warning("A request failed: %s", brief(error))
    return {"error": brief(error), "category": "server"}


def _run_batch(batch: Sequence[WorkItem]) -> None:
    try:
        results = batch[0].run_batch([item.payload for item in batch])
    except Exception as error:
        results = [failure(error)] * len(batch)

    for item, result in zip(batch, results, strict=True):
        if not item.result.done():  # work may hand over a result before its batch ends
            item.result.set_result(result)
