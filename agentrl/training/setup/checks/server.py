"""The inference servers: running ones, or the environment and the build tools of those that are to be started."""

import ctypes.util
import json
import os
import platform
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import Version

from agentrl.config.config import Config
from agentrl.engines.backends import backend_of
from agentrl.engines.remote.backend import Backend
from agentrl.engines.remote.connecting import server_urls
from agentrl.engines.remote.installs import find_python
from agentrl.engines.remote.launching import server_places
from agentrl.engines.remote.process import server_path
from agentrl.errors import InputError
from agentrl.system.packages import package_version
from agentrl.training.setup.checks.packages import missing_python_headers
from agentrl.training.setup.checks.ray import servers_are_actors
from agentrl.training.setup.checks.result import Check, attempt, pip_install

if TYPE_CHECKING:
    import torch

DEFAULT_CUDA_HOME = "/usr/local/cuda"
QUERY_SECONDS = 60
SGLANG_GLIBC = "2.34"

_DESCRIBE = """
import json, sysconfig
from importlib import metadata
versions = {(package.name or "").replace("_", "-"): package.version for package in metadata.distributions()}
print(json.dumps([versions, sysconfig.get_path("include", "posix_prefix")]))
"""


def check_server(config: Config, device: "torch.device") -> Iterator[Check]:
    backend = backend_of(config)
    on_cuda = device.type == "cuda"
    if backend.settings.weights == "broadcast" and not (on_cuda or backend.broadcasts_on_cpu):
        detail = f"{config.engine}.weights: {backend.kind.name} takes a broadcast only on CUDA. Use disk or adapter."
        yield Check("weights", "fail", detail)
    uses_nccl = on_cuda and backend.settings.weights == "broadcast"
    if backend.settings.url:
        yield attempt(config.engine, lambda: f"{', '.join(server_urls(backend))} answered")
        if uses_nccl:  # a server does not tell its torch, so its pin stands in
            yield _check_nccl(backend, backend.torch_version)
        return

    try:
        python = find_python(backend)
    except InputError as error:
        yield Check(config.engine, "fail", str(error))
        return
    try:
        listing = subprocess.run([python, "-P", "-c", _DESCRIBE], capture_output=True, timeout=QUERY_SECONDS)
        versions, include_folder = json.loads(listing.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        yield Check(config.engine, "fail", f"{config.engine}.python: {python} does not run as Python 3.11 or later.")
        return

    yield _check_environment(backend, python, versions, on_cuda)
    if uses_nccl and "torch" in versions:
        yield _check_nccl(backend, versions["torch"])
    if on_cuda:
        yield from _check_build_tools(backend, python)
        yield from missing_python_headers(include_folder, backend.kind.name)
    if on_cuda and config.engine == "sglang":
        yield from _missing_sglang_libraries()
    if on_cuda and not servers_are_actors(config):
        yield attempt("servers", lambda: f"{len(server_places(backend, device))} will be started")


def _check_environment(backend: Backend, python: str, versions: dict[str, str], on_cuda: bool) -> Check:
    engine, name = backend.kind.engine, backend.kind.name
    install = pip_install(f"{engine}=={backend.version}", python=python)
    if engine not in versions:
        return Check(engine, "fail", f"{engine}.python: {python} has no {name}.", install)
    lack = backend.lack(versions, on_cuda)
    if lack:
        fix = backend.install_commands()["GPU" if on_cuda else "CPU"]
        return Check(engine, "fail", f"The {name} of {python} {lack}.", fix)
    if versions[engine].partition("+")[0] != backend.version:
        return Check(engine, "warn", f"{name} {versions[engine]} is untried: we test {backend.version}.", install)

    found = ", ".join(f"{package} {versions.get(package)}" for package in (engine, "torch", "transformers"))
    return Check(engine, "ok", f"{found}, in {python}")


def _check_build_tools(backend: Backend, python: str) -> Iterator[Check]:
    """A server compiles kernels as it starts. Each tool is looked for where it looks."""
    path = server_path(python)
    cuda_home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc_path = os.pathsep.join([path, f"{DEFAULT_CUDA_HOME}/bin"])
    if cuda_home:
        nvcc_path = str(Path(cuda_home, "bin"))

    tools = [
        ("ninja", path, pip_install("ninja", python=python)),
        (os.environ.get("CXX", "c++"), path, "apt install g++"),
        ("nvcc", nvcc_path, "apt install cuda-toolkit-13-0, or set CUDA_HOME to a CUDA 13 toolkit"),
    ]
    for name, where, fix in tools:
        program = shutil.which(name, path=where)
        if program:
            yield Check(name, "ok", program)
        else:
            detail = f"{backend.kind.name} needs {name} to compile its kernels, and would not find it."
            yield Check(name, "fail", detail, fix)


def _missing_sglang_libraries() -> Iterator[Check]:
    """What its CUDA kernels link to. Only warnings, since its environment may bring its own."""
    library, version = platform.libc_ver()
    if library == "glibc" and Version(version) < Version(SGLANG_GLIBC):
        detail = f"SGLang's kernels need glibc {SGLANG_GLIBC}, and this system has {version}."
        yield Check("glibc", "warn", detail, "use Ubuntu 22.04 or later, or agentrl's Dockerfile")
    if not ctypes.util.find_library("numa"):
        yield Check("libnuma", "warn", "SGLang's kernels need libnuma, which was not found.", "apt install libnuma1")


def _check_nccl(backend: Backend, server_torch: str) -> Check:
    """Each torch brings its own NCCL."""
    ours, theirs = (version.partition("+")[0] for version in (package_version("torch"), server_torch))
    name = backend.kind.name
    if ours == theirs:
        return Check("nccl", "ok", f"that of torch {ours}, as in {name}")
    detail = f"A broadcast needs one NCCL version on both sides, but we have torch {ours} and {name} has {theirs}."
    return Check("nccl", "warn", detail, pip_install(f"torch=={theirs}"))
