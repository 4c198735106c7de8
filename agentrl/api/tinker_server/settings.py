"""The settings of agentrl serve."""

import math
from dataclasses import dataclass, field
from typing import Literal

from agentrl.config.config import Config, check_values
from agentrl.config.settings import ComputeSettings, bounded


@dataclass(frozen=True)
class Limits:
    """What one server takes."""

    body_mb: float = bounded(64.0, above=0)
    """Size of a request. Those in the queue may add up to eight times this."""
    tokens: int = bounded(8192, least=2)
    """Length of a sequence, prompt and reply together. The model's own context caps it."""
    samples: int = bounded(256, least=1)
    """Samples in a request."""
    queue: int = bounded(1024, least=1)
    """Requests that wait for their turn. Further ones get 429, and clients send them again."""
    rank: int = bounded(256, least=1)
    """Rank of an adapter."""
    adapters: int = bounded(32, least=1)
    """Adapters under training."""
    sessions: int = bounded(1024, least=1)
    """Clients."""
    samplers: int = bounded(64, least=1)
    """Sampling clients of one client. Past it, the one that was unused the longest is freed."""
    idle_seconds: float = bounded(600.0, above=0)
    """A client that is silent for this long is freed, with all that it has not saved."""
    result_seconds: float = bounded(120.0, above=0)
    """How long a finished result is kept."""

    @property
    def body_bytes(self) -> int:
        return math.ceil(self.body_mb * 2**20)


@dataclass(frozen=True)
class Compute:
    """Where and how the model runs."""

    device: str = "auto"
    """cpu, cuda or cuda:N. auto takes CUDA where there is one."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is fp32 on a CPU and half precision on CUDA."""
    micro_batch_tokens: int = bounded(ComputeSettings.micro_batch_tokens, least=1)
    """Distinct tokens in one forward pass. It sets memory use, not the result."""


@dataclass(frozen=True)
class ServeConfig:
    """Settings. Each has a flag and a YAML key. The key is read from AGENTRL_API_KEY, or made and printed."""

    model: str = Config.model
    """The model: a hub name or a folder, such as RUN/model. Tinker's clients train adapters on it."""
    template: str | None = None
    """For OpenAI's and Anthropic's routes, a Jinja chat template in place of the model's own: a file, or chatml."""
    alias: str | None = None
    """Another name that clients may call it by, for scripts that name a hosted model."""
    host: str = "127.0.0.1"
    """The address to listen on. There is no TLS: beyond loopback, use a tunnel or a proxy."""
    port: int = bounded(8000, least=0, most=65535)
    """0 takes a free one."""
    out: str = "runs/serve"
    """The folder of saved states and weights."""
    compute: Compute = field(default_factory=Compute)
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        check_values(self)
