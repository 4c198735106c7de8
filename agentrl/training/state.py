"""How far a run is, and what follows from that: its random seeds, and which periodic work is due."""

import random
from dataclasses import dataclass

import numpy as np

from agentrl.data.sampler import SamplerState
from agentrl.episode import Json
from agentrl.runs.checkpoints import Position


@dataclass
class TrainState:
    """The last step that was completed, the place in the data after it, and the lines of metrics so far."""

    position: Position
    sampler_state: SamplerState
    history: list[Json]


def seed_step(seed: int, phase: str, step: int) -> None:
    """Seeds the global generators from the step, so that environments and rewards that use them resume too."""
    import torch

    random.seed(f"{seed}/{phase}/{step}")
    np.random.seed(random.getrandbits(32))
    torch.manual_seed(random.getrandbits(32))


def falls_due(step: int, every: int, last_step: int) -> bool:
    """At every so many steps and at the last, or never if `every` is 0."""
    return every > 0 and (step % every == 0 or step == last_step)
