"""The model under training, and the log-probs that it gives to rows of tokens.

Rows are scored on the tree of their distinct prefixes, which `agentrl.model.tree` explains. For a model that the tree
can't serve, each row runs alone.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from agentrl.chat.masks import Mask
from agentrl.config.settings import ComputeSettings, LoraSettings
from agentrl.errors import InputError
from agentrl.model import fast_paths, head
from agentrl.model.context import rope_threshold
from agentrl.model.cpu import bf16
from agentrl.model.device import upload
from agentrl.model.lora import Layers
from agentrl.model.masks import masked
from agentrl.model.moe import load_balancing_loss
from agentrl.model.recompute import activation_checkpointing
from agentrl.model.support import refusing_on_failure
from agentrl.model.tree.attention import AttentionLayout, Blocks, HeadShape, KeyValueStore
from agentrl.model.tree.flex import FlexLayout
from agentrl.model.tree.planning import Fork, Plan, join_bundles, plan_micro_batches, rows_of_bundles
from agentrl.model.tree.shared_prefix import SharedPrefix
from agentrl.model.tree.trie import Ids, Tree
from agentrl.model.weights import Weights
from agentrl.system.memory import return_freed_memory

log = logging.getLogger(__name__)

# How much of `Scores` the caller reads with a gradient. With "states" the head need not run. With "logprobs" the
# entropy is computed too, but only with "entropy" does it have a gradient.
Read = Literal["states", "logprobs", "entropy"]


@dataclass(frozen=True)
class Row:
    """A sequence of tokens, and which of them to score. The token at a position is scored given all before it."""

    ids: Ids
    positions: Sequence[int]  # indices into `ids`, from 1 on
    instead: Ids | None = None  # one id for each position, to score there in place of the row's own
    masks: Callable[[], Sequence[Mask]] | None = None  # gives one for each position, if it was sampled under a grammar

    @property
    def targets(self) -> Sequence[int]:
        """The id to score at each position."""
        if self.instead:
            return self.instead
        return [self.ids[position] for position in self.positions]

    @property
    def inputs(self) -> Ids:
        """The ids that go through the model. The last token predicts nothing."""
        return self.ids[:-1]


def _masks_of(rows: Sequence[Row]) -> list[Mask]:
    """One for each position of the rows, or none if no row has any."""
    if not any(row.masks for row in rows):
        return []
    return [mask for row in rows for mask in (row.masks() if row.masks else [None] * len(row.positions))]


@dataclass(frozen=True)
class Scores:
    """The model's outputs for some rows. The positions of all rows are joined, row after row."""

    states: Tensor  # [positions, hidden]: the last hidden state before each position
    logprobs: Tensor  # [positions]: of each target. It may be empty if only states are read.
    entropy: Tensor  # [positions]: of the distribution at each position. Likewise.
    balance: Tensor | None  # [rows]: an MoE model's load-balancing loss


class ScoredRows(NamedTuple):
    """One micro-batch of `Policy.score_micro_batches`."""

    indices: list[int]  # which of the rows it holds
    scores: Scores  # of those rows, in that order


class _PlannedPass(NamedTuple):
    bundles: list[int]
    prefix: SharedPrefix | None  # which has been computed, and with which all of their rows start


