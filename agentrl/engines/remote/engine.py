"""The engine that samples through a pool of inference servers, of any kind."""

import asyncio
import contextlib
import dataclasses
import json
import math
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from agentrl.engines.engine import SamplingParams
from agentrl.engines.remote.pool import ServerPool
from agentrl.engines.remote.protocol import Generation, GenerationRequest, ServerApi
from agentrl.engines.remote.retries import RetryRule, ServerTimeout, ServerUnreachable, TransientError, WrongWeights
from agentrl.engines.remote.transport import error_text
from agentrl.episode import Turn
from agentrl.errors import InputError, RunError
from agentrl.model.policy import Policy

DRAIN_POLL_SECONDS = 0.005


def new_run_id() -> str:
    """A random name that keeps a run's weights and requests apart from those of others on the same servers."""
    return uuid.uuid4().hex[:12]


class RemoteEngine:
    """An `Engine` whose replies come from servers. It retries, and accepts only replies from the current weights.

    Args:
        run_id: from `new_run_id`.
        concurrency: the most requests in flight, for each server.
        retry: the rule for a request that fails.
        take_turns: whether the servers free their device memory during each update.
    """

    remote = True

    def __init__(
        self, pool: ServerPool, run_id: str, *, vocab_size: int, concurrency: int, retry: RetryRule, take_turns: bool
    ) -> None:
        self.context: int | None = None
        self._pool = pool
        self._run_id = run_id
        self._vocab_size = vocab_size
        self._retry = retry
        self._take_turns = take_turns

        self._version: int | None = None
        self._request_slots = asyncio.Semaphore(concurrency * len(pool.servers))
        self._update_lock = asyncio.Lock()  # no request starts while a weight update holds it
        self._num_in_flight = 0

    def connect(self, policy: Policy) -> None:
        """Checks each server's model, reads its context length, and sends it the weights to see that it takes them.

        A failure here is a fault of the set-up, so it raises `InputError`.
        """
        limits = []
        try:
            for server in self._pool.servers:
                self._pool.identity.check(server.api, self._pool.transfer.replaces_base)
                limit = server.api.max_context()
                if limit:
                    limits.append(limit)
            self._send_weights(policy, "start", require_all=True)
        except RunError as error:
            raise InputError(str(error)) from None
        self.context = min(limits, default=None)

    async def generate(self, ids: tuple[int, ...], sampling: SamplingParams) -> Turn:
        """Samples one reply on the server of the rollout's group."""
        if min(ids) < 0 or max(ids) >= self._vocab_size:
            raise RunError("a prompt has an id outside the model's vocabulary, which would kill the server")

        listener = sampling.on_progress
        has_streamed = False

        def on_progress(turn: Turn) -> None:
            nonlocal has_streamed
            has_streamed = True
            assert listener
            listener(turn)

        async def try_once() -> Turn:
            return await self._generate_on_any_server(ids, sampling, may_repeat=lambda: not has_streamed)

        if listener:
            sampling = dataclasses.replace(sampling, on_progress=on_progress)
        async with self._request_slots:
            async with self._update_lock:
                self._num_in_flight += 1
            try:
                return await self._retry.run(try_once)
            finally:
                self._num_in_flight -= 1

    def episode(self) -> contextlib.nullcontext[None]:
        """Does nothing: servers form their own batches."""
        return contextlib.nullcontext()

    async def update_weights(self, policy: Policy, version: int) -> None:
        """Sends the weights to the servers.

        Replies under way are finished first, so that each comes from one version. An episode's turns may differ.
        """
        if version == self._version:
            return
        async with self._update_lock:
            while self._num_in_flight:
                await asyncio.sleep(DRAIN_POLL_SECONDS)
            self._send_weights(policy, str(version))
            self._version = version

    async def pause(self) -> None:
        """Does nothing: servers go on with their own copy of the weights."""

    def prime_speculation(self, turns: Sequence[Turn]) -> None:
        """Does nothing: servers have their own speculative decoding."""

    def idle(self) -> None:
        """Does nothing: servers keep their memory until `release_memory`."""

    def release_memory(self) -> None:
        """With `take_turns`, puts the servers to sleep."""
        if self._take_turns:
            self._pool.drop_cancelled_requests(self._run_id)
            self._pool.release_memory()
            self._version = None  # so that the next `update_weights` wakes them, whatever its version

    def close(self) -> None:
        """Aborts this run's requests, and deletes the staged weights."""
        self._pool.close(request_id_prefix=self._run_id)

    def _send_weights(self, policy: Policy, version_name: str, require_all: bool = False) -> None:
        label = f"{self._pool.identity.label_prefix}-{self._run_id}-{version_name}"
        self._pool.drop_cancelled_requests(self._run_id)
        self._pool.transfer.stage(policy, label)
        self._pool.deliver_weights(require_all)

    async def _generate_on_any_server(
        self, ids: tuple[int, ...], sampling: SamplingParams, may_repeat: Callable[[], bool]
    ) -> Turn:
        """One try. Moving on from a lost server to another does not use up a retry."""
        while True:
            server = self._pool.server_for(sampling.group)
            times_rejoined = server.times_rejoined
            try:
                return await self._generate_once(server.api, ids, sampling)
            except asyncio.CancelledError:
                server.has_cancelled_requests = True
                raise
            except TransientError as error:
                has_others = any(other is not server for other in self._pool.live_servers())
                is_lost = isinstance(error, ServerUnreachable) or (has_others and isinstance(error, ServerTimeout))
                is_back_already = server.times_rejoined != times_rejoined
                if is_lost and not is_back_already:
                    self._pool.mark_lost(server, error)
                if not may_repeat():  # another try would sample other tokens than those that were passed on
                    raise RunError(f"a streamed reply broke off: {error}") from None
                if not (is_lost and has_others):
                    raise

    async def _generate_once(self, api: ServerApi, ids: tuple[int, ...], sampling: SamplingParams) -> Turn:
        transfer = self._pool.transfer
        request = GenerationRequest(
            request_id=self._run_id + uuid.uuid4().hex,  # all of one length, since aborts may match by prefix
            prompt_ids=ids,
            sampling=sampling,
            adapter=None if transfer.replaces_base else transfer.label,
        )
        try:
            generation = await _receive(api, request)
        except TransientError:
            with contextlib.suppress(RunError):
                await api.abort(request.request_id)  # or it would go on sampling for nobody
            raise
        except RunError as error:
            if transfer.label in str(error):  # a refusal that names our adapter means that the server lacks it
                raise WrongWeights(str(error)) from None
            raise

        if transfer.replaces_base and generation.weights_label != transfer.label:
            raise WrongWeights(f"{api.client.description} answered with other weights than ours")
        assert self._version is not None
        return _turn(request, generation, self._version)


