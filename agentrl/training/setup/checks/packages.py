"""The trainer's packages. These checks do not import them."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from agentrl.config.config import Config
from agentrl.system.packages import NOT_INSTALLED, package_version
from agentrl.training.setup.checks.result import Check, pip_install

SUPPORTED = {"torch": ">=2.11,<2.15", "transformers": ">=5.17,<5.28", "peft": ">=0.20,<0.23"}  # as in pyproject.toml


def check_packages(config: Config) -> Iterator[Check]:
    for name, versions in SUPPORTED.items():
        version = package_version(name)
        if version == NOT_INSTALLED:
            yield Check(name, "fail", f"{name} is not installed.", pip_install(name + versions))
        elif SpecifierSet(versions).contains(version, prereleases=True):
            yield Check(name, "ok", version)
        else:
            yield Check(name, "warn", f"{name} {version} is outside {versions}.", pip_install(name + versions))

    if config.lora.quantize:
        if importlib.util.find_spec("bitsandbytes"):
            yield Check("bitsandbytes", "ok", package_version("bitsandbytes"))
        else:
            yield Check("bitsandbytes", "fail", "lora.quantize needs bitsandbytes.", pip_install("bitsandbytes"))


def missing_python_headers(include_folder: str, user: str) -> Iterator[Check]:
    """Triton compiles a Python module for each GPU kernel of `user`."""
    if not Path(include_folder, "Python.h").is_file():
        detail = f"{user} needs Python.h to compile its GPU kernels, and {include_folder} has none."
        yield Check("Python.h", "warn", detail, f"apt install {Path(include_folder).name}-dev")
