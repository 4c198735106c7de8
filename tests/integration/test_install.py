"""Installs from a wheel and from git."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.helpers.files import ROOT, read_lines


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_install_trains_outside_the_checkout(tiny, tmp_path, way):
    def run(*command, cwd=tmp_path):
        result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    source, venv = tmp_path / "source", tmp_path / "venv"
    leftovers = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")

    def ignored(folder, names):
        return leftovers(folder, names) | ({"runs"} if Path(folder) == ROOT else set())

    shutil.copytree(ROOT, source, ignore=ignored)
    if way == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", source)
        [target] = tmp_path.glob("*.whl")
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *step.split(), cwd=source)
        target = f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "pip", "--python", venv / "bin/python", "install", "--no-deps", target)
    shutil.rmtree(source)

    [site] = venv.glob("lib/*/site-packages")
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"agentrl"}
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # the dependencies, but not our editable install
    assert Path(run(venv / "bin/python", "-c", "import agentrl; print(agentrl.__file__)").strip()).is_relative_to(site)
    assert (site / "agentrl/engines/sglang/install_cpu.sh").is_file()
    flags = "--config default --env tools --steps 1 --batch 2 --group 2 --warm_start.steps 1 --eval.limit 2 --out run"
    run(venv / "bin/agentrl", "train", "--model", tiny(), *flags.split())
    assert [line["phase"] for line in read_lines(tmp_path / "run/metrics.jsonl")] == [
        "warm_start",
        "eval",
        "train",
        "eval",
    ]


def test_the_gpu_install_resolves_from_metadata_to_one_nccl_version():
    command = [sys.executable, ROOT / "scripts/check_installs.py", "--gpu"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "ok    nvidia-nccl-cu13" in result.stdout
