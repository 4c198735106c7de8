"""Copies to the device that do not make the host wait for it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
