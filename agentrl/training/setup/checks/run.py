"""All checks of a run, in the order in which it needs their subjects. This module imports torch."""

import shutil
import sysconfig
from collections.abc import Iterator

import torch

from agentrl.chat.loading import check_model_path, load_config, load_limits, load_tokenizer
from agentrl.chat.template import Chat
from agentrl.config.config import Config
from agentrl.errors import InputError
from agentrl.model import support
from agentrl.model.loading import choose_device
from agentrl.rollout.rewards.model import check_reward_model
from agentrl.tools.sandbox.box import open_sandbox
from agentrl.training.setup.checks.memory import check_memory
from agentrl.training.setup.checks.packages import check_packages, missing_python_headers
from agentrl.training.setup.checks.ray import check_ray
from agentrl.training.setup.checks.result import Check, attempt, pip_install
from agentrl.training.setup.env_classes import load_environment
from agentrl.training.setup.teacher import check_teacher
from agentrl.training.setup.toolbox import PYTHON_TOOL


def cheap_checks(config: Config, uses_servers: bool) -> Iterator[Check]:
    """The checks that a run makes before it loads any weights. They read only configs."""
    yield from check_packages(config)
    device = _check_device(config)
    yield device
    compiles = config.compute.flex_attention or config.compute.compile
    if compiles and device.status != "fail" and choose_device(config.compute)[0].type == "cuda":
        yield from missing_python_headers(sysconfig.get_path("include", "posix_prefix"), "The trainer")
    if uses_servers and device.status != "fail":
        from agentrl.training.setup.checks.server import check_server  # which needs aiohttp

        yield from check_server(config, choose_device(config.compute)[0])
    yield attempt("model", lambda: _describe_model(config))
    if config.reward.model:
        yield attempt("reward model", lambda: _describe_reward_model(config))


def all_checks(config: Config) -> list[Check]:
    """Also the template, the teacher, the memory and the sandbox. Those that build on one that failed are left out."""
    checks = list(cheap_checks(config, uses_servers=config.engine != "local"))
    checks += check_ray(config.parallel)
    failed = {check.name for check in checks if check.status == "fail"}
    if "model" not in failed:
        checks.append(attempt("template", lambda: _describe_template(config)))
    if "model" not in failed and config.teacher.is_wanted:
        checks.append(attempt("teacher", lambda: check_teacher(config)))
        if checks[-1].status == "fail":
            failed.add("teacher")
    if not failed & {"model", "device", "teacher"}:
        model_config = load_config(config.model, config.trust_remote_code)
        checks.append(check_memory(config, model_config, *choose_device(config.compute)))
    checks.append(attempt("sandbox", lambda: _describe_sandbox(config)))
    return checks


def _check_device(config: Config) -> Check:
    fix = None
    if not torch.cuda.is_available() and shutil.which("nvidia-smi"):
        if torch.version.cuda:
            fix = f"install an NVIDIA driver for CUDA {torch.version.cuda}, and check CUDA_VISIBLE_DEVICES"
        else:
            fix = pip_install("--force-reinstall", f"torch=={torch.__version__.partition('+')[0]}")

    try:
        device, dtype = choose_device(config.compute)
    except InputError as error:
        return Check("device", "fail", str(error), fix or "--compute.device auto")
    if fix and config.compute.device == "auto":
        return Check("device", "warn", "This machine has nvidia-smi, but torch sees no GPU: using the CPU.", fix)

    name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
    if dtype == torch.float16 and config.parallel.mode == "fsdp":
        return Check("device", "fail", "compute.precision: FSDP needs fp32 or bf16.", "--compute.precision fp32")
    return Check("device", "ok", f"{name}, in {str(dtype).removeprefix('torch.')}")


def _describe_model(config: Config) -> str:
    check_model_path(config.model)
    model_config = load_config(config.model, config.trust_remote_code)
    support.check_trainable(config.model, model_config)
    part = ", of which the text model is trained" if support.trains_as_text_model(model_config) else ""
    return f"{config.model} is a {model_config.model_type} model{part}"


def _describe_reward_model(config: Config) -> str:
    name = str(config.reward.model)
    check_reward_model(name, config.reward.trust_remote_code)
    return name


def _describe_template(config: Config) -> str:
    stop_ids, _ = load_limits(config.model, config.trust_remote_code)
    chat = Chat(load_tokenizer(config.model, config.trust_remote_code), config.template, stop_ids)
    return f"it writes calls in the {chat.dialect.name} syntax"


def _describe_sandbox(config: Config) -> str:
    uses_named_tools = any(load_environment(source.env).uses for source in config.sources().values())
    if not uses_named_tools and PYTHON_TOOL not in config.tools:
        return "not needed"
    return f"{config.sandbox.backend}, with {open_sandbox(config.sandbox).python}"
