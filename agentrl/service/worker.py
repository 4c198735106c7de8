"""The one thread that touches the model. It takes jobs in the order in which they came."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from agentrl.episode import Json
from agentrl.errors import InputError, brief

log = logging.getLogger(__name__)

GATHER_SECONDS = 0.05  # a client sends a batch's prompts one by one


class Refused(InputError):
    """With its HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(eq=False)
class Job:
    run: Callable[[Sequence[Any]], Sequence[Json]]  # from the items of the jobs that run together to their results
    item: Any = None
    size: int = 0  # in bytes, as it was sent
    company: str | None = None  # jobs with the same one run together, if their order can't matter
    width: int = 1  # its share of such a batch
    result: Future[Json] = field(default_factory=Future)


class Worker:
    def __init__(self, most_jobs: int, most_bytes: int, most_width: int) -> None:
        self._most_jobs, self._most_bytes, self._most_width = most_jobs, most_bytes, most_width
        self._jobs: list[Job] = []
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def submit(self, job: Job, always: bool = False) -> Future[Json]:
        with self._changed:
            size = sum(other.size for other in self._jobs) + job.size
            if not always and (len(self._jobs) >= self._most_jobs or size > self._most_bytes):
                raise Refused(429, "the queue is full. Send the request again later, or raise --limits.queue.")
            self._jobs.append(job)
            self._changed.notify()
        return job.result

    def _take(self) -> list[Job]:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs or self._closed)
            if self._closed:
                return []
            company = self._jobs[0].company
        if company:
            time.sleep(GATHER_SECONDS)
        with self._changed:
            taken, width = self._jobs[:1], self._jobs[0].width
            for job in self._jobs[1:] if company else ():
                if job.company == company and (width := width + job.width) <= self._most_width:
                    taken.append(job)
            self._jobs = [job for job in self._jobs if job not in taken]
        return taken

    def _work(self) -> None:
        while self._run(self._take()):
            pass

    def _run(self, jobs: Sequence[Job]) -> bool:
        try:
            results = jobs[0].run([job.item for job in jobs]) if jobs else []
        except InputError as error:
            results = [{"error": str(error), "category": "user"}] * len(jobs)
        except Exception as error:
            log.warning("A request failed: %s", brief(error))
            results = [{"error": brief(error), "category": "server"}] * len(jobs)
        for job, result in zip(jobs, results, strict=True):
            job.result.set_result(result)
        return bool(jobs)

    def close(self) -> None:
        """The job under way is finished, and the others are dropped."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()
