"""The interface between rollouts and whatever samples tokens for them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from agentrl.chat.masks import Grammar
from agentrl.episode import Turn

if TYPE_CHECKING:
    from agentrl.model.policy import Policy


@dataclass(frozen=True)
class SamplingParams:
    """How to sample one reply.

    Only the local engine reads `ends`, `top_p` and `given`, which no rollout sets. Of a run's rollouts, only a search
    sets `top_k`, because the trainer checks the distribution that the others' tokens were sampled from.
    """

    temperature: float  # 0 is greedy, with log-probs at temperature 1
    max_new_tokens: int
    stop_ids: frozenset[int]  # each ends the reply, and is kept as its last token
    seed: int = 0
    group: int = 0  # the index of the rollout's group in its batch
    ends: Callable[[Sequence[int]], bool] | None = None  # whether the output ids so far are a complete reply
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    grammar: Grammar | None = None  # tokens that it forbids are masked before all else, and so before the log-probs
    top_logprobs: int = 0  # how many of the likeliest tokens to report at each place
    on_progress: Callable[[Turn], None] | None = None  # gets the unfinished reply whenever that has grown
    given: tuple[int, ...] = ()  # the `max_new_tokens` ids of the reply, which is then only scored, from the KV cache


class Engine(Protocol):
    """Samples replies from the policy: token ids in, token ids and their log-probs out.

    A training step calls `update_weights`, then `generate` for many episodes at once, then `idle` and
    `release_memory` before the gradient update.
    """

    context: int | None
    """The most tokens that it takes in one sequence, if it has a limit of its own."""
    remote: bool
    """Whether it has its own copy of the weights, and so can sample while the trainer updates them."""

    async def generate(self, ids: tuple[int, ...], sampling: SamplingParams) -> Turn:
        """Samples one reply to the prompt `ids`. Many calls may be under way at once."""

    def episode(self) -> AbstractContextManager[object]:
        """Spans one episode, so that the engine knows how many may still ask for a reply."""

    async def update_weights(self, policy: "Policy", version: int) -> None:
        """Makes later replies come from the policy's current weights. Repeating a version costs nothing."""

    async def pause(self) -> None:
        """Called before an update during which episodes stay open. Their replies may wait until `update_weights`."""

    def prime_speculation(self, turns: Sequence[Turn]) -> None:
        """Hints that later replies will resemble these. It may speed up sampling, but never changes the tokens."""

    def idle(self) -> None:
        """Called when a batch is over. Frees the memory that only sampling needs."""

    def release_memory(self) -> None:
        """Called before an update. An engine on the trainer's device may free all its memory until `update_weights`."""
