"""What a kind of inference server must provide: its routes (`ServerApi`) and a way to load weights (`WeightTransfer`).

Their methods raise `TransientError` where another try may succeed and `RunError` otherwise, as `HttpClient` does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, Protocol

from agentrl.engines.engine import SamplingParams
from agentrl.engines.remote.client import HttpClient
from agentrl.episode import Json, TopLogprobs

if TYPE_CHECKING:
    from agentrl.model.policy import Policy


@dataclass(frozen=True)
class ServedModel:
    """What a server says about the model that it holds."""

    path: str
    model_type: str | None  # as in transformers' config, if the server tells
    weights_label: str  # the label that came with its base weights
    dtype: str | None = None  # as in "bfloat16", if the server tells


@dataclass(frozen=True)
class GenerationRequest:
    """One try at one reply."""

    request_id: str
    prompt_ids: tuple[int, ...]
    sampling: SamplingParams
    adapter: str | None  # the name of the LoRA adapter to sample with, or None for the base weights


@dataclass(frozen=True)
class Generation:
    """A server's reply, or a piece of a streamed one, which the engine has yet to check."""

    output_ids: tuple[int, ...]  # the stop token included
    logprobs: tuple[float, ...]  # at the sampling temperature
    logprob_ids: tuple[int, ...]  # the tokens that the server says the log-probs are for
    finish: Literal["stop", "length"] | None  # None in all pieces but the last
    weights_label: str | None  # of the base weights that sampled it, or None if the request named an adapter
    top_logprobs: tuple[TopLogprobs, ...] = ()
    start: int | None = None  # where a piece begins in the reply, if not after the one before

    def joined(self, piece: "Generation") -> "Generation":
        """The reply so far, with its next piece."""
        return replace(
            piece,
            output_ids=self.output_ids[: piece.start] + piece.output_ids,
            logprobs=self.logprobs[: piece.start] + piece.logprobs,
            logprob_ids=self.logprob_ids[: piece.start] + piece.logprob_ids,
            top_logprobs=self.top_logprobs[: piece.start] + piece.top_logprobs,
        )


class ServerApi(Protocol):
    """The routes of one server."""

    client: HttpClient
    generate_route: str

    def is_ready(self) -> bool:
        """Whether the server takes requests. It never raises."""

    def served_model(self) -> ServedModel:
        """Which model the server holds."""

    def max_context(self) -> int | None:
        """The most tokens that it takes in one sequence, if it tells."""

    def prompt_logprobs(self, ids: Sequence[int]) -> list[float]:
        """The log-prob of each id but the first, under the base weights and at temperature 1."""

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of the ids, special tokens included. A server that was started without its tokenizer refuses."""

    def generation_body(self, request: GenerationRequest) -> Json:
        """What to send to `generate_route`. It asks for a stream if the request has an `on_progress`."""

    def parse_generation(self, request: GenerationRequest, reply: Any) -> Generation:
        """Reads that route's reply, or one event of it. An unknown form may raise `LookupError` or `TypeError`."""

    async def abort(self, request_id: str) -> None:
        """Stops sampling for one request."""

    def abort_all(self, id_prefix: str) -> None:
        """Stops sampling for every request whose id starts so."""

    def wait_until_idle(self) -> None:
        """Returns once no request, finished or aborted, stands in the way of an update."""

    def sleep(self, include_weights: bool) -> None:
        """Frees the device memory of the KV cache, and of the weights too if asked."""

    def wake_up(self, include_weights: bool) -> None:
        """Undoes `sleep`, once. Weights that were freed are delivered again afterwards."""


class WeightTransfer(Protocol):
    """A way to get weights to servers. They are staged once, then delivered to each server and to any that returns."""

    label: str
    """The name of the staged weights, or "" before the first `stage`."""
    replaces_base: bool
    """Whether they overwrite the server's base weights. If not, they are an adapter, which requests name by `label`."""
    is_concurrent: bool
    """Whether `deliver` may run for several servers at once, in threads."""

    def stage(self, policy: "Policy", label: str) -> None:
        """Takes a snapshot of the policy's weights."""

    def deliver(self, client: HttpClient) -> None:
        """Makes one server sample from the staged weights, with nothing left in its KV cache from earlier ones."""

    def detach(self, client: HttpClient) -> None:
        """Removes from a server what would be in the way of its next user. It never raises."""

    def close(self) -> None:
        """Deletes the snapshot."""
