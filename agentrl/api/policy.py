"""A LoRA adapter under training."""

import functools
import math
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentrl.algorithms import losses
from agentrl.algorithms.batch import Sample
from agentrl.algorithms.learner import Learner, Objective
from agentrl.api import saved
from agentrl.api.backbone import SEED_BITS, Backbone
from agentrl.api.data import Datum, Output, datum_to_sample
from agentrl.api.sampler import FixedWeights, Sampler
from agentrl.config.settings import OptimSettings
from agentrl.episode import Turn
from agentrl.errors import InputError

LOSS_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cross_entropy": losses.cross_entropy,
    "importance_sampling": losses.importance_sampling,
    "ppo": losses.ppo,
    "cispo": losses.cispo,
}
RL_LOSSES = ("importance_sampling", "ppo", "cispo")  # these need each datum's logprobs and advantages
CLIPS: dict[str, tuple[float, ...]] = {"ppo": (0.8, 1.2), "cispo": (0.0, 5.0)}  # the ratio's default (low, high)
MIN_ADAM_EPS = 1e-30


class LoraPolicy:
    """A LoRA adapter with its optimizer. Get one from `Model.lora` or `Model.load`.

        policy = model.lora(rank=8)
        for batch in batches:  # each a list of Datum
            output = policy.forward_backward(batch, "cross_entropy")
            policy.optim_step(lr=1e-4)
        policy.save("my-adapter")

    Bad input raises a ValueError, before anything changes.
    """

    def __init__(self, backbone: Backbone, shape: saved.AdapterShape, seed: int | None = None) -> None:
        self._backbone = backbone
        self._shape = shape
        self._policy = backbone.new_policy(shape, secrets.randbits(SEED_BITS) if seed is None else seed)
        self._learner = Learner(self._policy, OptimSettings())
        self._sampler: Sampler | None = None  # of the current weights

    def sampler(self) -> Sampler:
        """A sampler of the weights as they are now. It keeps them, whatever is trained later."""
        if self._sampler is None:
            weights = FixedWeights(self._backbone, self._policy, self._policy.snapshot())
            self._sampler = Sampler(self._backbone, weights)
        return self._sampler

    def sample(self, prompts: Sequence[Sequence[int]], samples: int = 1, **options: Any) -> list[list[Turn]]:
        """`Sampler.sample`, with the current weights."""
        return self.sampler().sample(prompts, samples, **options)

    def forward(
        self,
        data: Sequence[Datum],
        loss: str | Callable[..., Any] = "cross_entropy",
        *,
        clip: tuple[float, float] | None = None,
        temperature: float = 1.0,
    ) -> Output:
        """The loss and the log-probs, without a gradient. The arguments are those of `forward_backward`."""
        samples = self._make_samples(data, loss)
        objective = _make_objective(loss, clip, temperature)
        return self._run(samples, objective, frozen=True)

    def forward_backward(
        self,
        data: Sequence[Datum],
        loss: str | Callable[..., Any] = "cross_entropy",
        *,
        clip: tuple[float, float] | None = None,
        temperature: float = 1.0,
    ) -> Output:
        """The loss and the log-probs. The loss's gradient is accumulated for `optim_step`, unless the call fails.

        `loss` is "cross_entropy", "importance_sampling", "ppo", "cispo", or a function of `LossInputs`. The result is
        the weighted sum over all tokens, and not their mean. `clip` bounds the importance ratio of "ppo" and "cispo",
        as (low, high). The log-probs are taken at `temperature`.
        """
        objective = _make_objective(loss, clip, temperature)
        samples = self._make_samples(data, loss)

        # A later micro-batch can fail after earlier ones have added their gradients.
        parameters = self._policy.parameters
        earlier_gradients = {}
        for name, parameter in parameters.items():
            if parameter.grad is not None:
                earlier_gradients[name] = parameter.grad.clone()

        try:
            return self._run(samples, objective, frozen=False)
        except BaseException:
            for name, parameter in parameters.items():
                parameter.grad = earlier_gradients.get(name)
            raise

    def optim_step(
        self,
        lr: float = 1e-4,
        *,
        beta1: float = 0.9,
        beta2: float = 0.95,
        eps: float = 1e-12,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
    ) -> float | None:
        """An AdamW step on the accumulated gradient, which is then cleared.

        Returns the gradient's norm before clipping, or None if that was not finite and the step was skipped.
        """
        if max_grad_norm is None:
            max_grad_norm = math.inf
        valid = (
            0 <= lr < math.inf
            and MIN_ADAM_EPS <= eps < math.inf
            and 0 <= weight_decay < math.inf
            and max_grad_norm > 0
            and 0 <= beta1 < 1
            and 0 <= beta2 < 1
        )
        if not valid:
            raise InputError("Adam needs lr >= 0, weight_decay >= 0, eps > 0, a clip above 0 and betas in [0, 1)")

        self._learner.optimizer.configure(
            betas=(float(beta1), float(beta2)), eps=eps, weight_decay=weight_decay, max_grad_norm=max_grad_norm
        )
        self._sampler = None
        return self._learner.optim_step(lr)

    def save(self, folder: str | Path, optimizer: bool = True) -> None:
        """Writes a peft adapter and, with `optimizer`, Adam's state. Accumulated gradients are not saved.

        The folder is written whole or not at all. It replaces an earlier save, but no other folder.
        """
        optimizer_state = self._learner.state() if optimizer else None
        path = Path(folder).expanduser().resolve()
        saved.write_adapter(path, self._policy, self._shape, self._backbone.fingerprint, optimizer_state)

    def load(self, folder: str | Path, optimizer: bool = True) -> None:
        """Reads what `save` wrote, and drops accumulated gradients. Without `optimizer`, Adam starts anew."""
        path = Path(folder).expanduser()
        shape = self._backbone.saved_shape(path)
        if shape != self._shape:
            raise InputError(f"the saved adapter has {shape}, and this one {self._shape}")
        optimizer_state = saved.read_optimizer_state(path) if optimizer else {}

        self._policy.restore(path)
        self._policy.model.zero_grad()
        self._learner.restore(optimizer_state)
        self._sampler = None

    def _make_samples(self, data: Sequence[Datum], loss: str | Callable[..., Any]) -> list[Sample]:
        if not isinstance(data, Sequence) or not all(isinstance(datum, Datum) for datum in data):
            raise InputError("data must be a list of agentrl.Datum")
        if not data:
            raise InputError("there is no data")

        samples = []
        for index, datum in enumerate(data):
            samples.append(datum_to_sample(datum, f"data[{index}]", self._backbone.bounds, for_rl=loss in RL_LOSSES))
        return samples

    def _run(self, samples: Sequence[Sample], objective: Objective, frozen: bool) -> Output:
        result = self._learner.forward_backward(samples, objective, frozen)

        metrics = {}
        for name, value in result.metrics.items():
            if name == "tokens_computed" or name.startswith("loss/"):
                metrics[name] = value
        return Output(result.metrics["loss"], [logprobs.tolist() for logprobs in result.logprobs], metrics)


def _make_objective(loss: str | Callable[..., Any], clip: tuple[float, float] | None, temperature: float) -> Objective:
    if not 0 < temperature < math.inf:
        raise InputError("the temperature of a loss must be above 0")
    if clip is not None:
        valid_clip = loss in CLIPS and np.shape(clip) == (2,) and 0 <= clip[0] <= 1 <= clip[1]
        if not valid_clip:
            raise InputError("clip is for ppo and cispo, and bounds the ratio: (low, high), with 0 <= low <= 1 <= high")

    if callable(loss):
        return Objective(functools.partial(losses.custom_loss, function=loss), temperature, read="entropy")
    if loss not in LOSS_FUNCTIONS:
        raise InputError(f"the loss {loss} is not supported. The losses: {', '.join(LOSS_FUNCTIONS)}.")

    function = LOSS_FUNCTIONS[loss]
    if loss in CLIPS:
        low, high = clip or CLIPS[loss]
        function = functools.partial(function, low=low, high=high)
    return Objective(function, temperature)
