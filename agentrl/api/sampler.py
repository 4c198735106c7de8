"""Sampling from fixed weights, through the local engine."""

import asyncio
import dataclasses
import itertools
import random
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from agentrl.api.backbone import SEED_BITS, Backbone
from agentrl.api.saved import AdapterShape
from agentrl.config.settings import LoraSettings
from agentrl.engines.engine import Engine, SamplingParams
from agentrl.episode import Turn
from agentrl.errors import InputError
from agentrl.model.lora import Layers
from agentrl.model.policy import Policy, Row

T = TypeVar("T")

MIN_TEMPERATURE = 1e-6
MAX_TEMPERATURE = 1e6
STOP_WINDOW_MARGIN = 2  # tokens that are decoded beyond those that a stop string can span

# The engine tells weights apart by their version, so each sampler gets a new one.
_WEIGHT_VERSIONS = itertools.count()


class ReplyRequest(NamedTuple):
    """What the engine needs to sample one reply."""

    prompt_ids: tuple[int, ...]
    sampling: SamplingParams


def reply_requests(
    backbone: Backbone,
    prompt: Sequence[int],
    samples: int,
    max_tokens: int | None,
    temperature: float,
    stop: str | int | Sequence[str | int],
    seed: int | None,
    top_k: int,
    top_p: float,
) -> list[ReplyRequest]:
    """Checks the options of `Sampler.sample`, and makes a request with a seed of its own for each sample."""
    prompt_ids = backbone.bounds.check_ids(prompt, "the prompt")

    room = backbone.bounds.context - len(prompt_ids)
    if max_tokens is None:
        max_tokens = room
    if not 1 <= max_tokens <= room:
        raise InputError(f"max_tokens is {max_tokens}, and must be at least 1 and at most {room} after this prompt")

    valid_temperature = temperature == 0 or MIN_TEMPERATURE <= temperature <= MAX_TEMPERATURE
    if samples < 1 or not valid_temperature or not 0 < top_p <= 1 or top_k < -1:
        raise InputError("sampling needs samples >= 1, a temperature of 0 or 1e-6 to 1e6, and 0 < top_p <= 1")

    stops = [stop] if isinstance(stop, str | int) else list(stop)
    stop_strings = [item for item in stops if isinstance(item, str)]
    if "" in stop_strings:
        raise InputError("a stop string can't be empty")
    ends = _stop_string_test(backbone.tokenizer, stop_strings) if stop_strings else None

    stop_ids = backbone.stop_ids
    extra_stop_ids = [item for item in stops if not isinstance(item, str)]
    if extra_stop_ids:
        stop_ids = stop_ids.union(backbone.bounds.check_ids(extra_stop_ids, "stop"))

    sampling = SamplingParams(temperature, max_tokens, stop_ids, ends=ends, top_k=top_k, top_p=top_p)
    rng = random.Random(seed)
    requests = []
    for _ in range(samples):
        seeded = dataclasses.replace(sampling, seed=rng.getrandbits(SEED_BITS))
        requests.append(ReplyRequest(prompt_ids, seeded))
    return requests


def _stop_string_test(tokenizer: Any, stop_strings: Sequence[str]) -> Callable[[Sequence[int]], bool]:
    """A function that says whether a reply has just reached one of the strings."""
    # A token has at least one byte, so a string spans no more tokens than it has bytes.
    window = STOP_WINDOW_MARGIN + max(len(string.encode()) for string in stop_strings)

    def reached_stop(output_ids: Sequence[int]) -> bool:
        tail = tokenizer.decode(list(output_ids[-window:]))
        return any(string in tail for string in stop_strings)

    return reached_stop


