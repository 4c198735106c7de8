"""Runs a job's ranks on Ray, shows their output here, and passes a signal on to them."""

import logging
import sys
import time
from concurrent.futures import Future
from typing import Any

import ray

from agentrl.errors import RankLost, RunError
from agentrl.model.distributed import interrupts
from agentrl.model.distributed.ray.cluster import on_node, reason_of
from agentrl.model.distributed.ray.job import Job
from agentrl.model.distributed.ray.relay import POLL_SECONDS, Line, Progress, Relay, cause_of_failure

log = logging.getLogger(__name__)


def run_ranks(job: Job, workers: int, use_gpu: bool, restarts: int) -> None:
    """Returns once the ranks have ended well. Otherwise it raises what a run in this process would."""
    here = on_node(ray.get_runtime_context().get_node_id())  # so that losing another node does not end these two
    relay: Any = ray.remote(Relay).options(**here).remote()
    try:
        relay.submit.remote(job).future().result()
        # As a task, since Ray Train would take over Ctrl-C here, and end the workers before they have saved.
        training = ray.remote(_run_workers).options(max_retries=0, **here).remote(relay, workers, use_gpu, restarts)
        with interrupts.held():
            _follow(relay, training.future(), restarts)
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray failed: {reason_of(error)}\nTo go on, add --resume.") from None


def _run_workers(relay: Any, count: int, use_gpu: bool, restarts: int) -> str | None:
    from agentrl.model.distributed.ray.worker import run_workers  # Ray Train takes seconds to import

    return run_workers(relay, count, use_gpu, restarts)


def _follow(relay: Any, training: Future[str | None], restarts: int) -> None:
    """Shows the ranks' output until they have ended, and raises their error."""
    restarts_told = 0
    while True:
        is_over = training.done()  # asked first, so that the last lines are not missed
        is_stopping = bool(interrupts.requested())
        # Not ray.get, which would turn the exception of a second signal into one of its own.
        progress: Progress = relay.progress.remote(is_stopping).future().result()
        for line in progress.lines:
            _show(line)
        if is_over or (is_stopping and not progress.has_running_ranks):
            break
        if progress.restarts > restarts_told:
            restarts_told = progress.restarts
            log.warning("A worker was lost. Going on from the last checkpoint (restart %d).", restarts_told)
        time.sleep(POLL_SECONDS)

    error = cause_of_failure(progress.exits)
    if is_stopping and (error is None or isinstance(error, RankLost)):
        return
    loss = training.result() if is_over else None
    if loss:
        raise RunError(f"{loss}, and no restart is left (parallel.restarts is {restarts}). To go on, add --resume.")
    if error:
        raise error


def _show(line: Line) -> None:
    if line.text == interrupts.STOPPING_NOTICE and interrupts.requested():
        return  # this process has said so already
    stream = sys.stdout if line.stream == "stdout" else sys.stderr
    prefix = f"rank {line.rank}: " if line.rank else ""
    print(prefix + line.text.removesuffix("\n"), file=stream, flush=True)
