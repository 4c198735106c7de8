"""The KV cache of the token tree. It runs the model on the new tokens of some sequences, and returns the next logits.

Prefill and decode are the same call: a sequence's new tokens are its whole prompt at first, and then its last token.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from agentrl.model import head
from agentrl.model.device import upload
from agentrl.model.tree.attention import Block
from agentrl.model.tree.batched import BatchedBlocks
from agentrl.model.tree.cascade import CascadeBlocks

ROOT = -1  # stands for the parent's slot of a sequence's first token
BLOCK_TOKENS = 128  # the most queries in one attention block
BLOCK_SEGMENTS = 4  # more in one block would attend mostly to each other's keys, only to mask them
SPARE_SLOTS = 1024  # a table grows by half, and by this many slots more
KEPT_SHARE = 0.9  # of the capacity, after an eviction. The rest is room, so that not every pass evicts.
HIDDEN_TABLE = ("hidden", 0)


@dataclass(eq=False)
class DecodeSequence:
    """A prompt and the tokens sampled after it so far, with its place in the KV cache."""

    ids: list[int]
    # For TreeCache:
    draft: Sequence[int] = ()  # speculated tokens, whose logits are wanted too
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of the ids that are cached


class NextLogits(NamedTuple):
    """The logits that follow a batch of sequences. Equal sequences may share a row."""

    logits: Tensor  # [rows, vocab]
    rows: list[list[int]]  # for each sequence: the row after its last id, then the row after each draft token


@dataclass(frozen=True)
class _Segment:
    """Consecutive tokens of one sequence whose keys and values are still to be computed."""

    tokens: list[int]
    path: np.ndarray  # the slots from the root to the last of them

    @property
    def positions(self) -> np.ndarray:
        return np.arange(len(self.path) - len(self.tokens), len(self.path))

    @property
    def slots(self) -> np.ndarray:
        return self.path[-len(self.tokens) :]


class TreeCache:
    """A KV cache with prefix sharing: a trie of tokens, in which each distinct prefix is computed once.

    Each node has a slot, which is its row in the tables of keys, of values and of last hidden states.

    Args:
        capacity: past this many tokens, those that were used longest ago are evicted, unless a running sequence
            needs them.
        max_batch_tokens: about the most tokens in one forward pass. A longer prefill is chunked.
    """

    def __init__(self, model: Any, capacity: int, max_batch_tokens: int) -> None:
        self.tokens_computed = 0
        self._model = model
        self._device = model.device
        self._capacity = capacity
        self._max_batch_tokens = max_batch_tokens

        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._free_slots: list[int] = []
        self._passes = 0
        self._last_used = np.zeros(0, np.int64)  # by slot, the number of the last pass with it on a sequence's path
        self._num_slots = 0  # in use or free
        self._tables: dict[tuple[str, int], Tensor] = {}  # (kind, layer) -> [slots, ...]

    def next_logits(self, sequences: Sequence[DecodeSequence]) -> NextLogits:
        """Computes the tokens that the trie lacks, and returns the logits after each sequence and its draft."""
        self._passes += 1
        if len(self._children) > self._capacity:
            self._evict(sequences)

        # Sorted, so that sequences with a common prefix are neighbours and share attention blocks.
        segments = []
        for sequence in sorted(sequences, key=lambda sequence: sequence.ids):
            segments += self._insert(sequence)
        self._mark_used([sequence.slots for sequence in sequences])
        for chunk in _group_segments(segments, self._max_batch_tokens, max_segments=len(segments)):
            self._forward(chunk)

        row_of_slot: dict[int, int] = {}
        rows = []
        for sequence in sequences:
            length = len(sequence.ids)
            last_slots = sequence.slots[length - 1 :].tolist()  # of its last id and of its draft
            rows.append([row_of_slot.setdefault(slot, len(row_of_slot)) for slot in last_slots])
            sequence.slots = sequence.slots[:length]  # the draft may be rejected

        slots = upload(list(row_of_slot), self._device, np.int64)
        hidden = self._tables[HIDDEN_TABLE].index_select(0, slots)  # [rows, hidden]
        return NextLogits(head.logits(self._model, hidden), rows)

    def _insert(self, sequence: DecodeSequence) -> list[_Segment]:
        """Walks the sequence's latest tokens down the trie, and returns the nodes that this adds."""
        ids = [*sequence.ids, *sequence.draft]
        parent = int(sequence.slots[-1]) if len(sequence.slots) else ROOT
        slots = []
        num_added = 0
        for token in ids[len(sequence.slots) :]:
            slot = self._children.get((parent, token))
            if slot is None:
                slot = self._allocate_slot()
                self._children[parent, token] = slot
                num_added += 1
            slots.append(slot)
            parent = slot
        sequence.slots = np.concatenate([sequence.slots, np.array(slots, np.int64)])

        segments = []
        for start in range(len(ids) - num_added, len(ids), BLOCK_TOKENS):
            end = start + BLOCK_TOKENS
            segments.append(_Segment(ids[start:end], sequence.slots[:end]))
        return segments

    def _allocate_slot(self) -> int:
        if self._free_slots:
            return self._free_slots.pop()
        self._num_slots += 1
        return self._num_slots - 1

    def _mark_used(self, paths: Sequence[np.ndarray]) -> None:
        self._last_used = np.pad(self._last_used, (0, self._num_slots - len(self._last_used)))
        self._last_used[np.concatenate(paths)] = self._passes

    def _cached_path(self, sequence: DecodeSequence) -> np.ndarray:
        """The slots of the sequence's longest prefix in the trie. For a new turn, that is its episode so far."""
        path = sequence.slots.tolist()
        for token in sequence.ids[len(path) :]:
            slot = self._children.get((path[-1] if path else ROOT, token))
            if slot is None:
                break
            path.append(slot)
        return np.array(path, np.int64)

    def _evict(self, sequences: Sequence[DecodeSequence]) -> None:
        """Frees the least recently used slots. Episodes that are away at their tools will come back for theirs.

        A parent is used whenever its child is, so no node outlives its parent.
        """
        self._mark_used([self._cached_path(sequence) for sequence in sequences])
        newest_first = np.sort(self._last_used[list(self._children.values())])[::-1]
        last_evicted_pass = min(newest_first[int(KEPT_SHARE * self._capacity)], self._passes - 1)
        is_kept = (self._last_used > last_evicted_pass).tolist()

        self._free_slots += [slot for slot in self._children.values() if not is_kept[slot]]
        self._children = {edge: slot for edge, slot in self._children.items() if is_kept[slot]}

    def _forward(self, segments: Sequence[_Segment]) -> None:
        """One forward pass, which fills the segments' slots in every table."""
        columns = [
            np.concatenate([segment.tokens for segment in segments]),
            np.concatenate([segment.positions for segment in segments]),
            np.concatenate([segment.slots for segment in segments]),
        ]
        tokens, positions, slots = upload(columns, self._device, np.int64)  # each [tokens], in one copy

        def store(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            all_keys = self._write(("key", layer), slots, key)
            all_values = self._write(("value", layer), slots, value)
            return all_keys, all_values

        blocks = [_attention_block(group) for group in _group_segments(segments, BLOCK_TOKENS, BLOCK_SEGMENTS)]
        layout_class = CascadeBlocks if self._device.type == "cpu" else BatchedBlocks
        layout = layout_class(blocks, self._device, store)
        output = self._model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        self._write(HIDDEN_TABLE, slots, output.last_hidden_state[0])
        self.tokens_computed += len(tokens)

    def _write(self, name: tuple[str, int], slots: Tensor, values: Tensor) -> Tensor:
        """Writes `values`, [tokens, ...], to the rows `slots` of a table, and returns the whole table."""
        table = self._tables.get(name, values[:0])
        if len(table) < self._num_slots:
            larger = values.new_empty(self._num_slots * 3 // 2 + SPARE_SLOTS, *values.shape[1:])
            larger[: len(table)] = table
            self._tables[name] = larger
            table = larger
        return table.index_copy_(0, slots, values)


def _group_segments(segments: Sequence[_Segment], max_tokens: int, max_segments: int) -> Iterator[list[_Segment]]:
    """Groups consecutive segments within both limits. A segment longer than `max_tokens` goes alone."""
    group: list[_Segment] = []
    num_tokens = 0
    for segment in segments:
        is_full = num_tokens + len(segment.tokens) > max_tokens or len(group) == max_segments
        if group and is_full:
            yield group
            group = []
            num_tokens = 0
        group.append(segment)
        num_tokens += len(segment.tokens)
    if group:
        yield group


def _attention_block(segments: Sequence[_Segment]) -> Block:
    """The segments' tokens as queries. Each attends to itself and to the earlier tokens on its own path."""
    key_slots = np.unique(np.concatenate([segment.path for segment in segments]))  # [keys], sorted
    key_positions = np.empty_like(key_slots)
    on_path = np.zeros((len(segments), len(key_slots)), bool)
    for index, segment in enumerate(segments):
        columns = np.searchsorted(key_slots, segment.path)
        on_path[index, columns] = True
        key_positions[columns] = np.arange(len(columns))

    query_positions = np.concatenate([segment.positions for segment in segments])  # [queries]
    lengths = [len(segment.tokens) for segment in segments]
    is_causal = key_positions <= query_positions[:, None]
    visible = on_path.repeat(lengths, axis=0) & is_causal  # [queries, keys]
    return Block(key_slots, visible, query_positions, key_positions)
