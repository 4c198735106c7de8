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
ABSENT = {"triton", "sgl_kernel", "torchvision", "compressed_tensors", "gguf", "IPython", "soundfile", "jsonschema"}


class Stub(type):
    """Stands for any name in an absent package: usable while importing, an error at run time."""

    __version__ = "0"

    def __getattr__(cls, name: str) -> "Stub":
        if name.startswith("__"):
            raise AttributeError(name)
        return Stub(name, (), {})

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if sys._getframe(1).f_code.co_flags & inspect.CO_OPTIMIZED:  # called inside a function
            raise RuntimeError(f"{cls.__name__} is not available on this CPU")
        return args[0] if len(args) == 1 and callable(args[0]) else cls


def adapt_to_cpu() -> None:
    os.environ.update(SGLANG_USE_CPU_ENGINE="1", TORCHDYNAMO_DISABLE="1")
    real_import = builtins.__import__

    def stubbed(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # Only SGLang sees the stubs. torch and transformers still find these packages missing.
        from_sglang = (globals or {}).get("__name__", "").startswith("sglang.")
        if from_sglang and not level and name.split(".")[0] in ABSENT and name != "triton.knobs":
            return Stub(name, (), {})
        return real_import(name, globals, locals, fromlist, level)

    builtins.__import__ = stubbed

    import torch

    def unpinned(make: Any, *args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return make(*args, **kwargs)  # pinned memory needs a GPU

    for name in ("tensor", "zeros", "empty"):
        setattr(torch, name, functools.partial(unpinned, getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self, *args: self  # type: ignore[method-assign]


def end_with_parent() -> None:
    while os.read(0, 1):
        pass
    os.killpg(0, signal.SIGKILL)


def main() -> None:
    flags = sys.argv[1:]
    if key := os.environ.pop("AGENTRL_SERVER_KEY", None):  # agentrl started us; a key in argv would show in ps
        flags += ["--api-key", key]
        threading.Thread(target=end_with_parent, daemon=True).start()
    # The workers meet through a file, since torch's TCP store would listen on every interface.
    scratch = os.environ.get("AGENTRL_SERVER_SCRATCH") or tempfile.mkdtemp()
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/store"
    os.environ.update(SGLANG_HOST_IP="127.0.0.1", HOST_IP="127.0.0.1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

    from sglang.launch_server import kill_process_tree, load_plugins, prepare_server_args, run_server

    load_plugins()
    try:
        run_server(prepare_server_args(flags))
    finally:
        kill_process_tree(os.getpid(), include_parent=False)


if "--device cpu" in " ".join(sys.argv).replace("=", " "):
    adapt_to_cpu()  # at module level, so that spawned workers repeat it
if __name__ == "__main__":
    main()
