"""The command-line flags of the SGLang servers that agentrl starts."""

from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.backend import MAX_SHARE_OF_FREE, GpuPlace
from agentrl.errors import InputError

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

CPU_FLAGS = (
    "--device cpu --attention-backend torch_native --disable-overlap-schedule --grammar-backend none "
    "--max-running-requests 64 --mem-fraction-static 0.8 "
    "--sleep-on-idle"  # or it polls on a core that the trainer needs, and updates take many times as long
)
GPU_FLAGS = "--enable-fp32-lm-head"  # as the trainer has it, so that their log-probs differ less

CONTEXT_MARGIN = 8  # SGLang refuses a prompt within 6 tokens of its limit
MIN_CPU_CACHE_TOKENS = 16384
LAYERS_WITHOUT_LORA = {"input_linear", "output_linear"}  # Granite 4's MLP


def check_adapter(policy: "Policy") -> None:
    """Raises InputError if the policy has adapters on layers for which SGLang has none."""
    layers = sorted(LAYERS_WITHOUT_LORA & {part for name in policy.parameters for part in name.split(".")})
    if layers:
        raise InputError(
            f"sglang.weights: SGLang can't put an adapter on this model's {' and '.join(layers)}. "
            "Use disk or broadcast, which send the merged weights."
        )


def _static_memory_fraction(settings: ServerSettings, gpu: GpuPlace) -> float:
    """SGLang takes its fraction of what is free as it starts, and by then the trainer has loaded its weights."""
    if not any(flag.startswith("--mem-fraction") for flag in settings.args):
        gpu.check_share(settings.memory, "sglang.memory")
    return min(settings.memory * gpu.total_bytes / gpu.free_bytes, MAX_SHARE_OF_FREE)


def server_flags(
    settings: ServerSettings, policy: "Policy", model_path: Path, gpu: GpuPlace | None, max_tokens: int
) -> list[str]:
    """The flags for a server that takes episodes of `max_tokens`, on that GPU or else on the CPU."""
    context = max_tokens + CONTEXT_MARGIN
    context = min(context, getattr(policy.config, "max_position_embeddings", context))

    if gpu is None:
        flags = CPU_FLAGS.split()
        flags += ["--max-total-tokens", str(max(MIN_CPU_CACHE_TOKENS, 2 * context))]
    else:
        flags = GPU_FLAGS.split()
        flags += ["--base-gpu-id", str(gpu.first_gpu)]
        flags += ["--mem-fraction-static", f"{_static_memory_fraction(settings, gpu):.3f}"]
        if settings.take_turns:
            flags += ["--enable-memory-saver"]

    if settings.weights == "adapter":
        check_adapter(policy)
        flags += ["--enable-lora", "--max-lora-rank", str(policy.lora.rank)]
        flags += ["--lora-target-modules", "all", "--max-loras-per-batch", "2"]
        if gpu is None:
            flags += ["--lora-backend", "torch_native"]

    if hasattr(policy.model.config, "auto_map") and policy.trust_remote_code:
        flags += ["--trust-remote-code"]
    flags += ["--dtype", str(policy.dtype).removeprefix("torch.")]
    flags += ["--context-length", str(context)]
    flags += ["--skip-tokenizer-init", "--log-level", "warning"]
    flags += ["--model-path", str(model_path)]
    return flags
