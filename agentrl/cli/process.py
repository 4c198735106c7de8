"""Process-wide settings. They belong to the command, so that importing agentrl changes none of them."""

import contextlib
import ctypes
import io
import os
import sys
from pathlib import Path

from agentrl.model.distributed import interrupts

# Parameters of glibc's mallopt, from malloc.h.
M_MXFAST = 1
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4
M_ARENA_MAX = -8
INT_MAX = 2**31 - 1

# By default, oneDNN keeps kernels for 1,024 shapes, of up to 0.5 MB each. A pass has about 100, most in attention.
KERNEL_CACHE_SHAPES = 192

# glibc's per-thread cache keeps the slivers that it cuts off an aligned tensor. A freed tensor's place is then too
# small for the next of its size, and an update takes up to twice the memory.
NO_THREAD_CACHE = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}


def restart_without_thread_cache() -> None:
    """Starts the command again in this process, since glibc reads that setting only as a program starts.

    Another program that calls the command's code is left alone, as is a process with tunables of its user's.
    """
    program = sys.orig_argv[-len(sys.argv)] if len(sys.orig_argv) > len(sys.argv) else ""
    is_command = Path(program).name == "agentrl"
    if is_command and sys.platform == "linux" and "GLIBC_TUNABLES" not in os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | NO_THREAD_CACHE)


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
        libc.mallopt(M_MXFAST, 0)  # its fast bins would keep slivers too
        libc.mallopt(M_ARENA_MAX, 1)  # so that an update's thread can use what the sampler's has freed
