"""Turns an exported model into a GGUF file, with llama.cpp's own converter."""

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from agentrl.errors import InputError, RunError
from agentrl.system.files.atomic import atomic
from agentrl.system.secrets import child_environment

CONVERTER = "convert_hf_to_gguf.py"
_OUTPUT_TYPES = {"fp32": "f32", "bf16": "bf16", "fp16": "f16"}
_QUOTED_LINES = 6  # of the output of a converter that has failed


def find_converter(named: Path | None) -> Path:
    """The script that is named, or that in the folder that is named, or else the one on the PATH."""
    if named:
        converter = named / CONVERTER if named.is_dir() else named
        if not converter.is_file():
            raise InputError(f"--converter: there is no file {converter}")
    elif on_path := shutil.which(CONVERTER):
        converter = Path(on_path)
    else:
        raise InputError(
            f"--gguf needs llama.cpp's {CONVERTER}, which is not on the PATH. Pass --converter with a checkout of "
            "llama.cpp, or with .venv-llama.cpp/bin after make llama.cpp."
        )
    if not (converter.parent / "gguf-py").is_dir() and not importlib.util.find_spec("gguf"):
        raise InputError("llama.cpp's converter needs the gguf package. Run pip install gguf.")
    return converter


def write_gguf(model: Path, target: Path, precision: str, converter: Path) -> None:
    """`precision` is that of the model, so nothing more is rounded."""
    with atomic(target) as partial:
        if "{" in str(partial):
            raise InputError("--gguf: llama.cpp's converter takes no braces in a path")
        launcher = Path(__file__).with_name("gguf_converter.py")
        flags = [f"--outfile={partial}", f"--outtype={_OUTPUT_TYPES[precision]}", f"--model-name={target.stem}"]
        result = subprocess.run(
            [sys.executable, "-P", launcher, converter, model, *flags],
            env=child_environment(),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            check=False,
        )
        if result.returncode or not partial.is_file():
            last_lines = result.stdout.decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
            raise RunError("\n".join([f"llama.cpp's converter failed, with status {result.returncode}:", *last_lines]))
