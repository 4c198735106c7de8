"""The entry to the token-level API."""

from pathlib import Path
from typing import Literal

from agentrl.api import saved
from agentrl.api.backbone import Backbone
from agentrl.api.policy import LoraPolicy
from agentrl.api.sampler import FixedWeights, Sampler
from agentrl.chat.tool_prompts import always_show_tools
from agentrl.config.settings import ComputeSettings
from agentrl.errors import InputError
from agentrl.model.loading import DTYPES
from agentrl.model.lora import Layers


class Model:
    """A frozen base model with its `tokenizer`. It makes adapters to train, and samplers, which all share its weights.

        model = Model("HuggingFaceTB/SmolLM2-135M-Instruct")
        policy = model.lora(rank=8, seed=0)
        prompt = model.tokenizer.encode("Name a colour:")
        [replies] = policy.sample([prompt], 4, max_tokens=12)

    Use a model, and all that it makes, from one thread at a time.
    """

    def __init__(
        self,
        name: str | Path,
        *,
        device: str = "auto",
        precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
        micro_batch_tokens: int = ComputeSettings.micro_batch_tokens,
        max_tokens: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        """`name` is a hub name or a folder. `max_tokens` limits a sequence to less than the model's own context."""
        if precision not in ("auto", *DTYPES) or micro_batch_tokens < 1:
            raise InputError(f"precision is auto, {', '.join(DTYPES)}, and micro_batch_tokens at least 1")

        compute = ComputeSettings(device=device, precision=precision, micro_batch_tokens=micro_batch_tokens)
        self._backbone = Backbone(str(name), compute, max_tokens, trust_remote_code)
        self.name = self._backbone.name
        self.tokenizer = self._backbone.tokenizer
        always_show_tools(self.tokenizer)

    def lora(
        self,
        rank: int = 16,
        *,
        alpha: float = saved.DEFAULT_ALPHA,
        seed: int | None = None,
        attention: bool = True,
        mlp: bool = True,
        unembed: bool = False,
    ) -> LoraPolicy:
        """A new adapter, which starts out as the base model. `attention`, `mlp` and `unembed` choose its layers."""
        return LoraPolicy(self._backbone, saved.new_shape(rank, alpha, Layers(attention, mlp, unembed)), seed)

    def load(self, folder: str | Path, optimizer: bool = True) -> LoraPolicy:
        """A new adapter, from what `LoraPolicy.save` wrote. Without `optimizer`, Adam starts anew."""
        policy = LoraPolicy(self._backbone, self._backbone.saved_shape(folder))
        policy.load(folder, optimizer)
        return policy

    def sampler(self, folder: str | Path | None = None) -> Sampler:
        """A sampler of the adapter that is saved in `folder` or, without one, of the base model."""
        return Sampler(self._backbone, FixedWeights.load(self._backbone, folder))
