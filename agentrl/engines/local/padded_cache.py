"""The KV cache for models that the token tree can't serve, such as those with linear attention or attention sinks.

Sequences that start in the same step form a cohort. It goes through the model as one batch, padded on the left, with
the model's own cache.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from agentrl.engines.local.cache import DecodeSequence, NextLogits, decode_probe
from agentrl.errors import brief
from agentrl.model import fast_paths, head
from agentrl.model.device import upload

PROBE_TOKENS = 8
MIN_TOKEN_BYTES = 64  # for a model that has only recurrent layers


class SequenceCache:
    """Runs the model once for each cohort.

    Args:
        max_prefill_tokens: the most tokens, padding included, in a cohort's distinct prompts. At 0, each sequence runs
            alone.
        capacity: how many tokens the caller will let it hold.
        state_tokens: as how many tokens a sequence's recurrent state counts.
    """

    def __init__(self, model: Any, max_prefill_tokens: int, capacity: int = 0, state_tokens: int = 0) -> None:
        self.tokens_computed = 0
        self.tokens_in_use = 0
        self.capacity = capacity
        self._state_tokens = state_tokens
        self._model = model
        self._max_prefill_tokens = max_prefill_tokens
        self._cohorts: list[_Cohort] = []

    @classmethod
    def measure(cls, model: Any) -> tuple[int, int]:
        """The bytes that the model's own cache keeps for each token of a sequence, and for the sequence as such."""
        sizes = []
        for length in (PROBE_TOKENS, 2 * PROBE_TOKENS):
            cohort = _Cohort(model, [DecodeSequence([0] * length)])
            cohort.prefill()
            sizes.append(cohort.cache_bytes())
        per_token = (sizes[1] - sizes[0]) // PROBE_TOKENS
        return max(per_token, MIN_TOKEN_BYTES), sizes[0] - per_token * PROBE_TOKENS

    def holds(self, rows: Sequence[Sequence[int]], room: int) -> bool:
        """Whether these ids take no more than `room` of the capacity."""
        return self._tokens_for(rows) <= room

    def _tokens_for(self, rows: Sequence[Sequence[int]]) -> int:
        """Each has a row of its own, and may be padded to the longest."""
        widths = [*map(len, rows), *(cohort.padded_width for cohort in self._cohorts)]
        return len(rows) * (max(widths) + self._state_tokens)

    def next_logits(self, sequences: Sequence[DecodeSequence]) -> NextLogits:
        """Returns the logits after each sequence. One that was in the last call must have grown by one token."""
        running = set(sequences)
        cached = {sequence for cohort in self._cohorts for sequence in cohort.sequences}
        cohorts = [cohort for cohort in self._cohorts if not running.isdisjoint(cohort.sequences)]

        logits = [cohort.decode(running) for cohort in cohorts]
        for members in self._form_cohorts([sequence for sequence in sequences if sequence not in cached]):
            cohorts.append(_Cohort(self._model, members))
            logits.append(cohorts[-1].prefill())
        self._cohorts = cohorts
        self.tokens_computed += sum(cohort.last_pass_tokens for cohort in cohorts)
        self.tokens_in_use = self._tokens_for([sequence.ids for sequence in sequences])

        in_order = [sequence for cohort in cohorts for sequence in cohort.sequences]
        row_of = {sequence: row for row, sequence in enumerate(in_order)}
        return NextLogits(torch.cat(logits), [[row_of[sequence]] for sequence in sequences])

    def _form_cohorts(self, sequences: list[DecodeSequence]) -> Iterator[list[DecodeSequence]]:
        """Groups of about equal length. Equal prompts are neighbours, and count once."""
        members: list[DecodeSequence] = []
        distinct = 0
        for sequence in sorted(sequences, key=lambda sequence: (len(sequence.ids), sequence.ids)):
            if not members or sequence.ids != members[-1].ids:
                distinct += 1
            if members and distinct * len(sequence.ids) > self._max_prefill_tokens:
                yield members
                members = []
                distinct = 1
            members.append(sequence)
        if members:
            yield members


