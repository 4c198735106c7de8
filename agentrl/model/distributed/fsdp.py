"""The policy under FSDP2, which splits each weight over the ranks and gathers a layer's weights while it runs."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from agentrl.config.settings import ComputeSettings
from agentrl.errors import InputError
from agentrl.model import loading
from agentrl.model.distributed import shards
from agentrl.model.distributed.ranks import Ranks
from agentrl.model.policy import Policy, Read, Row, ScoredRows, Scores
from agentrl.model.recompute import decoder_layers
from agentrl.model.tree.planning import join_bundles, rows_of_bundles, split_by_budget
from agentrl.model.weights import trainable_parameters

_DUMMY_ROW = Row(ids=(0, 0), positions=[1])


class _FsdpRoot(torch.nn.Module):
    """A module whose forward pass is all of `Policy.score`.

    FSDP gathers a module's weights around its forward pass, and the policy uses the head outside of the model's own.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], Scores]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        scores = score()
        return scores.states, scores.logprobs, scores.entropy, scores.balance  # FSDP hooks its backward pass on these


class ShardedPolicy(Policy):
    """A policy whose weights are sharded for training. Every rank must make the same calls.

    The `plain` policy from which it is made stays beside it, for sampling, sending and saving: see `gather_full`.
    A rank that does none of those passes `keep_plain=False`, which frees that policy's weights.
    """

    def __init__(self, plain: Policy, compute: ComputeSettings, ranks: Ranks, keep_plain: bool = True) -> None:
        vars(self).update(vars(plain))  # in place of `Policy.__init__`, which would load and probe the model again
        self._plain = plain
        self._keeps_plain = keep_plain
        self._plain_is_current = True
        self._sharded_compute = compute
        self._ranks = ranks

        self.device, _ = loading.choose_device(compute)
        if self.dtype == torch.float16:
            raise InputError("compute.precision: FSDP needs fp32 or bf16, not fp16")

        self.model = loading.copy_sharing_weights(plain.model)
        self._root = self._shard_model()
        self.parameters = trainable_parameters(self.model)
        self._enable_compiled_kernels(compute)

        if not keep_plain:
            for parameter in plain.model.parameters():
                parameter.data = parameter.new_empty(0)

    def _shard_model(self) -> Any:
        """Shard each decoder layer as a unit, and all other weights as the root's. Returns the root."""
        options: dict[str, Any] = {"mesh": init_device_mesh(self.device.type, (self._ranks.world_size,))}
        if "parameters" in self._sharded_compute.offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=self.device.type == "cuda")

        precision = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for layer in decoder_layers(self.model):
            fully_shard(layer, mp_policy=precision, **options)

        root = _FsdpRoot(self.model)
        fully_shard(root, reshard_after_forward=False, **options)
        return root

    def wrap_like(self, other: Policy) -> Policy:
        """Another policy, sharded as this one is. It can only be trained: no plain copy of it is kept."""
        return ShardedPolicy(other, self._sharded_compute, self._ranks, keep_plain=False)

    def mark_updated(self) -> None:
        """Note that the plain policy's weights are out of date."""
        self._plain_is_current = False

    @torch.no_grad()
    def gather_full(self) -> Policy:
        """The plain policy, with its trained weights brought up to date on the ranks that keep it."""
        if not self._plain_is_current:
            for name, parameter in self.parameters.items():
                full = shards.gather_full(parameter)  # every rank takes part
                if self._keeps_plain:
                    self._plain.parameters[name].copy_(full)
            self._plain_is_current = True
        return self._plain

    def score(self, rows: Sequence[Row], temperature: float = 1.0, read: Read = "logprobs") -> Scores:
        """`Policy.score`, inside the root's forward pass."""
        states, logprobs, entropy, balance = self._root(lambda: Policy.score(self, rows, temperature, read))
        return Scores(states, logprobs, entropy, balance)

    def score_micro_batches(
        self, rows: Sequence[Row], temperature: float = 1.0, read: Read = "logprobs", bundle: int = 1
    ) -> Iterator[ScoredRows]:
        """`Policy.score_micro_batches`, in step with the other ranks.

        Every pass exchanges weights with all ranks, so all must run the same passes. That is why no prefix gets a pass
        of its own here, and why a rank with fewer micro-batches than another adds dummy ones.
        """
        micro_batches = self._split(rows, bundle)
        most_micro_batches = max(self._ranks.all_gather(len(micro_batches)))

        for indices in micro_batches:
            yield ScoredRows(indices, self.score([rows[index] for index in indices], temperature, read))
        for _ in range(most_micro_batches - len(micro_batches)):
            self._run_dummy_micro_batch(temperature, read, bundle)
        self._root.reshard()

    def _split(self, rows: Sequence[Row], bundle: int) -> list[list[int]]:
        """The row indices of each micro-batch."""
        bundles = join_bundles([row.inputs for row in rows], shareable=[0] * len(rows), size=bundle)
        if self.uses_tree:
            micro_batches = split_by_budget(bundles.rows, self.budget)
        else:
            micro_batches = [[index] for index in range(len(bundles.rows))]
        return [rows_of_bundles(micro_batch, bundle) for micro_batch in micro_batches]

    def _run_dummy_micro_batch(self, temperature: float, read: Read, bundle: int) -> None:
        """Take part in the other ranks' forward and backward pass, adding nothing to the gradient or the counts."""
        tokens_computed = self.tokens_computed
        scores = self.score([_DUMMY_ROW] * bundle, temperature, read)
        if torch.is_grad_enabled():
            output = scores.states if read == "states" else scores.logprobs
            (0 * output.sum()).backward()
        self.tokens_computed = tokens_computed
