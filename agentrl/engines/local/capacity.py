"""How many tokens the KV cache may hold, so that its memory does not grow with the batch."""

import torch

from agentrl.model.policy import Policy

MIN_BYTES = 2**30
SHARE_OF_WEIGHTS = 0.5  # a larger model has larger keys, and runs on a larger machine
SHARE_OF_FREE_GPU_MEMORY = 0.4  # the rest is for the copies of keys that attention makes, and for logits


def cache_bytes(policy: Policy) -> int:
    """On a CPU it depends only on the model, since it decides the batches, which must repeat."""
    device = policy.device
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(SHARE_OF_FREE_GPU_MEMORY * (free + kept_by_torch))
    return max(MIN_BYTES, int(SHARE_OF_WEIGHTS * sum(weight.nbytes for weight in policy.model.parameters())))
