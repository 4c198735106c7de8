"""The KV cache of the token tree. It runs the model on the new tokens of some sequences, and returns the next logits.

Prefill and decode are the same call: a sequence's new tokens are its whole prompt at first, and then its last token.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.engines.local.graphs import Capture, GraphedPasses, RefusingHostReads, warn_of_no_graphs
from agentrl.errors import brief
from agentrl.model import fast_paths, head
from agentrl.model.device import upload
from agentrl.model.tree.attention import AttentionLayout, Block
from agentrl.model.tree.batched import BatchedBlocks
from agentrl.model.tree.cascade import CascadeBlocks
from agentrl.model.tree.fixed import BLOCK_QUERIES, FixedBlocks, FixedInputs, FixedShape
from agentrl.model.tree.trie import count_distinct_tokens

ROOT = -1  # stands for the parent's slot of a sequence's first token
BLOCK_TOKENS = 128  # the most queries in one attention block
BLOCK_SEGMENTS = 4  # more in one block would attend mostly to each other's keys, only to mask them
FEW_KEYS = 256  # to mask so many costs less than a block of one's own
STRIDE = 64  # a prompt is looked up so many tokens at a time
FIRST_SLOTS = 1024
TABLE_GROWTH = 4  # few steps, since each leaves the last table's memory behind
KEPT_SHARE = 0.95  # of the capacity, after an eviction. The rest is room, so that not every pass evicts.
PASS_RANK = 2**32  # more than any depth
TRIE_BYTES = 250  # what Python keeps for a node
MAX_GRAPHED_TOKENS = 512  # in a larger pass, the arithmetic outweighs the launches
MAX_PADDED_KEYS = 4  # times the capacity, in a fixed shape. Each layer copies so many.
HIDDEN_TABLE = ("hidden", 0)


@dataclass(eq=False)
class DecodeSequence:
    """A prompt and the tokens sampled after it so far, with its place in the KV cache."""

    ids: list[int]
    # For TreeCache:
    draft: Sequence[int] = ()  # speculated tokens, whose logits are wanted too
    slots: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # of the ids that are cached

    def leave_cache(self) -> None:
        """For a sequence that sits out some passes, in which its slots may go to others."""
        self.draft = ()
        self.slots = self.slots[:0]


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

    def part(self, start: int, stop: int) -> "_Segment":
        """Those of its tokens."""
        return _Segment(self.tokens[start:stop], self.path[: len(self.path) - len(self.tokens) + stop])

    def common_length(self, other: "_Segment") -> int:
        """How many slots the two paths share."""
        length = min(len(self.path), len(other.path))
        return int(np.count_nonzero(self.path[:length] == other.path[:length]))  # paths that part never meet again


class TreeCache:
    """A KV cache with prefix sharing: a trie of tokens, in which each distinct prefix is computed once.

    Each node has a slot, which is its row in the tables of keys, of values and of last hidden states.

    Args:
        capacity: past this many tokens, those that were used longest ago are evicted, unless a running sequence
            needs them.
        max_batch_tokens: about the most tokens in one forward pass. A longer prefill is chunked.
        capture: makes a graph of a pass. With it, small passes are padded to a few fixed shapes, and replayed.

    Attributes:
        tokens_in_use: how many the sequences of the last pass have.
    """

    def __init__(self, model: Any, capacity: int, max_batch_tokens: int, capture: Capture | None = None) -> None:
        self.graphs = GraphedPasses(model.device, capture) if capture else None
        self.tokens_computed = 0
        self.tokens_in_use = 0
        self.capacity = capacity
        self._model = model
        self._device = model.device
        self._max_batch_tokens = max_batch_tokens

        self._children: dict[tuple[int, int], int] = {}  # (parent's slot, token) -> slot
        self._edges: list[tuple[int, int]] = []  # by slot, its key in `_children`
        self._strides: dict[tuple[int, ...], list[int]] = {}  # (parent's slot, *tokens) -> their slots
        self._free_slots: list[int] = []
        self._passes = 0
        self._ranks = np.zeros(0, np.int64)  # by slot: the lowest are evicted first. 0 if it is free.
        self._tables: dict[tuple[str, int], Tensor] = {}  # (kind, layer) -> [slots, ...]

    @classmethod
    def measure(cls, model: Any) -> tuple[int, int]:
        """The bytes for each token, and 0 for a sequence as such. A model's layers may differ, and share their keys."""
        probe = cls(model, capacity=1, max_batch_tokens=1)
        probe.next_logits([DecodeSequence([0])])
        return TRIE_BYTES + sum(table[0].nbytes for table in probe._tables.values()), 0

    def holds(self, rows: Sequence[Sequence[int]], room: int) -> bool:
        """Whether these ids take no more than `room` of the capacity."""
        return sum(map(len, rows)) <= room or count_distinct_tokens(rows) <= room

    def next_logits(self, sequences: Sequence[DecodeSequence]) -> NextLogits:
        """Computes the tokens that the trie lacks, and returns the logits after each sequence and its draft."""
        self._passes += 1
        # Sorted, so that sequences with a common prefix are neighbours and share attention blocks.
        in_order = sorted(sequences, key=lambda sequence: sequence.ids)
        for sequence in in_order:
            self._find_cached(sequence)
        self._make_room(in_order)

        segments = []
        for sequence in in_order:
            segments += self._insert(sequence)
        self.tokens_in_use = self._mark_used(sequences)
        for chunk in _group_segments(segments, self._max_batch_tokens):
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

    def _find_cached(self, sequence: DecodeSequence) -> None:
        """Gives a new sequence the slots of its longest prefix in the trie. For a turn, that is its episode so far."""
        if len(sequence.slots):
            return
        path = [ROOT]
        for start in range(0, len(sequence.ids), STRIDE):
            stride = (path[-1], *sequence.ids[start : start + STRIDE])
            slots = self._strides.get(stride) or self._walk(*stride)
            path += slots
            if len(slots) < STRIDE:
                break
            self._strides[stride] = slots
        sequence.slots = np.array(path[1:], np.int64)

    def _walk(self, parent: int, *tokens: int) -> list[int]:
        """The slots of as many of the tokens as the trie has below `parent`."""
        slots = []
        for token in tokens:
            if (parent, token) not in self._children:
                break
            parent = self._children[parent, token]
            slots.append(parent)
        return slots

    def _insert(self, sequence: DecodeSequence) -> list[_Segment]:
        """Walks the sequence's latest tokens down the trie, and returns the nodes that this adds."""
        tokens = [*sequence.ids[len(sequence.slots) :], *sequence.draft]
        parent = int(sequence.slots[-1]) if len(sequence.slots) else ROOT
        slots = self._walk(parent, *tokens)
        new_tokens = tokens[len(slots) :]
        for token in new_tokens:
            slots.append(self._add_node((slots[-1] if slots else parent, token)))
        sequence.slots = np.concatenate([sequence.slots, np.array(slots, np.int64)])

        added = _Segment(new_tokens, sequence.slots)
        return [added.part(start, start + BLOCK_TOKENS) for start in range(0, len(new_tokens), BLOCK_TOKENS)]

    def _add_node(self, edge: tuple[int, int]) -> int:
        if self._free_slots:
            slot = self._free_slots.pop()
            self._edges[slot] = edge
        else:
            slot = len(self._edges)
            self._edges.append(edge)
        self._children[edge] = slot
        return slot

    def _mark_used(self, sequences: Sequence[DecodeSequence]) -> int:
        """Ranks their slots above all others, and a parent above its children. Returns how many they are."""
        self._ranks = np.pad(self._ranks, (0, len(self._edges) - len(self._ranks)))
        by_depth = self._passes * PASS_RANK - np.arange(max(len(sequence.slots) for sequence in sequences))
        for sequence in sequences:
            self._ranks[sequence.slots] = by_depth[: len(sequence.slots)]
        return int(np.count_nonzero(self._ranks > (self._passes - 1) * PASS_RANK))

    def _make_room(self, sequences: Sequence[DecodeSequence]) -> None:
        """Evicts the ends of the sequences that were used longest ago. An episode may yet come back for the rest."""
        at_most_new = sum(len(sequence.ids) + len(sequence.draft) - len(sequence.slots) for sequence in sequences)
        if len(self._children) + at_most_new <= self.capacity:
            return
        in_use = self._mark_used(sequences)
        new = count_distinct_tokens([[*sequence.ids, *sequence.draft] for sequence in sequences]) - in_use
        if len(self._children) + new <= self.capacity:
            return

        unused = np.flatnonzero((self._ranks > 0) & (self._ranks <= (self._passes - 1) * PASS_RANK))
        excess = len(self._children) + new - int(KEPT_SHARE * self.capacity)
        evicted = unused[self._ranks[unused].argsort(kind="stable")[:excess]]
        self._ranks[evicted] = 0
        for slot in np.sort(evicted)[::-1].tolist():
            del self._children[self._edges[slot]]
            self._free_slots.append(slot)
        self._strides.clear()

    def _forward(self, segments: Sequence[_Segment]) -> None:
        """One forward pass, which fills the segments' slots in every table."""
        columns = [
            np.concatenate([segment.tokens for segment in segments]),
            np.concatenate([segment.positions for segment in segments]),
            np.concatenate([segment.slots for segment in segments]),
        ]
        self.tokens_computed += len(columns[0])
        self._grow_tables()

        if self._run_graphed(segments, columns):
            return

        tokens, positions, slots = upload(columns, self._device, np.int64)  # each [tokens], in one copy
        blocks = [_attention_block(group) for group in _group_segments(segments, BLOCK_TOKENS, _may_share_a_block)]
        layout_class = CascadeBlocks if self._device.type == "cpu" else BatchedBlocks
        self._run(tokens, positions, slots, layout_class(blocks, self._device))

    def _run_graphed(self, segments: Sequence[_Segment], columns: Sequence[np.ndarray]) -> bool:
        """Runs the pass in a fixed shape, if that pays. Returns whether. The first pass makes the tables."""
        if not self.graphs or not self._tables or len(columns[0]) > MAX_GRAPHED_TOKENS:
            return False
        blocks = [_attention_block(group) for group in _cut_evenly(segments)]
        if math.prod(FixedShape.of(blocks)) > MAX_PADDED_KEYS * self.capacity:
            return False

        self.graphs.run(self._run_fixed, columns, blocks)
        if self.graphs.problem:
            warn_of_no_graphs(self.graphs.problem)
            self.graphs = None
        return True

    def _run_fixed(self, inputs: FixedInputs) -> None:
        self._run(inputs.tokens, inputs.positions, inputs.slots, FixedBlocks(inputs))

    def _run(self, tokens: Tensor, positions: Tensor, slots: Tensor, layout: AttentionLayout) -> None:
        def store(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            all_keys = self._write(("key", layer), slots, key)
            all_values = self._write(("value", layer), slots, value)
            return all_keys, all_values

        layout.store = store
        output = self._model.base_model(
            input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
        )
        self._write(HIDDEN_TABLE, slots, output.last_hidden_state[0])

    def _write(self, name: tuple[str, int], slots: Tensor, values: Tensor) -> Tensor:
        """Writes `values`, [tokens, ...], to the rows `slots` of a table, and returns the whole table."""
        if name not in self._tables:
            self._tables[name] = values.new_empty(self._table_length(), *values.shape[1:])
        return self._tables[name].index_copy_(0, slots, values)

    def _grow_tables(self) -> None:
        if not self._tables or len(self._tables[HIDDEN_TABLE]) >= len(self._edges):
            return
        if self.graphs:
            self.graphs.forget()
        for name, table in self._tables.items():
            self._tables[name] = table.new_empty(self._table_length(), *table.shape[1:])
            self._tables[name][: len(table)] = table

    def _table_length(self) -> int:
        needed = len(self._edges)
        if needed > self.capacity:  # one sequence is too long by itself
            return needed + FIRST_SLOTS
        return min(max(TABLE_GROWTH * needed, FIRST_SLOTS), self.capacity)


def _group_segments(
    segments: Sequence[_Segment],
    max_tokens: int,
    may_join: Callable[[list[_Segment], _Segment], bool] = lambda group, segment: True,
) -> Iterator[list[_Segment]]:
    """Groups consecutive segments. A segment longer than `max_tokens` goes alone."""
    group: list[_Segment] = []
    num_tokens = 0
    for segment in segments:
        if group and (num_tokens + len(segment.tokens) > max_tokens or not may_join(group, segment)):
            yield group
            group = []
            num_tokens = 0
        group.append(segment)
        num_tokens += len(segment.tokens)
    if group:
        yield group


def _cut_evenly(segments: Sequence[_Segment]) -> list[list[_Segment]]:
    """Groups of exactly `BLOCK_QUERIES` tokens, but for the last."""
    groups: list[list[_Segment]] = []
    room = 0
    for segment in segments:
        start = 0
        while start < len(segment.tokens):
            if not room:
                groups.append([])
                room = BLOCK_QUERIES
            groups[-1].append(segment.part(start, start + room))
            taken = len(groups[-1][-1].tokens)
            start += taken
            room -= taken
    return groups


def _may_share_a_block(group: list[_Segment], segment: _Segment) -> bool:
    """A block reads its common keys once, but scores each of its queries against the keys of all."""
    common = segment.common_length(group[-1])
    apart = max(len(segment.path), len(group[-1].path)) - common
    return len(group) < BLOCK_SEGMENTS and apart <= max(FEW_KEYS, common // BLOCK_SEGMENTS)


def _attention_block(segments: Sequence[_Segment]) -> Block:
    """The segments' tokens as queries. Each attends to itself and to the earlier tokens on its own path."""
    own_depths = [np.arange(len(segments[0].path))]  # for each segment, those of its keys that the one before lacks
    columns = own_depths.copy()  # for each segment, where its path lies among the block's keys
    for earlier, segment in itertools.pairwise(segments):
        common = segment.common_length(earlier)
        first_column = sum(map(len, own_depths))
        own_depths.append(np.arange(common, len(segment.path)))
        columns.append(np.concatenate([columns[-1][:common], own_depths[-1] - common + first_column]))
    key_slots = np.concatenate([segment.path[own] for segment, own in zip(segments, own_depths, strict=True)])
    key_positions = np.concatenate(own_depths)
    on_path = np.zeros((len(segments), len(key_slots)), bool)
    for row, own_columns in zip(on_path, columns, strict=True):
        row[own_columns] = True

    query_positions = np.concatenate([segment.positions for segment in segments])  # [queries]
    lengths = [len(segment.tokens) for segment in segments]
    is_causal = key_positions <= query_positions[:, None]
    visible = on_path.repeat(lengths, axis=0) & is_causal  # [queries, keys]
    return Block(key_slots, visible, query_positions, key_positions)


def graph_problem(model: Any, dtype: torch.dtype, capture: Capture) -> str | None:
    """Why this model can't decode in graphs, or None if a probe's log-probs are the same with and without them."""
    expected = decode_probe(TreeCache(model, FIRST_SLOTS, FIRST_SLOTS), model)
    try:
        with RefusingHostReads():  # first, since a capture that fails can leave the device in a bad state
            decode_probe(TreeCache(model, FIRST_SLOTS, FIRST_SLOTS), model)
        cache = TreeCache(model, FIRST_SLOTS, FIRST_SLOTS, capture)
        graphs = cache.graphs
        cache.next_logits([DecodeSequence([0])])
        for table in cache._tables.values():
            table[1:] = torch.nan  # its memory may still hold the right values, from the probes above
        fast_paths.check_logprobs(decode_probe(cache, model), expected, dtype)
    except Exception as error:  # an untried architecture can fail in any way
        return brief(error)
    return graphs.problem if graphs else None


def decode_probe(cache: Any, model: Any) -> Tensor:
    """The log-probs of five steps, with prompts of unlike lengths, two equal ones, and one that ends early."""
    first, second, third = fast_paths.probe_ids(model.config.get_text_config().vocab_size)
    sequences = [DecodeSequence(list(ids)) for ids in (first[-3:], second, second, third[-5:])]

    logprobs = []
    for step in range(5):
        output = cache.next_logits(sequences)
        logprobs += [output.logits[row].log_softmax(-1) for [row] in output.rows]
        for index, sequence in enumerate(sequences):
            sequence.ids.append(third[step + index])
        if step == 1:
            del sequences[1]
    return torch.cat(logprobs)