class FixedWeights:
    """An adapter's weights at one moment. It takes requests whose options differ, as a server's clients send them."""

    def __init__(self, backbone: Backbone, policy: Policy, weights: dict[str, Tensor]) -> None:
        self._backbone = backbone
        self._policy = policy  # it runs with `weights` swapped in
        self._weights = weights
        self._version = next(_WEIGHT_VERSIONS)

    @classmethod
    def load(cls, backbone: Backbone, folder: str | Path | None) -> "FixedWeights":
        """Those of the adapter that is saved in `folder` or, without one, of the base model."""
        if folder is None:
            # The base model is any adapter whose weights are 0.
            policy = backbone.sampler_policy(AdapterShape(LoraSettings(rank=1), Layers()))
            return cls(backbone, policy, {name: torch.zeros_like(value) for name, value in policy.parameters.items()})

        policy = backbone.sampler_policy(backbone.saved_shape(folder))
        policy.restore(Path(folder).expanduser())
        return cls(backbone, policy, policy.snapshot())

    def logprobs(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """For each sequence, the log-probs of all its tokens but the first."""
        rows = []
        for index, sequence in enumerate(sequences):
            ids = self._backbone.bounds.check_ids(sequence, f"sequences[{index}]")
            rows.append(Row(ids, range(1, len(ids))))

        with self._policy.swap_weights(self._weights):
            logprobs_by_row = self._policy.score_by_row(rows, lambda scores: scores.logprobs)
        return [logprobs.tolist() for logprobs in logprobs_by_row]

    def generate(self, groups: Sequence[Sequence[ReplyRequest]]) -> list[list[Turn]]:
        """A reply for each request. All are sent at once, so that the engine can batch them."""

        async def generate_all(engine: Engine) -> list[list[Turn]]:
            return await asyncio.gather(*(generate_group(engine, group) for group in groups))

        return self.with_engine(generate_all)

    def with_engine(self, work: Callable[[Engine], Awaitable[T]]) -> T:
        """Runs the work to its end, with an engine that samples from these weights."""

        async def run() -> T:
            await self._backbone.engine.update_weights(self._policy, self._version)
            return await work(self._backbone.engine)

        with self._policy.swap_weights(self._weights):
            return _run_to_completion(run())


def generate_group(engine: Engine, group: Sequence[ReplyRequest]) -> asyncio.Future[list[Turn]]:
    return asyncio.gather(*(engine.generate(prompt_ids, sampling) for prompt_ids, sampling in group))


class Sampler:
    """Samples and scores with fixed weights, which later training does not change.

    Get one from `LoraPolicy.sampler` or `Model.sampler`:

        sampler = policy.sampler()
        [replies] = sampler.sample([prompt], 4, max_tokens=32, seed=0)
        print(model.tokenizer.decode(replies[0].output_ids))
    """

    def __init__(self, backbone: Backbone, weights: FixedWeights) -> None:
        self._backbone = backbone
        self._weights = weights

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        samples: int = 1,
        *,
        max_tokens: int | None = 256,
        temperature: float = 1.0,
        stop: str | int | Sequence[str | int] = (),
        seed: int | None = None,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> list[list[Turn]]:
        """For each prompt, a list of `samples` replies.

        A reply ends at a string or id in `stop`, or at the model's own end token, and includes the token that ended it.
        With `max_tokens=None`, it may fill the context. A temperature of 0 is greedy.
        """
        if any(isinstance(prompt, int) for prompt in prompts):
            raise InputError("sample takes a list of prompts, each a list of ids. For one, pass [prompt].")

        rng = random.Random(seed)
        groups = []
        for prompt in prompts:
            prompt_seed = rng.getrandbits(SEED_BITS)
            requests = reply_requests(
                self._backbone, prompt, samples, max_tokens, temperature, stop, prompt_seed, top_k, top_p
            )
            groups.append(requests)
        return self._weights.generate(groups)

    def logprobs(self, sequences: Sequence[Sequence[int]]) -> list[list[float]]:
        """For each sequence, the log-probs of all its tokens but the first."""
        return self._weights.logprobs(sequences)


def _run_to_completion(coroutine: Coroutine[Any, Any, T]) -> T:
    """`asyncio.run`, which also works where an event loop is running already, as in a notebook."""
    if not _event_loop_is_running():
        return asyncio.run(coroutine)
    with ThreadPoolExecutor(max_workers=1) as executor:
        return executor.submit(asyncio.run, coroutine).result()


def _event_loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
