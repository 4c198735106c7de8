"""agentrl doctor, and the checks that a run makes before it loads any weights."""

import ctypes.util
import json
import platform
import shutil
import sysconfig
import tomllib
import venv

import pytest
import torch
import transformers

from agentrl.engines.sglang.backend import SglangBackend
from agentrl.training.setup.checks.packages import SUPPORTED
from tests.helpers.files import ROOT
from tests.helpers.runs import toy_flags


def doctor(cli, *flags):
    status, out, _ = cli("doctor", "--json", *flags)
    report = json.loads(out)
    assert status == (0 if report["ok"] else 1)
    return {check["name"]: check for check in report["checks"]}


def failures(checks):
    return {name for name, check in checks.items() if check["status"] == "fail"}


def add_program(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(mode=0o755)


def add_package(environment, name, version):
    [site] = environment.glob("lib/*/site-packages")
    info = site / f"{name}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.fixture
def gpu_machine(monkeypatch, tmp_path):
    """A machine that reports one GPU of 80 GiB, has no build tools, and has an empty environment, which is returned."""
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "is_bf16_supported": True}
    answers |= {"get_device_name": "A GPU", "mem_get_info": (79 * 2**30, 80 * 2**30), "empty_cache": None}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.delenv("CXX", raising=False)
    venv.create(tmp_path / "server", symlinks=True)
    return tmp_path / "server"


def test_a_run_that_can_start_passes_every_check(cli, tiny):
    status, out, _ = cli("doctor", "--model", tiny(), "--compute.device=cpu")
    assert status == 0
    names = [line.split()[1] for line in out.splitlines() if line.startswith("ok")]
    assert names == ["torch", "transformers", "peft", "device", "model", "template", "memory", "sandbox"]


def test_all_lacks_are_named_at_once(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    transformers.T5Config().save_pretrained(tmp_path)
    flags = ["--model", tmp_path, "--compute.device=cuda:99", "--tools=python", f"--reward.model={tmp_path}/none"]
    checks = doctor(cli, *flags)
    assert failures(checks) == {"device", "model", "reward model", "sandbox"}
    assert "apt install bubblewrap" in checks["sandbox"]["detail"]


def test_each_lack_of_a_gpu_server_is_named_until_it_is_mended(cli, tiny, gpu_machine, tmp_path):
    flags = ["--config=qwen3_gpu", "--model", tiny(), f"--sglang.python={gpu_machine}/bin/python"]
    checks = doctor(cli, *flags)
    assert failures(checks) == {"sglang", "ninja", "c++", "nvcc"}
    assert checks["ninja"]["fix"] == f"{gpu_machine}/bin/python -m pip install ninja"

    add_package(gpu_machine, "sglang", SglangBackend.version)
    for program in (gpu_machine / "bin/ninja", tmp_path / "bin/c++", tmp_path / "cuda/bin/nvcc"):
        add_program(program)
    checks = doctor(cli, *flags)
    assert failures(checks) == {"sglang"}
    assert "no CUDA kernels" in checks["sglang"]["detail"]

    add_package(gpu_machine, "sglang_kernel", "0.4.10")
    assert failures(doctor(cli, *flags)) == set()
    assert failures(doctor(cli, *flags, "--sglang.servers=2")) == {"servers"}


def test_what_the_kernels_need_of_the_system_is_named(cli, tiny, gpu_machine, tmp_path, monkeypatch):
    flags = ["--config=qwen3_gpu", "--model", tiny(), f"--sglang.python={gpu_machine}/bin/python"]
    get_path = sysconfig.get_path
    headers = str(tmp_path / "python3.12")
    monkeypatch.setattr(sysconfig, "get_path", lambda name, *a, **k: headers if name == "include" else get_path(name))
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None)

    checks = doctor(cli, *flags)
    assert [checks[name]["status"] for name in ("glibc", "libnuma")] == ["warn"] * 2
    assert doctor(cli, "--model", tiny())["Python.h"]["fix"] == "apt install python3.12-dev"

    add_program(tmp_path / "python3.12/Python.h")
    assert "Python.h" not in doctor(cli, "--model", tiny())


def test_a_server_to_be_started_with_another_torch_is_warned_of_before_a_broadcast(cli, tiny, gpu_machine):
    add_package(gpu_machine, "torch", "2.0.1+cu118")
    flags = ["--engine=vllm", "--model", tiny(), f"--vllm.python={gpu_machine}/bin/python"]
    assert "nccl" not in doctor(cli, *flags)
    assert doctor(cli, *flags, "--vllm.weights=broadcast")["nccl"]["fix"].endswith("torch==2.0.1")


def test_a_7b_model_fits_one_gpu_with_lora_but_not_without(cli, tiny, gpu_machine, tmp_path):
    shutil.copytree(tiny(), tmp_path / "7b")
    transformers.LlamaConfig().save_pretrained(tmp_path / "7b")

    assert (
        "6,738,415,616 parameters need at least 12.6 GiB" in doctor(cli, "--model", tmp_path / "7b")["memory"]["detail"]
    )
    memory = doctor(cli, "--model", tmp_path / "7b", "--lora.rank=0")["memory"]
    assert memory["status"] == "fail"
    assert "at least 100.4 GiB" in memory["detail"]


def test_train_makes_the_checks_before_it_loads_any_weights(cli, tiny, gpu_machine, tmp_path):
    add_package(gpu_machine, "sglang", SglangBackend.version)
    add_package(gpu_machine, "sglang_kernel", "0.4.10")
    flags = [*toy_flags(tmp_path, tiny()), "--engine=sglang", f"--sglang.python={gpu_machine}/bin/python"]

    # The reward model has no trained head, which would be the error if it were loaded.
    status, _, errors = cli(*flags, "--compute.device=cuda", f"--reward.model={tiny()}")
    assert status == 2
    assert "SGLang needs ninja" in errors
    assert "pip install ninja" in errors


def test_the_versions_that_it_asks_for_are_those_of_the_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {name + versions for name, versions in SUPPORTED.items()} <= set(project["dependencies"])
    assert project["optional-dependencies"]["sglang"] == [f"sglang=={SglangBackend.version}"]
    locked = (ROOT / "constraints-sglang.txt").read_text().splitlines()
    assert {f"sglang=={SglangBackend.version}", f"torch=={SglangBackend.torch_version}"} <= set(locked)
