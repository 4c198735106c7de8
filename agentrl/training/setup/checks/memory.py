"""Whether the weights of the policy and a teacher fit. Activations, a critic and a reward model come on top."""

import os
from typing import Any

import psutil
import torch
import transformers

from agentrl.chat.loading import load_config
from agentrl.config.config import Config
from agentrl.model import stock, support
from agentrl.training.setup.checks.ray import servers_are_actors
from agentrl.training.setup.checks.result import Check

GIB = 2**30
FP32_BYTES = 4
NF4_BYTES = 0.5
TIGHT_SHARE = 0.8  # of the memory. Past it, little is left for activations.


def check_memory(config: Config, model_config: Any, device: torch.device, dtype: torch.dtype) -> Check:
    parameters = count_parameters(model_config, config.trust_remote_code)
    needed = parameters * bytes_per_parameter(config, dtype)
    if device.type == "cuda":
        available, total = torch.cuda.mem_get_info(device)
        if config.parallel.mode == "fsdp":
            needed /= config.parallel.workers or int(os.environ.get("WORLD_SIZE", torch.cuda.device_count()))
        if config.servers and not (config.servers.url or config.servers.take_turns or servers_are_actors(config)):
            needed += config.servers.memory * total
    else:
        available = psutil.virtual_memory().available

    teacher = config.teacher.model
    if teacher and not config.teacher.url:  # frozen, and whole on every rank
        teacher_parameters = count_parameters(load_config(teacher, config.trust_remote_code), config.trust_remote_code)
        parameters += teacher_parameters
        needed += teacher_parameters * dtype.itemsize

    detail = f"{parameters:,} parameters need at least {needed / GIB:.1f} GiB of the {available / GIB:.1f} GiB free."
    if needed < TIGHT_SHARE * available:
        return Check("memory", "ok", detail)
    fix = "--lora.quantize nf4, or a smaller --model" if config.lora.rank else "--lora.rank 16, or --parallel.mode fsdp"
    if teacher and not config.teacher.url:
        fix = f"--teacher.url for a teacher on another machine, or {fix}"
    return Check("memory", "warn" if needed < available else "fail", detail, fix)


def count_parameters(model_config: Any, trust_remote_code: bool) -> int:
    if support.trains_as_text_model(model_config):
        model_config = stock.text_config(model_config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(model_config, trust_remote_code=trust_remote_code)
    return sum(parameter.numel() for parameter in model.parameters())


def bytes_per_parameter(config: Config, dtype: torch.dtype) -> float:
    """What stays on the device through an update. Adapters are too small to count."""
    if "parameters" in config.compute.offload:
        return 0
    if config.lora.rank:
        return NF4_BYTES if config.lora.quantize else dtype.itemsize

    copies = 4  # the weight, its gradient and Adam's two moments, which even offloading brings back for the step
    if config.loss.beta and "reference" not in config.compute.offload:
        copies += 1
    return copies * FP32_BYTES
