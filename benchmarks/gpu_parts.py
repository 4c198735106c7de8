"""What `make gpu` runs: the CUDA tests, benchmarks of the update and of decoding, and whole training steps.

It writes their figures. It runs from a bare checkout, in the host's own Python, and installs nothing. Each part has a
process of its own.
"""

import argparse
import importlib.util
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CARRIED_PYTEST = ROOT / ".venv-pytest"  # from `make gpu-pytest`, for a host that has none
PART_SECONDS = 570
PARTS = ("tests", "update", "decode", "steps")
CUDA_TESTS = (
    "tests/unit/model/test_flex.py",
    "tests/unit/model/test_policy.py",
    "tests/unit/model/test_tensor_cores.py",
    "tests/unit/algorithms/test_optimizer.py",
    "tests/unit/engines/test_graphs.py",
    "tests/unit/engines/test_local_engine.py",
    "tests/integration/model/test_todays_models.py",
)
DESCRIBE_MACHINE = """
import json, torch, transformers
gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
print(json.dumps({"gpu": gpu, "torch": torch.__version__, "transformers": transformers.__version__}))
"""


def run_python(arguments: list[str]) -> dict[str, Any]:
    """Runs Python in the checkout. Returns its exit status and time, and the lines of JSON that it printed."""
    paths = [str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    if not importlib.util.find_spec("pytest"):
        paths.append(str(CARRIED_PYTEST))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}

    began = time.monotonic()
    status: int | str
    try:
        process = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=environment, stdout=subprocess.PIPE, timeout=PART_SECONDS
        )
        status = process.returncode
        output = process.stdout
    except subprocess.TimeoutExpired as timeout:
        status = "timed out"
        output = timeout.stdout or b""

    lines = output.decode(errors="replace").splitlines()
    print(*lines, sep="\n", flush=True)
    figures = [json.loads(line) for line in lines if line.startswith('{"')]
    return {"status": status, "seconds": time.monotonic() - began, "figures": figures, "last_line": lines[-1:]}


def run_part(part: str, tiny: bool) -> dict[str, Any]:
    if part != "tests":
        script = "benchmarks/gpu.py" if part == "update" else f"benchmarks/gpu_{part}.py"
        return run_python([script, "--tiny"] if tiny else [script])
    if not importlib.util.find_spec("pytest") and not CARRIED_PYTEST.is_dir():
        return {"status": f"no pytest. Run make gpu-pytest where there is a network, and bring {CARRIED_PYTEST.name}."}
    return run_python(["-m", "pytest", "-q", "-k", "cuda or half_precision", *CUDA_TESTS])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs"), help="the folder for gpu.json")
    parser.add_argument("--tiny", action="store_true", help="check the scripts on a CPU")
    options = parser.parse_args()

    machine = run_python(["-c", DESCRIBE_MACHINE])
    if machine["status"]:
        sys.exit(f"{sys.executable} needs torch, transformers and peft. Name another as PYTHON=.")
    if not machine["figures"][0]["gpu"] and not options.tiny:
        sys.exit("There is no GPU. To check the scripts on a CPU, pass TINY=1.")

    # The file keeps the parts of earlier calls, each with the machine that it ran on.
    file = options.out / "gpu.json"
    file.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(file.read_text()) if file.exists() else {}
    failures = []
    for part in options.part or PARTS:
        results[part] = run_part(part, options.tiny) | machine["figures"][0] | {"tiny": options.tiny}
        file.write_text(json.dumps(results, indent=2) + "\n")
        if results[part]["status"]:
            failures.append(f"{part} failed: {results[part]['status']}")

    print(f"The figures are in {file}.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
