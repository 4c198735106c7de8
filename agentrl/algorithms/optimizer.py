"""AdamW, with loss scaling for fp16, gradient clipping and a learning-rate schedule."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from agentrl.config.settings import AUTO, OptimSettings
from agentrl.model.device import local_part
from agentrl.model.distributed.data_parallel import DataParallel
from agentrl.model.policy import Policy

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
ADAM_STATE = ("step", *ADAM_MOMENTS)


def schedule(step: int, steps: int, settings: OptimSettings) -> float:
    """The share of the peak rate: a linear warm-up, then a cosine decay to the floor at the last step.

    Steps count from 1. A rate of auto needs no warm-up, since its first step is measured.
    """
    warmup = 1 if settings.lr == AUTO else max(settings.warmup, 1)
    if step <= warmup:
        return step / warmup

    cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
    floor = settings.final_lr_ratio
    return floor + (1 - floor) * cosine


class Optimizer:
    """AdamW over the policy's parameters and any further groups, such as a critic's.

    Each group has its own learning rate, and its gradients are clipped on their own.
    """

    def __init__(
        self,
        policy: Policy,
        settings: OptimSettings,
        *extra_groups: Mapping[str, Tensor],
        parallel: DataParallel | None = None,
    ) -> None:
        self.offload = False  # whether Adam's moments stay on the CPU between steps
        self._parallel = parallel or DataParallel()
        self._max_grad_norm = settings.max_grad_norm

        self._groups = [policy.parameters, *extra_groups]
        self.parameters: dict[str, Tensor] = {}
        for group in self._groups:
            self.parameters.update(group)

        self._adam = torch.optim.AdamW(
            [{"params": list(group.values())} for group in self._groups],
            betas=(float(settings.beta1), float(settings.beta2)),
            weight_decay=settings.weight_decay,
            fused=True,
        )
        self._scaler = torch.amp.GradScaler(policy.device.type, enabled=policy.dtype == torch.float16)
        self._zero = torch.zeros((), device=policy.device)

    def configure(self, *, betas: tuple[float, float], eps: float, weight_decay: float, max_grad_norm: float) -> None:
        """Changes the hyperparameters of the steps to come."""
        self._max_grad_norm = max_grad_norm
        for group in self._adam.param_groups:
            group.update(betas=betas, eps=eps, weight_decay=weight_decay)

    def backward(self, loss: Tensor) -> None:
        """Adds the loss's gradient to the parameters' gradients."""
        self._scaler.scale(loss).backward()

    def step(self, *learning_rates: float) -> float | None:
        """Applies the gradients and clears them. Takes a rate for each group.

        Returns the norm of the policy's gradient before clipping. If any group's gradient is not finite, no group is
        updated, and the result is None.
        """
        if all(parameter.grad is None for parameter in self.parameters.values()):
            return 0.0

        # The scaler sets itself up on first use, and a process that had no samples of its own has not used it yet.
        self._scaler.scale(self._zero)
        self._scaler.unscale_(self._adam)

        norms = [self._clip_gradients(group) for group in self._groups if group]
        finite = all(math.isfinite(norm) for norm in norms)
        if finite:
            for group, lr in zip(self._adam.param_groups, learning_rates, strict=True):
                group["lr"] = lr
            self._move_moments(to_cpu=False)
            self._scaler.step(self._adam)
            self._move_moments(to_cpu=True)

        self._scaler.update()
        self._adam.zero_grad()
        return norms[0] if finite else None

    def forget(self) -> None:
        """Adam starts afresh."""
        self._adam.state.clear()

    def _clip_gradients(self, group: Mapping[str, Tensor]) -> float:
        """Returns their norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(group.values(), self._max_grad_norm)
        return self._parallel.item(norm)

    def _move_moments(self, to_cpu: bool) -> None:
        """With offloading, moves Adam's moments to the CPU, or back to their parameters."""
        if not self.offload:
            return
        for parameter, adam_state in self._adam.state.items():
            device = "cpu" if to_cpu else local_part(parameter).device
            for key in ADAM_MOMENTS:
                self._parallel.move(adam_state[key], device)

    def state(self) -> dict[str, Tensor]:
        """The state of the loss scaler and of Adam, as a flat mapping that safetensors can store."""
        state = {f"scaler/{key}": torch.tensor(value) for key, value in self._scaler.state_dict().items()}
        for name, parameter in self.parameters.items():
            for key, value in self._adam.state.get(parameter, {}).items():
                state[f"adam/{key}/{name}"] = value
        return state

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Takes what `state` gave. Adam starts afresh for a parameter that is not in it."""
        if self._scaler.is_enabled() and "scaler/scale" in state:
            scaler_state = {key: state[f"scaler/{key}"].item() for key in self._scaler.state_dict()}
            self._scaler.load_state_dict(scaler_state)

        adam_state = {}
        for index, (name, parameter) in enumerate(self.parameters.items()):
            if f"adam/step/{name}" in state:
                adam_state[index] = {
                    key: self._parallel.shard_like(state[f"adam/{key}/{name}"], parameter) for key in ADAM_STATE
                }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": adam_state})
        self._move_moments(to_cpu=True)
