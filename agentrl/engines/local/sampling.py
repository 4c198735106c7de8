"""From logits to tokens: temperature, top-k, top-p, and inverse transform sampling.

The caller brings the random numbers, so that a reply's tokens don't depend on what else is in the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from agentrl.engines.engine import SamplingParams
from agentrl.episode import TopLogprobs
from agentrl.model.device import upload

BUCKET_SIZE = 128  # the vocabulary is searched in buckets of this many tokens
# A quantile of exactly 1 would fall past the last possible token.
ALMOST_ONE = {torch.float64: 1 - 1e-12, torch.float32: 1 - 2e-7}


class LogitsTransform(NamedTuple):
    """The sampling parameters that change the distribution. Requests that agree on them are sampled together."""

    temperature: float
    top_k: int
    top_p: float
    is_masked: bool = False  # by a grammar
    top_logprobs: int = 0
    is_given: bool = False  # whether the tokens are only scored

    @classmethod
    def from_params(cls, sampling: SamplingParams) -> "LogitsTransform":
        """Greedy decoding ignores top-k and top-p."""
        top_k, top_p = (sampling.top_k, sampling.top_p) if sampling.temperature else (0, 1.0)
        is_masked = sampling.grammar is not None
        return cls(sampling.temperature, top_k, top_p, is_masked, sampling.top_logprobs, bool(sampling.given))

    def apply(self, logits: Tensor) -> Tensor:
        """Scales and filters `logits`, [rows, vocab], which it overwrites."""
        logits.div_(self.temperature or 1.0)
        if 0 < self.top_k < logits.shape[1]:
            logits = _keep_top_k(logits, self.top_k)
        if self.top_p < 1:
            logits = _keep_top_p(logits, self.top_p)
        return logits


class SampledTokens(NamedTuple):
    """Token ids, and the log-prob of each."""

    ids: list[int]
    logprobs: list[float]
    top_logprobs: list[TopLogprobs]  # empty unless they were asked for


def sample_tokens(logits: Tensor, rows: Sequence[int], uniforms: Sequence[float] | None, top: int = 0) -> SampledTokens:
    """Samples one token for each entry of `rows`.

    Args:
        logits: [distinct sequences, vocab].
        rows: the row of `logits` for each sample. Several samples may share one.
        uniforms: a random number in [0, 1) for each sample, or None for greedy decoding.
        top: how many of the likeliest tokens to report for each.
    """
    probs = logits.softmax(-1)
    row_index = upload(rows, logits.device, np.int64)
    precise = np.float64 if logits.is_cpu or logits.is_cuda else np.float32  # mps has no fp64
    if uniforms is None:
        tokens = probs.argmax(-1)[row_index]
    else:
        tokens = _inverse_transform_sample(probs, row_index, upload(uniforms, logits.device, precise))

    # One tensor holds both, so that the host waits for a GPU only once.
    ids, token_probs = torch.stack([tokens.to(probs.dtype), probs[row_index, tokens]]).cpu()  # fp32 holds any id
    logprobs = token_probs.double().log().tolist()
    if not np.isfinite(logprobs).all():
        raise FloatingPointError("the model's logits are not finite; lower the learning rate or raise the precision")
    top_logprobs = _top_logprobs(probs[row_index], top) if top else []
    return SampledTokens(ids.long().tolist(), np.array(logprobs, np.float32).tolist(), top_logprobs)


def score_tokens(logits: Tensor, rows: Sequence[int], ids: list[int]) -> SampledTokens:
    """What `sample_tokens` would return, had it drawn these `ids`."""
    row_index, tokens = upload([rows, ids], logits.device, np.int64)
    return SampledTokens(ids, logits.log_softmax(-1)[row_index, tokens].tolist(), [])


def _top_logprobs(probs: Tensor, count: int) -> list[TopLogprobs]:
    """Tokens that can't be sampled are left out."""
    top = probs.topk(min(count, probs.shape[1]))
    rows = zip(top.indices.tolist(), top.values.cpu().double().log().float().tolist(), strict=True)
    return [tuple(pair for pair in zip(*row, strict=True) if pair[1] > -torch.inf) for row in rows]


def _keep_top_k(logits: Tensor, top_k: int) -> Tensor:
    """Masks all but the `top_k` likeliest tokens of each row."""
    threshold = logits.topk(top_k).values[:, -1:]
    return logits.masked_fill(logits < threshold, -torch.inf)


def _keep_top_p(logits: Tensor, top_p: float) -> Tensor:
    """Nucleus sampling (Holtzman et al., 2020): keeps the fewest tokens whose probabilities add up to `top_p`."""
    sorted_logits = logits.sort(descending=True).values
    cumulative = sorted_logits.softmax(-1).cumsum(-1)
    last_kept = (cumulative < top_p).sum(-1, keepdim=True).clamp(max=logits.shape[1] - 1)
    threshold = sorted_logits.gather(1, last_kept)
    return logits.masked_fill(logits < threshold, -torch.inf)


def _inverse_transform_sample(probs: Tensor, row_index: Tensor, uniforms: Tensor) -> Tensor:
    """For each sample, the token at which its row's cumulative probability passes its random number.

    It finds a bucket first and then the token within it, which spares a cumulative sum over the whole vocabulary.
    `probs` is [rows, vocab]. `row_index`, `uniforms` and the result are [samples].
    """
    num_rows, vocab_size = probs.shape
    padding = -vocab_size % BUCKET_SIZE
    if padding:
        probs = F.pad(probs, (0, padding))
    buckets = probs.view(num_rows, -1, BUCKET_SIZE)

    bucket = _find_quantile(buckets.sum(-1)[row_index], uniforms[:, None])
    token = _find_quantile(buckets[row_index, bucket.entry[:, 0]], bucket.fraction)
    return (bucket.entry * BUCKET_SIZE + token.entry)[:, 0].clamp(max=vocab_size - 1)


class _QuantilePosition(NamedTuple):
    entry: Tensor  # [samples, 1]: the entry in which the quantile falls
    fraction: Tensor  # [samples, 1]: how far into that entry, from 0 to 1


def _find_quantile(weights: Tensor, quantile: Tensor) -> _QuantilePosition:
    """Where `quantile`, [samples, 1], falls in each row of the unnormalised `weights`, [samples, entries]."""
    cumulative = weights.to(quantile.dtype).cumsum(-1)
    target = quantile.clamp(0, ALMOST_ONE[quantile.dtype]) * cumulative[:, -1:]
    entry = torch.searchsorted(cumulative, target, right=True).clamp(max=weights.shape[1] - 1)
    weight = weights.gather(1, entry)
    fraction = (target - cumulative.gather(1, entry) + weight) / weight
    return _QuantilePosition(entry, fraction)