async def _receive(api: ServerApi, request: GenerationRequest) -> Generation:
    """Sends the request once, and puts a streamed reply together."""
    sampling = request.sampling
    generation = Generation((), (), (), None, None)

    def take(reply: Any) -> None:
        nonlocal generation
        try:
            if "error" in reply:  # a stream has status 200 whatever happens
                raise RunError(f"{api.client.description} refused: {error_text(json.dumps(reply).encode())}")
            generation = generation.joined(api.parse_generation(request, reply))
            _check_logprobs(generation)
        except (LookupError, TypeError) as error:
            raise TransientError(f"the server's reply has an unknown form: {error!r}") from None
        if sampling.on_progress and not generation.finish:
            sampling.on_progress(_turn(request, generation, policy_version=0))

    try:
        if sampling.on_progress:
            await api.client.request_events(api.generate_route, api.generation_body(request), take)
        else:
            take(await api.client.request_async(api.generate_route, api.generation_body(request)))
    except RunError as error:
        if sampling.grammar and not isinstance(error, TransientError):
            needs = f"{api.client.kind.grammar_flags}, and without --skip-tokenizer-init"
            raise RunError(f"{error}. To constrain decoding, the server must be started with {needs}.") from None
        raise
    if not generation.finish:
        raise TransientError("the server's reply broke off")
    return generation


def _turn(request: GenerationRequest, generation: Generation, policy_version: int) -> Turn:
    grammar = request.sampling.grammar
    return Turn(
        prompt_ids=request.prompt_ids,
        output_ids=generation.output_ids,
        logprobs=generation.logprobs,
        finish=generation.finish or "length",
        policy_version=policy_version,
        grammar=grammar.text if grammar else None,
        top_logprobs=generation.top_logprobs,
    )


def _check_logprobs(generation: Generation) -> None:
    """The trainer needs at least one token, and a finite log-prob for each."""
    is_aligned = generation.logprob_ids == generation.output_ids
    if not generation.output_ids or not is_aligned or not all(map(math.isfinite, generation.logprobs)):
        raise TransientError("the server's log-probs don't match its tokens")
