"""Runs the unmodified SGLang server, with SGLang's own flags. With `--device cpu` it works on a plain AVX2 CPU.

This script runs in SGLang's environment, where agentrl need not be installed.
"""

import builtins
import functools
import inspect
import os
import signal
import sys
import tempfile
import threading
from typing import Any

# SGLang imports these at start-up. The CPU path never calls them, and several exist only for CUDA.
STUBBED_PACKAGES = {
    "triton",
    "sgl_kernel",
    "torchvision",
    "compressed_tensors",
    "gguf",
    "IPython",
    "soundfile",
}
STDIN = 0
THIS_PROCESS_GROUP = 0


class ImportStub(type):
    """Stands for any name in a stubbed package: usable while modules are imported, an error at run time.

    It is a metaclass, so that a stub can also serve as a base class.
    """

    __version__ = "0"

    def __getattr__(cls, name: str) -> "ImportStub":
        if name.startswith("__"):
            raise AttributeError(name)
        return ImportStub(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        caller_is_a_function = sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED
        if caller_is_a_function:
            raise RuntimeError(f"{cls.__name__} is not available on this CPU")

        used_as_decorator = len(args) == 1 and callable(args[0])
        return args[0] if used_as_decorator else cls


def is_stubbed(module: str) -> bool:
    """Whether SGLang gets a stub when it imports `module`."""
    if module == "triton.knobs":
        return False  # SGLang does without it if the import fails, but would call a stub
    return module.split(".")[0] in STUBBED_PACKAGES


def stub_missing_packages() -> None:
    """Gives SGLang stubs for `STUBBED_PACKAGES`. torch and transformers still find those packages missing."""
    real_import = builtins.__import__

    def import_or_stub(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        importer = (globals or {}).get("__name__", "")
        if importer.startswith("sglang.") and not level and is_stubbed(name):
            return ImportStub(name, (), {})
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = import_or_stub


def disable_pinned_memory() -> None:
    """Makes torch ignore requests for pinned memory, which needs a GPU."""
    import torch

    def create_unpinned(create: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return create(*args, **kwargs)

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, functools.partial(create_unpinned, getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self, *args: self  # type: ignore[method-assign]


def adapt_to_cpu() -> None:
    """Lets SGLang run without CUDA and without its compiled kernels."""
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")
    stub_missing_packages()
    disable_pinned_memory()


def keep_workers_on_loopback() -> None:
    """Keeps the sockets between SGLang's own processes off the network."""
    # The workers meet through a file, since torch's TCP store would listen on every interface.
    scratch = os.environ.get("AGENTRL_SERVER_SCRATCH") or tempfile.mkdtemp()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def exit_with_parent() -> None:
    """Kills the server and its workers once stdin closes, which it does however the parent ends."""
    while os.read(STDIN, 1):
        pass
    if sys.platform == "linux":  # as SGLang itself requires
        os.killpg(THIS_PROCESS_GROUP, signal.SIGKILL)


def main() -> None:
    """Runs the server until it is stopped."""
    flags = sys.argv[1:]

    # Set only if agentrl started us. It comes through the environment, since a key in argv would show in ps.
    key = os.environ.pop("AGENTRL_SERVER_KEY", None)
    if key:
        flags += ["--api-key", key]
        threading.Thread(target=exit_with_parent, daemon=True).start()
    keep_workers_on_loopback()

    from sglang.launch_server import kill_process_tree, load_plugins, prepare_server_args, run_server

    load_plugins()
    try:
        run_server(prepare_server_args(flags))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


# At module level, so that spawned workers repeat it.
if "--device cpu" in " ".join(sys.argv).replace("=", " "):
    adapt_to_cpu()

if __name__ == "__main__":
    main()
