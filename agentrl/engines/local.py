"""The embedded engine: continuous batching in the trainer's own process."""

import asyncio
import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from agentrl.engines.cache import RowCache, Stream, TreeCache
from agentrl.engines.engine import Sampling
from agentrl.engines.merged import sampling_model
from agentrl.episode import Turn
from agentrl.errors import RunError, brief
from agentrl.learn.policy import Policy
from agentrl.settings import LocalSettings

PAUSE = 0.001  # between forward passes, in which episodes take their replies and ask for the next


@dataclass(eq=False)
class _Request:
    prompt: tuple[int, ...]
    sampling: Sampling
    stream: Stream
    random: random.Random  # its own, so that a draw does not depend on who else is in the batch
    result: asyncio.Future[Turn]
    logprobs: list[float] = field(default_factory=list)


def _draw(logits: Tensor, rows: list[int], requests: list[_Request], temperature: float) -> list[tuple[int, float]]:
    """A token and its log-prob for each request. Requests on one row draw from it independently."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(-1)
    at = torch.tensor(rows, device=logits.device)
    if temperature:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        draws = zip(rows, (request.random.random() for request in requests), strict=True)
        tokens = torch.stack([torch.searchsorted(cumulative[i], u * cumulative[i, -1], right=True) for i, u in draws])
    else:
        tokens = logprobs.argmax(-1)[at]
    chosen = logprobs[at, tokens.clamp(max=logits.shape[1] - 1)]
    if not chosen.isfinite().all():
        raise FloatingPointError("the model's logits are not finite; lower the learning rate or raise the precision")
    return list(zip(tokens.tolist(), chosen.tolist(), strict=True))


class LocalEngine:
    context: int | None = None

    def __init__(self, settings: LocalSettings) -> None:
        self._settings = settings
        self._requests: list[_Request] = []
        self._waiting: list[_Request] = []
        self._episodes = self._admitted = 0
        self._pump: asyncio.Task[None] | None = None
        self._version: int | None = None
        self.cache: TreeCache | RowCache | None = None

    async def update_weights(self, policy: Policy, version: int) -> None:
        if version != self._version:
            if self._pump and not self._pump.done():
                await self._pump
            self._policy, self._version, self.cache = policy, version, None

    def rest(self) -> None:
        if all(request.result.done() for request in self._requests + self._waiting):
            self.cache = None

    @contextlib.contextmanager
    def episode(self) -> Iterator[None]:
        self._episodes += 1
        try:
            yield
        finally:
            self._episodes -= 1

    async def generate(self, ids: tuple[int, ...], sampling: Sampling) -> Turn:
        result: asyncio.Future[Turn] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(ids, sampling, Stream(list(ids)), random.Random(sampling.seed), result))
        if self._pump is None or self._pump.done():
            self._pump = asyncio.create_task(self._run())
        return await result

    def _admit(self) -> bool:
        """Lets waiting requests into the batch. False while the next step must wait for an episode.

        Rounding depends on who shares a batch. So that this does not depend on timing, requests join only each time
        the batch has halved, and then all episodes that are away at their tools are waited for.
        """
        if self._settings.repeatable:
            if 2 * len(self._requests) > self._admitted:
                return True
            if len(self._requests) + len(self._waiting) < self._episodes:
                return False
        self._requests += sorted(self._waiting, key=lambda request: (request.prompt, request.sampling.seed))
        self._waiting, self._admitted = [], len(self._requests)
        return True

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(PAUSE)
            self._requests, self._waiting = (
                [request for request in requests if not request.result.done()]
                for requests in (self._requests, self._waiting)
            )
            if not self._requests and not self._waiting:
                return
            if not self._admit():
                continue
            try:
                self._step(self._requests[: self._settings.concurrency])
            except Exception as error:
                self.cache = None  # half written, so not to be trusted
                for request in self._requests:
                    if not request.result.done():
                        request.result.set_exception(RunError(f"the local engine failed: {brief(error)}"))

    @torch.inference_mode()
    def _step(self, requests: list[_Request]) -> None:
        """Give each request one more token."""
        if self._version is None:
            raise RuntimeError("it has no weights")
        if self.cache is None and self._policy.shares:
            self.cache = TreeCache(sampling_model(self._policy), self._settings.cache_tokens, self._policy.budget)
        self.cache = self.cache or RowCache(self._policy.model)
        with self._policy.autocast():
            logits, rows = self.cache.next_logits([request.stream for request in requests])
        for temperature in {request.sampling.temperature for request in requests}:
            chosen = [i for i, request in enumerate(requests) if request.sampling.temperature == temperature]
            draws = _draw(logits, [rows[i] for i in chosen], [requests[i] for i in chosen], temperature)
            for index, (token, logprob) in zip(chosen, draws, strict=True):
                self._append(requests[index], token, logprob, self._version)

    @staticmethod
    def _append(request: _Request, token: int, logprob: float, version: int) -> None:
        request.stream.ids.append(token)
        request.logprobs.append(logprob)
        stopped = token in request.sampling.stop_ids
        if stopped or len(request.logprobs) >= request.sampling.max_new_tokens:
            output, logprobs = tuple(request.stream.ids[len(request.prompt) :]), tuple(request.logprobs)
            request.result.set_result(Turn(request.prompt, output, logprobs, "stop" if stopped else "length", version))