class _Cohort:
    """Some sequences, and the model's cache with a row for each."""

    def __init__(self, model: Any, sequences: list[DecodeSequence]) -> None:
        self.sequences = sequences
        self.last_pass_tokens = 0
        self._model = model
        self._parameters = inspect.signature(model.forward).parameters
        self._cache: Any = None
        self._mask: Tensor | None = None  # [rows, tokens]: 0 for padding. None if there is none.

    @property
    def padded_width(self) -> int:
        """The length to which its rows are padded, which stays when the longest has ended. 0 if they are not."""
        return 0 if self._mask is None else self._mask.shape[1]

    def prefill(self) -> Tensor:
        """Computes each distinct prompt once. Returns [sequences, vocab]."""
        row_of_prompt: dict[tuple[int, ...], int] = {}
        rows = [row_of_prompt.setdefault(tuple(sequence.ids), len(row_of_prompt)) for sequence in self.sequences]

        width = max(map(len, row_of_prompt))
        ids = np.array([(0,) * (width - len(prompt)) + prompt for prompt in row_of_prompt])
        positions = np.array([range(len(prompt) - width, len(prompt)) for prompt in row_of_prompt])
        if positions.min() < 0:
            self._mask = self._upload(positions >= 0)
        logits = self._forward(ids, positions.clip(min=0))

        if len(rows) > len(row_of_prompt):
            self._select_rows(rows)
        return logits.index_select(0, self._upload(rows))

    def decode(self, running: set[DecodeSequence]) -> Tensor:
        """Drops the sequences that have ended, and computes the last token of the others."""
        rows = [row for row, sequence in enumerate(self.sequences) if sequence in running]
        if len(rows) < len(self.sequences):
            self.sequences = [self.sequences[row] for row in rows]
            self._select_rows(rows)

        if self._mask is not None:
            self._mask = F.pad(self._mask, (0, 1), value=1)
        ids = np.array([sequence.ids[-1:] for sequence in self.sequences])
        positions = np.array([[len(sequence.ids) - 1] for sequence in self.sequences])
        return self._forward(ids, positions)

    def cache_bytes(self) -> int:
        """The size of the tensors in the model's cache and in its layers."""
        parts = [self._cache, *getattr(self._cache, "layers", ())]
        leaves = tree_leaves([getattr(part, "__dict__", part) for part in parts])
        return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))

    def _select_rows(self, rows: list[int]) -> None:
        indices = self._upload(rows)
        self._cache.reorder_cache(indices)
        if self._mask is not None:
            self._mask = self._mask.index_select(0, indices)

    def _forward(self, ids: np.ndarray, positions: np.ndarray) -> Tensor:
        cache_keyword = self._cache_keyword()
        inputs = {"input_ids": self._upload(ids), cache_keyword: self._cache}
        if self._mask is not None:
            inputs["attention_mask"] = self._mask
            if "position_ids" in self._parameters:
                inputs["position_ids"] = self._upload(positions)
        with head.unrounded_logits(self._model):
            output = self._model(**inputs, use_cache=True, logits_to_keep=1)

        self._cache = getattr(output, cache_keyword)
        self.last_pass_tokens = ids.size
        return output.logits[:, -1].float()

    def _cache_keyword(self) -> str:
        """The argument that takes the model's cache. It differs by model and by version of transformers."""
        for name in ("cache", "past_key_values", "cache_params"):
            if name in self._parameters:
                return name
        return "cache"

    def _upload(self, integers: Any) -> Tensor:
        return upload(integers, self._model.device, np.int64)


def batching_problem(model: Any, dtype: torch.dtype) -> str | None:
    """Why this model can't sample in cohorts, or None if a probe's log-probs are those of sequences that run alone."""
    expected = decode_probe(SequenceCache(model, max_prefill_tokens=0), model)
    try:
        actual = decode_probe(SequenceCache(model, max_prefill_tokens=1000), model)
        fast_paths.check_logprobs(actual, expected, dtype)
    except Exception as error:  # an untried architecture can fail in any way
        return brief(error)
    return None
