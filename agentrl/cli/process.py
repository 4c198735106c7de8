"""Process-wide settings. They belong to the command, so that importing agentrl changes none of them."""

import contextlib
import ctypes
import io
import os
import sys

from agentrl.model.distributed import interrupts

# Parameters of glibc's mallopt, from malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
INT_MAX = 2**31 - 1

# By default, oneDNN keeps kernels for 1,024 shapes, of up to 0.5 MB each. A pass has about 100, most in attention.
KERNEL_CACHE_SHAPES = 192


def prepare_process() -> None:
    """Sets up output, signals and memory. Call it before torch and transformers are imported."""
    _quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # JSON is UTF-8, whatever the locale
    interrupts.install()
    _tune_memory()


def _quiet_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def _tune_memory() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then takes huge pages for large tensors
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(KERNEL_CACHE_SHAPES))
    os.environ.setdefault("LRU_CACHE_CAPACITY", str(KERNEL_CACHE_SHAPES))

    # glibc hands each large freed tensor back to the kernel, which must then zero it for the next. Keep the memory.
    with contextlib.suppress(OSError, AttributeError):  # the system has another C library
        libc = ctypes.CDLL("libc.so.6")
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, INT_MAX)
