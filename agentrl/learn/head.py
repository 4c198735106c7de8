"""The output head, in fp32. Logits are the largest tensor of a step, so only a chunk of them exists at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK = 128


def logits(model: Any, hidden: Tensor) -> Tensor:
    head, config = model.get_output_embeddings(), model.config.get_text_config()
    with torch.autocast(hidden.device.type, enabled=False):
        if isinstance(head, torch.nn.Linear):
            result = F.linear(hidden.float(), head.weight.float(), None if head.bias is None else head.bias.float())
        else:
            result = head(hidden)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    result = result if scale == 1 else result * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return torch.tanh(result / cap) * cap if cap else result


def pick(scores: Tensor, rows: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """The log-prob of each target in its row of logits, and that row's entropy."""
    logprobs = (scores / temperature).log_softmax(-1)
    with torch.no_grad():
        entropy = -logprobs.exp().mul_(logprobs).nansum(-1)
    return logprobs[rows, targets], entropy[rows]


def target_logprobs(
    model: Any, hidden: Tensor, nodes: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """`pick` for targets that follow the given nodes. A node with several targets is computed once."""

    def chunk(states: Tensor, rows: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return pick(logits(model, states), rows, targets, temperature)

    distinct, rows = nodes.unique(return_inverse=True)
    order = rows.argsort()
    counts = (rows // CHUNK).bincount().tolist()
    chunks = zip(hidden[distinct].split(CHUNK), rows[order].split(counts), targets[order].split(counts), strict=True)
    results = [checkpoint(chunk, states, at % CHUNK, wanted, use_reentrant=False) for states, at, wanted in chunks]
    logprobs, entropy = (torch.cat(parts)[order.argsort()] for parts in zip(*results, strict=True))
    return logprobs, entropy
