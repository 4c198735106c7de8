"""Does a run's work for a caller in Python, in a thread of its own, and leaves the process as it was.

So the caller may have an event loop, may be any thread, and keeps its signal handlers.
"""

import asyncio
import contextlib
import contextvars
import ctypes
import logging
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Generic, TypeVar

import numpy as np
import tqdm

from agentrl.errors import InputError, Interrupted
from agentrl.model.distributed import interrupts
from agentrl.runs.monitor.log_handler import StderrLog
from agentrl.system.cleanup import cleaning_up
from agentrl.system.files.modules import forgetting_loaded_files
from agentrl.system.memory import return_freed_memory
from agentrl.system.variables import with_variables

log = logging.getLogger(__name__)

T = TypeVar("T")

POLL_SECONDS = 0.1  # on Windows, a wait without a limit can't be interrupted
QUIET_VARIABLES = {
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",  # or that SDK uploads every episode of an agent
}

_turn = threading.Lock()  # runs seed the global generators, so they take turns
_is_inside_a_run = contextvars.ContextVar("is_inside_a_run", default=False)


def call(work: Callable[[], T]) -> T:
    """The work's result. After an interrupt, it waits until the work has stopped and saved, and then raises that."""
    with _sigterm_as_interrupt():
        job = _Job(work)
        while not job.outcome.done():
            try:
                wait([job.outcome], POLL_SECONDS)
            except (KeyboardInterrupt, SystemExit) as interrupt:
                job.stop(interrupt)
    return job.result()


async def call_async(work: Callable[[], T]) -> T:
    """`call`, without blocking the event loop. A cancellation is an interrupt."""
    job = _Job(work)
    while not job.outcome.done():
        try:
            await asyncio.sleep(POLL_SECONDS)
        except asyncio.CancelledError as cancellation:
            job.stop(cancellation)
    return job.result()


class _Job(Generic[T]):
    def __init__(self, work: Callable[[], T]) -> None:
        if _is_inside_a_run.get():
            raise InputError("a tool, a reward or an agent can't start a run or an evaluation within its own")
        self.outcome: Future[T] = Future()
        self._request = interrupts.StopRequest()
        self._interrupts: list[BaseException] = []
        # With the caller's context, output goes to the caller's cell of a notebook.
        run = contextvars.copy_context().run
        self._thread = threading.Thread(target=run, args=(self._do, work), name="agentrl-run", daemon=True)
        self._thread.start()

    def stop(self, interrupt: BaseException) -> None:
        """The first time it asks, the second it breaks in, and the third it leaves the work behind."""
        self._interrupts.append(interrupt)
        if len(self._interrupts) == 1:
            self._request.make(signal.SIGINT)
            log.info("Stopping. To stop without saving, interrupt again.")
        elif len(self._interrupts) == 2:
            thread_id = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Interrupted))
        else:
            raise interrupt

    def result(self) -> T:
        self._thread.join()
        return_freed_memory()
        if self._interrupts:
            raise self._interrupts[0]
        return self.outcome.result()

    def _do(self, work: Callable[[], T]) -> None:
        try:
            _is_inside_a_run.set(True)
            interrupts.heed(self._request)
            with (
                self._taking_turns(),
                _showing_log(),
                _keeping_generators(),
                _without_bar_monitor(),
                with_variables(QUIET_VARIABLES),
                forgetting_loaded_files(),
                cleaning_up(),
            ):
                result = work()
            self.outcome.set_result(result)
        except BaseException as error:
            self.outcome.set_exception(error)

    @contextlib.contextmanager
    def _taking_turns(self) -> Iterator[None]:
        if _turn.locked():
            log.info("Waiting for the other run in this process to end.")
        while not _turn.acquire(timeout=POLL_SECONDS):
            if self._request.signal_number:
                raise Interrupted
        try:
            yield
        finally:
            _turn.release()


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """A scheduler sends it before it kills a job. Unless the caller deals with it, it would end the run unsaved."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Interrupted(128 + number)

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


@contextlib.contextmanager
def _showing_log() -> Iterator[None]:
    """On stderr, as the command does, unless the caller has set up logging."""
    logger = logging.getLogger("agentrl")
    asyncio_logger = logging.getLogger("asyncio")  # an interrupt silences it
    with contextlib.ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        undo.callback(setattr, asyncio_logger, "disabled", asyncio_logger.disabled)
        if not logger.hasHandlers():
            handler = StderrLog()
            logger.addHandler(handler)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logger.level or logging.INFO)
        yield


@contextlib.contextmanager
def _keeping_generators() -> Iterator[None]:
    """A run seeds the global random generators at each step. The caller's draws go on as if it had not."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        torch = sys.modules.get("torch")  # it is not imported here, or bad input would take seconds to be refused
        if torch:
            devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
            undo.enter_context(torch.random.fork_rng(devices))
        else:
            undo.callback(_unseed_torch)
        yield


def _unseed_torch() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].seed()


@contextlib.contextmanager
def _without_bar_monitor() -> Iterator[None]:
    """The libraries that load a model show tqdm's bars, the first of which would start a thread that never ends."""
    interval, tqdm.tqdm.monitor_interval = tqdm.tqdm.monitor_interval, 0
    try:
        yield
    finally:
        tqdm.tqdm.monitor_interval = interval
