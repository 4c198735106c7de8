"""The command-line flags of the vLLM servers that agentrl starts."""

from pathlib import Path
from typing import TYPE_CHECKING

from agentrl.config.settings import ServerSettings
from agentrl.engines.remote.backend import GpuPlace
from agentrl.errors import InputError

if TYPE_CHECKING:
    from agentrl.model.policy import Policy

COMMON_FLAGS = "--enable-scale-out --logprobs-mode processed_logprobs --generation-config vllm --skip-tokenizer-init"
CPU_FLAGS = "--enforce-eager --no-enable-chunked-prefill --max-num-seqs 64"
GPU_FLAGS = "--hf-overrides.head_dtype float32"  # as the trainer has it, so that their log-probs differ less

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM accepts
MIN_CPU_CACHE_TOKENS = 32768


def server_flags(
    settings: ServerSettings, policy: "Policy", model_path: Path, gpu: GpuPlace | None, num_gpus: int, max_tokens: int
) -> list[str]:
    """The flags for a server that takes episodes of `max_tokens`, on `num_gpus` from `gpu` on, or else on the CPU."""
    context = min(max_tokens, getattr(policy.config, "max_position_embeddings", max_tokens))

    flags = [str(model_path), *COMMON_FLAGS.split()]
    if gpu is None:
        flags += CPU_FLAGS.split()
        flags += ["--kv-cache-memory-bytes", str(_cache_bytes(policy, max(MIN_CPU_CACHE_TOKENS, 2 * context)))]
    else:
        if not any(flag.replace("_", "-").startswith("--gpu-memory-utilization") for flag in settings.args):
            gpu.check_share(settings.memory, "vllm.memory")
        flags += GPU_FLAGS.split()
        flags += ["--device-ids", ",".join(str(gpu.first_gpu + offset) for offset in range(num_gpus))]
        flags += ["--gpu-memory-utilization", str(settings.memory)]
        if settings.take_turns:
            flags += ["--enable-sleep-mode"]

    if settings.weights == "adapter":
        flags += ["--enable-lora", "--max-lora-rank", str(rank_limit(policy.lora.rank))]
    if settings.weights == "broadcast":
        flags += ["--weight-transfer-config.backend", "nccl"]

    if hasattr(policy.model.config, "auto_map") and policy.trust_remote_code:
        flags += ["--trust-remote-code"]
    flags += ["--dtype", str(policy.dtype).removeprefix("torch.")]
    flags += ["--max-model-len", str(context)]
    flags += ["--disable-uvicorn-access-log", "--disable-log-stats"]
    return flags


def _cache_bytes(policy: "Policy", tokens: int) -> int:
    """The size of the keys and values of so many tokens. Left to itself, vLLM takes most of the host's memory."""
    if policy.uses_tree:
        sizes = [shape.kv_heads * (shape.key_size + shape.value_size) for shape in policy.head_shapes]
        return tokens * len(sizes) * max(sizes) * policy.dtype.itemsize  # vLLM pads each layer's pages to one size
    config = policy.config
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return tokens * config.num_hidden_layers * 2 * heads * head_size * policy.dtype.itemsize


def rank_limit(rank: int) -> int:
    """The least --max-lora-rank that allows this rank."""
    for limit in LORA_RANKS:
        if limit >= rank:
            return limit
    raise InputError(f"lora.rank: vLLM takes adapters up to rank {LORA_RANKS[-1]}. Use --vllm.weights disk.")
