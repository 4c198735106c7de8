"""The peak memory of this process and its children."""

import contextlib
import ctypes
import gc
import threading
from typing import Self

import psutil

SAMPLE_SECONDS = 0.1


class MemoryMeter:
    """Within its block, it keeps in `peak` the most resident bytes that it has seen."""

    def __init__(self) -> None:
        self.peak = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _sample_until_stopped(self) -> None:
        own = psutil.Process()
        while True:
            resident = 0
            for process in [own, *own.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):  # it has just ended
                    resident += process.memory_info().rss
            self.peak = max(self.peak, resident)
            if self._stopped.wait(SAMPLE_SECONDS):
                return


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread's later use, which after a run is gigabytes."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError):  # the system has another C library
        ctypes.CDLL("libc.so.6").malloc_trim(0)
