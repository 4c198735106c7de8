"""Reads how a vLLM server was started, and refuses one with which training would be wrong."""

from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path
from typing import Any

from agentrl.engines.remote.client import HttpClient
from agentrl.engines.remote.transport import Refusal
from agentrl.engines.vllm.flags import rank_limit
from agentrl.errors import RunError

GENERATE_ROUTE = "/inference/v1/generate"
INFO_SECONDS = 120  # before its first answer, the server lists the packages of its environment
LAUNCHER = Path(__file__).with_name("launch.py")
CPU_EXTENSION = "CpuWorker"  # in the launcher


@dataclass(frozen=True)
class Setup:
    """What matters to us of a server's configuration."""

    model: str
    dtype: str
    context: int
    on_cpu: bool
    logprobs_mode: str
    chunks_prefill: bool
    max_lora_rank: int  # 0 if it takes no adapters
    may_load_adapters: bool
    transfer_backend: str | None
    worker_extension: str


def read_setup(client: HttpClient) -> Setup:
    """A server tells it only in development mode."""
    info = client.request_with_retries("/server_info?config_format=json", admin=True, timeout=INFO_SECONDS)
    try:
        return _parse_setup(info)
    except (LookupError, TypeError):
        raise RunError(f"{client.url} does not answer like a vLLM server") from None


def check_setup(client: HttpClient, weights: str, lora_rank: int) -> Setup:
    """Raises `RunError`, with all that is missing, unless we can train through the server with this transfer."""
    try:
        setup = read_setup(client)
    except Refusal as refusal:
        if refusal.status != HTTPStatus.NOT_FOUND:
            raise
        command = " ".join(_general_needs(weights, lora_rank))
        raise RunError(
            f"{client.description} does not tell its flags. Start it with {command}\n"
            f"On a CPU, add --no-enable-chunked-prefill, and run python -P {LAUNCHER} in place of vllm serve."
        ) from None

    lacks = _find_lacks(setup, weights, lora_rank)
    if not _has_generate_route(client):
        lacks.append("--enable-scale-out, for token ids in and out")
    if lacks:
        raise RunError(f"{client.description} must be started with {'; and '.join(lacks)}.")
    return setup


def _parse_setup(info: Any) -> Setup:
    config = info["vllm_config"]
    lora = config["lora_config"]
    transfer = config["weight_transfer_config"]
    return Setup(
        model=config["model_config"]["model"],
        dtype=config["model_config"]["dtype"].removeprefix("torch."),
        context=config["model_config"]["max_model_len"],
        on_cpu=config["device_config"]["device"] == "cpu",
        logprobs_mode=config["model_config"]["logprobs_mode"],
        chunks_prefill=config["scheduler_config"]["enable_chunked_prefill"],
        max_lora_rank=lora["max_lora_rank"] if lora else 0,
        may_load_adapters=info["vllm_env"]["VLLM_ALLOW_RUNTIME_LORA_UPDATING"],
        transfer_backend=transfer["backend"] if transfer else None,
        worker_extension=config["parallel_config"]["worker_extension_cls"],
    )


def _general_needs(weights: str, lora_rank: int) -> list[str]:
    """What any server needs, in the order of a command line."""
    variables = ["VLLM_SERVER_DEV_MODE=1"]
    flags = ["--enable-scale-out", "--logprobs-mode processed_logprobs"]
    if weights == "adapter":
        variables += ["VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"]
        flags += ["--enable-lora", f"--max-lora-rank {rank_limit(lora_rank)}"]
    if weights == "broadcast":
        flags += ["--weight-transfer-config.backend nccl"]
    return [*variables, "vllm serve MODEL", *flags]


def _find_lacks(setup: Setup, weights: str, lora_rank: int) -> list[str]:
    lacks = []
    if setup.logprobs_mode != "processed_logprobs":
        lacks.append("--logprobs-mode processed_logprobs, for log-probs after temperature")
    if setup.on_cpu and setup.chunks_prefill:
        lacks.append("--no-enable-chunked-prefill, or a seeded request kills it")

    if weights == "adapter" and setup.max_lora_rank < lora_rank:
        lacks.append(f"--enable-lora --max-lora-rank {rank_limit(lora_rank)}")
    if weights == "adapter" and not setup.may_load_adapters:
        lacks.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING=1")
    if weights == "broadcast" and setup.on_cpu:
        lacks.append("a GPU, for vllm.weights broadcast")
    elif weights == "broadcast" and setup.transfer_backend != "nccl":
        lacks.append("--weight-transfer-config.backend nccl")
    if weights == "disk" and setup.on_cpu and not setup.worker_extension.endswith(CPU_EXTENSION):
        lacks.append(f"python -P {LAUNCHER} in place of vllm serve, or a tied head keeps its old weights")
    return lacks


def _has_generate_route(client: HttpClient) -> bool:
    """The configuration does not say. Asking for one token also tries our key."""
    body = {"token_ids": [0], "sampling_params": {"max_tokens": 1, "detokenize": False}}
    try:
        client.request_with_retries(GENERATE_ROUTE, body)
    except Refusal as refusal:
        if refusal.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
            raise
        return False
    return True