class Policy(Weights):
    """A model that scores rows of tokens, with gradients. It takes the arguments of `Weights`.

    Attributes:
        uses_tree: whether rows share their common prefixes. If not, each runs alone.
        budget: how many tokens a micro-batch may have.
        context: the most tokens in a row, if longer ones would change the model's rotary embedding.
        tokens_computed: how many tokens have ever gone through the model.
        has_bf16_products: whether the frozen weights are multiplied in bf16, though `dtype` is fp32.
        head_shapes: those of each layer, if it uses the tree.
        experts_per_token: 0, unless the model is a mixture of experts.
    """

    def __init__(
        self,
        name: str,
        lora: LoraSettings,
        compute: ComputeSettings,
        base: Any = None,
        layers: Layers | None = None,
        **options: bool,
    ) -> None:
        super().__init__(name, lora, compute, base, layers, **options)
        self.config = self.model.config.get_text_config()
        self.experts_per_token: int = getattr(self.config, "num_experts_per_tok", None) or 0
        self.context = rope_threshold(self.config)
        self.has_bf16_products = False
        self.head_shapes: list[HeadShape] = []
        self.tokens_computed = 0
        self.budget = compute.micro_batch_tokens
        self._always_recompute = compute.activation_checkpointing
        self.make_layout: Callable[[Tree, torch.device, int, KeyValueStore | None], AttentionLayout] = Blocks.of

        fast_paths.choose_plain_attention(self.model)
        with refusing_on_failure(self.name), torch.no_grad():
            expected = self._probe_rows()
        self.uses_tree = fast_paths.try_tree_attention(self.model, self.dtype, expected, self._check_and_probe_tree)
        if self.device.type == "cpu" and self.dtype == torch.float32:
            fast_paths.try_fusion(self.model, self._probe_tree if self.uses_tree else self._probe_rows)
        self._enable_compiled_kernels(compute)

    def halve_frozen_weights(self, may_round: bool = True) -> None:
        """On a CPU, store them in bf16 if that holds them. The model must then not be merged.

        If it `may_round`, and the processor is faster at that, they are multiplied in bf16 too.
        """
        is_base_frozen = self.lora.rank or not self.parameters
        is_possible = self.uses_tree and is_base_frozen and not self.lora.quantize and not self.experts_per_token
        if is_possible and self.device.type == "cpu" and self.dtype == torch.float32:
            rounds = may_round and bf16.is_fast()
            self.has_bf16_products = fast_paths.try_bf16_weights(self.model, self._probe_tree, rounds) and rounds
            if self.has_bf16_products:
                log.info("Multiplying in bf16, which this processor does faster. --compute.precision fp32 is exact.")
            return_freed_memory()  # the weights in fp32 were loaded by other threads, whose heaps nothing else uses

    def score(self, rows: Sequence[Row], temperature: float = 1.0, read: Read = "logprobs") -> Scores:
        """Score the rows all at once, however many tokens they have."""
        self._check_lengths(rows)
        if self.uses_tree:
            return self._score_tree(rows, temperature, read)
        return self._score_rows(rows, temperature, read)

    def score_micro_batches(
        self, rows: Sequence[Row], temperature: float = 1.0, read: Read = "logprobs", bundle: int = 1
    ) -> Iterator[ScoredRows]:
        """Score the rows in micro-batches that fit the budget. Every `bundle` rows stay together and in their order.

        To train, call backward on each micro-batch before taking the next, and take them all. A prefix that several of
        them share gets its one backward pass after the last of those.

            for indices, scores in policy.score_micro_batches(rows):
                loss(indices, scores.logprobs).backward()
        """
        self._check_lengths(rows)
        if not self.uses_tree:
            for start in range(0, len(rows), bundle):
                indices = list(range(start, start + bundle))
                yield ScoredRows(indices, self.score([rows[index] for index in indices], temperature, read))
            return

        for planned in self._walk_plan(self._plan(rows, bundle)):
            indices = rows_of_bundles(planned.bundles, bundle)
            own_rows = [rows[index] for index in indices]
            yield ScoredRows(indices, self._score_tree(own_rows, temperature, read, planned.prefix))

    def score_by_row(
        self,
        rows: Sequence[Row],
        take: Callable[[Scores], Tensor],
        temperature: float = 1.0,
        *,
        read: Read = "logprobs",
        bundle: int = 1,
    ) -> list[Tensor]:
        """Score the rows in micro-batches, and return one tensor for each row, [its positions].

        `take` turns a micro-batch's scores into one value for each position. A row without positions is not computed.
        """
        results = [torch.zeros(0, device=self.device)] * len(rows)
        scored_indices = [index for index, row in enumerate(rows) if row.positions]
        scored_rows = [rows[index] for index in scored_indices]

        for indices, scores in self.score_micro_batches(scored_rows, temperature, read, bundle):
            lengths = [len(scored_rows[index].positions) for index in indices]
            for index, values in zip(indices, take(scores).split(lengths), strict=True):
                results[scored_indices[index]] = values
        return results

    def check_length(self, tokens: int) -> None:
        """Raises InputError if so many tokens can't go through the model as one row."""
        if self.context and tokens > self.context:
            raise InputError(
                f"{self.name} takes at most {self.context} tokens, and got {tokens}. "
                "Its rotary embedding changes past that length."
            )

    def _check_lengths(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self.check_length(len(row.ids) - 1)

    # These three matter only to a policy whose weights are sharded, which overrides them.

    def gather_full(self) -> "Policy":
        """The policy with all of its weights in this process. Every rank must call it."""
        return self

    def mark_updated(self) -> None:
        """Note that the optimizer has changed the weights, so that `gather_full` must gather them again."""

    def wrap_like(self, other: "Policy") -> "Policy":
        """Another policy, sharded as this one is."""
        return other

    # Micro-batches and their shared prefixes

    @property
    def _room(self) -> int:
        """For how many tokens' activations the budget allows memory. With products in bf16 they take about half."""
        return 2 * self.budget if self.has_bf16_products else self.budget

    def _plan(self, rows: Sequence[Row], bundle: int) -> Plan:
        """Plan the micro-batches. The indices in the plan are those of bundles."""
        inputs = [row.inputs for row in rows]
        shareable = [len(ids) - 1 for ids in inputs]  # all but one, so that each micro-batch has a token to compute
        if self.experts_per_token:
            shareable = [0] * len(rows)  # the balance loss reads every token's routing, which no shared prefix keeps
        bundles = join_bundles(inputs, shareable, bundle)
        return plan_micro_batches(bundles.rows, bundles.shareable, self.budget)

    def _walk_plan(self, plan: Plan, parent: SharedPrefix | None = None) -> Iterator[_PlannedPass]:
        """Yield the plan's micro-batches. A shared prefix runs forward before those below it, and backward after."""
        for item in plan:
            if isinstance(item, Fork):
                prefix = self._compute_prefix(item.prefix, parent)
                yield from self._walk_plan(item.children, prefix)
                prefix.backward()
            else:
                yield _PlannedPass(item, parent)

    def _compute_prefix(self, ids: Ids, parent: SharedPrefix | None) -> SharedPrefix:
        prefix = SharedPrefix(len(ids), parent)
        start = 0 if parent is None else parent.length
        # The prefixes' activations stay in memory while the micro-batches run, which get a quarter of the budget.
        room = self._room - self.budget // 4 - start
        with self.autocast():
            output = self._forward_tree(Tree.of([ids]), start, prefix.record, room)
        prefix.record_states(output.last_hidden_state[0])
        return prefix

    # Forward passes

    def _score_tree(
        self, rows: Sequence[Row], temperature: float, read: Read, prefix: SharedPrefix | None = None
    ) -> Scores:
        """Score the rows in one pass over their tree. If all start with a computed `prefix`, its nodes are left out."""
        tree = Tree.of([row.inputs for row in rows])

        # The token at a position is predicted by the node before it on its row's path.
        nodes_by_row = []
        targets: list[int] = []
        for row, path in zip(rows, tree.paths, strict=True):
            nodes_by_row.append(path[np.array(row.positions) - 1])
            targets.extend(row.targets)
        nodes = np.concatenate(nodes_by_row)  # [positions]

        with self.autocast():
            if prefix is None:
                output = self._forward_tree(tree, 0, None, self._room)
                hidden = output.last_hidden_state[0]  # [nodes, hidden]
            else:
                output = self._forward_tree(tree, prefix.length, prefix.prepend, self._room)
                hidden = prefix.prepend_states(output.last_hidden_state[0])

            if read == "states":
                scored = head.HeadOutput(logprobs=hidden.new_zeros(0), entropy=hidden.new_zeros(0))
            else:
                entropy_grad = read == "entropy"
                scored = head.score_targets(
                    self.model, hidden, nodes, np.array(targets), temperature, entropy_grad, _masks_of(rows)
                )

            states = hidden.index_select(0, self._upload(nodes))
            return Scores(states, scored.logprobs, scored.entropy, self._balance_loss(output, tree.paths))

    def _score_rows(self, rows: Sequence[Row], temperature: float, read: Read) -> Scores:
        """Score each row in a pass of its own, through the model's own attention and head."""
        with self.autocast():
            by_row = [self._score_row(row, temperature, read) for row in rows]
            balances = [scores.balance for scores in by_row if scores.balance is not None]
            return Scores(
                states=torch.cat([scores.states for scores in by_row]),
                logprobs=torch.cat([scores.logprobs for scores in by_row]),
                entropy=torch.cat([scores.entropy for scores in by_row]),
                balance=torch.cat(balances) if balances else None,
            )

    def _score_row(self, row: Row, temperature: float, read: Read) -> Scores:
        predicting = self._upload(row.positions) - 1  # [positions]
        # The last of `output.hidden_states` is not always what the head reads: Gemma 3n has several streams there.
        head_inputs: list[Tensor] = []

        def keep_predicting(_: Any, inputs: tuple[Tensor]) -> Tensor:
            head_inputs.append(inputs[0][:, predicting])
            return head_inputs[0]

        output_head = self.model.get_output_embeddings()
        with output_head.register_forward_pre_hook(keep_predicting), head.unrounded_logits(self.model):
            output = self._forward(self.model, row.inputs, self._room)
        self.tokens_computed += len(row.inputs)

        logits = masked(output.logits[0].float() / temperature, _masks_of([row]))  # [positions, vocab]
        logit_rows = self._upload(range(len(logits)))
        scored = head.score_logits(logits, logit_rows, self._upload(row.targets), entropy_grad=read == "entropy")

        states = head_inputs[0][0]
        path = np.arange(len(row.inputs))
        return Scores(states, scored.logprobs, scored.entropy, self._balance_loss(output, [path]))

    def _forward_tree(self, tree: Tree, start: int, store: KeyValueStore | None, room: int) -> Any:
        """Run the model, without its head, over the nodes from `start` on. `store` has the earlier nodes' keys."""
        self.tokens_computed += len(tree) - start
        return self._forward(
            self.model.base_model,
            tree.tokens[start:],
            room,
            position_ids=self._upload(tree.depth[start:])[None],
            layout=self.make_layout(tree, self.device, start, store),
        )

    def _forward(self, module: Any, ids: Ids | np.ndarray, room: int, **options: Any) -> Any:
        """Run the model or its body over one sequence, and return transformers' output.

        There is `room` for the activations of so many tokens. Past that, enough layers get activation checkpointing.
        """
        if self.experts_per_token:
            options["output_router_logits"] = True
        recompute = torch.is_grad_enabled() and (self._always_recompute or len(ids) > room)
        kept_share = 0.0 if self._always_recompute else max(room, 0) / len(ids)
        with activation_checkpointing(self.model, kept_share) if recompute else contextlib.nullcontext():
            return module(input_ids=self._upload(ids)[None], use_cache=False, **options)

    def _balance_loss(self, output: Any, paths: Sequence[np.ndarray]) -> Tensor | None:
        router_logits = getattr(output, "router_logits", None)
        if not router_logits:
            return None
        return load_balancing_loss(router_logits, self.experts_per_token, paths)

    def _upload(self, integers: Any) -> Tensor:
        return upload(integers, self.device, np.int64)

    # What `fast_paths` needs to choose for this model

    def _probe(self) -> list[Row]:
        return [Row(ids, range(1, len(ids))) for ids in fast_paths.probe_ids(self.config.vocab_size)]

    def _probe_rows(self) -> Tensor:
        return self._score_rows(self._probe(), temperature=1.0, read="logprobs").logprobs

    def _probe_tree(self) -> Tensor:
        return self._score_tree(self._probe(), temperature=1.0, read="logprobs").logprobs

    def _check_and_probe_tree(self) -> Tensor:
        with self.autocast():
            self.head_shapes = fast_paths.head_shapes(self.model)
        return self._probe_tree()

    def _enable_compiled_kernels(self, compute: ComputeSettings) -> None:
        """Turn on FlexAttention and compiled MLPs, where the settings ask for them and the model allows them."""
        if self.device.type == "cuda":
            fast_paths.avoid_cudnn_attention()
        if compute.flex_attention and self.uses_tree and self.device.type == "cuda":
            unfit = fast_paths.unfit_for_flex_attention(self.head_shapes, self.device, self.dtype)
            self.make_layout = functools.partial(FlexLayout, unfit=unfit) if unfit else FlexLayout
        if compute.compile and not self.experts_per_token:
            fast_paths.compile_mlps(self.model)
