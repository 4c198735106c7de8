"""A base model, loaded once for all of its adapters. `Model` and `agentrl serve` are both built on it."""

import functools
import sys
from pathlib import Path

import torch

from agentrl.api import saved
from agentrl.api.data import TokenBounds
from agentrl.chat.loading import adapter_base, check_model_path, load_limits, load_tokenizer
from agentrl.config.settings import ComputeSettings, LocalSettings
from agentrl.engines.local.engine import LocalEngine
from agentrl.errors import InputError
from agentrl.model.context import load_context
from agentrl.model.loading import choose_device, fingerprint, load_model
from agentrl.model.policy import Policy

CACHED_SAMPLER_SHAPES = 4
SEED_BITS = 63


class Backbone:
    """What all adapters and samplers of one model share."""

    def __init__(
        self, name: str, compute: ComputeSettings, max_tokens: int | None, trust_remote_code: bool = False
    ) -> None:
        check_model_path(name)
        if adapter_base(name):
            raise InputError(
                f"model: {name} is an adapter. Make a plain model of it: agentrl export {name} --model DIR. "
                "One that a policy saved also loads with Model(BASE).load(FOLDER)."
            )
        self.name = str(Path(name).resolve()) if Path(name).is_dir() else name
        self.tokenizer = load_tokenizer(self.name, trust_remote_code)

        self._compute = compute
        device, dtype = choose_device(compute)
        self._base = load_model(self.name, dtype, trust_remote_code).to(device)
        self.architecture: str = self._base.config.model_type
        self.fingerprint = fingerprint(self._base)

        model_stop_ids = load_limits(self.name, trust_remote_code).stop_ids
        self.stop_ids = frozenset({*model_stop_ids, self.tokenizer.eos_token_id} - {None})
        self.bounds = TokenBounds(
            vocab_size=self._base.config.get_text_config().vocab_size,
            context=min(load_context(self.name, trust_remote_code) or sys.maxsize, max_tokens or sys.maxsize),
        )
        self.engine = LocalEngine(LocalSettings())

        # A sampler swaps its own weights in for each call, so all samplers of one shape can use one policy.
        self.sampler_policy = functools.lru_cache(CACHED_SAMPLER_SHAPES)(self.new_policy)

    def new_policy(self, shape: saved.AdapterShape, seed: int = 0) -> Policy:
        """The base model with new adapters. The caller's random stream is left as it was."""
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed % 2**SEED_BITS)
            return Policy(self.name, shape.lora, self._compute, self._base, shape.layers)

    def saved_shape(self, folder: str | Path) -> saved.AdapterShape:
        """The shape of a saved adapter. Raises InputError for one that is damaged, or another base model's."""
        return saved.read_shape(Path(folder).expanduser(), self.fingerprint)
