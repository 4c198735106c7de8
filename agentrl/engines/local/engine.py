"""The local engine: continuous batching and speculative decoding in the trainer's own process."""

import asyncio
import bisect
import contextlib
import dataclasses
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from agentrl.config.settings import LocalSettings
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.cache import TreeCache, graph_problem
from agentrl.engines.local.capacity import cache_bytes
from agentrl.engines.local.graphs import Capture, capture_for, warn_of_no_graphs
from agentrl.engines.local.merged import half_precision_model, sampling_model
from agentrl.engines.local.padded_cache import SequenceCache, batching_problem
from agentrl.engines.local.patience import Patience
from agentrl.engines.local.request import DecodeRequest
from agentrl.engines.local.sampling import LogitsTransform, sample_tokens, score_tokens
from agentrl.engines.local.speculation import NgramDrafter
from agentrl.episode import Turn
from agentrl.errors import RunError, brief
from agentrl.model.masks import masked
from agentrl.model.policy import Policy

log = logging.getLogger(__name__)

# The pause between decode steps, in which episodes take their replies and ask for the next.
STEP_PAUSE_SECONDS = 0.001
# The fixed cost of a forward pass, roughly, as the number of tokens whose arithmetic takes as long.
CPU_PASS_OVERHEAD_TOKENS = 8
GPU_PASS_OVERHEAD_TOKENS = 256
MAX_STEPS_BETWEEN_ADMISSIONS = 16  # so that other episodes don't wait for a reply that runs on and on
HEADROOM_TOKENS = 20  # that each reply can grow by, beyond its next step, before the KV cache is full
MAX_PADDED_PREFILL_TOKENS = 16384
FULL_PAUSE_SECONDS = 0.01  # while the whole KV cache is kept for episodes that are at their tools

KvCache = TreeCache | SequenceCache
RowsByRequest = dict[DecodeRequest, list[int]]  # each request's rows in a step's logits


class _Answered(NamedTuple):
    """A finished reply whose episode may come back to continue it."""

    ids: list[int]
    kept_until: float  # as long as it would take to compute again


class LocalEngine:
    """An `Engine` that samples from the policy's own weights.

    `generate` queues a request. One background task runs decode steps for as long as there are requests, which join
    and leave the batch between steps (continuous batching).

    Attributes:
        stopped_waiting: whether slow tools have made it give up batches that don't depend on timing.
    """

    context: int | None = None
    remote = False

    def __init__(self, settings: LocalSettings) -> None:
        self._settings = settings
        self._version: int | None = None
        self.cache: KvCache | None = None  # built by the first step that needs it
        self._batching_works: bool | None = None  # for a model off the tree, once it has been probed
        self._graphs_work: bool | None = None  # likewise
        self._token_and_state_bytes: tuple[int, int] | None = None  # in the KV cache, likewise
        self._seconds_sampling = 0.0  # with this cache

        self._waiting: list[DecodeRequest] = []
        self._running: list[DecodeRequest] = []
        self._answered: list[_Answered] = []
        self._running_at_last_admission = 0
        self._steps_since_admission = 0
        self._open_episodes = 0
        self._is_full = False  # whether the last admission left requests waiting
        self._is_paused = False
        self._decode_task: asyncio.Task[None] | None = None
        self._patience = Patience(STEP_PAUSE_SECONDS)
        self.stopped_waiting = False

        self._drafter = NgramDrafter()
        self._example_turns: Sequence[Turn] = ()  # what each new drafter starts from

    async def generate(self, ids: tuple[int, ...], sampling: SamplingParams) -> Turn:
        """Queues a request and waits for its reply, which ends where the policy's context does."""
        if self._version is not None and self._policy.context:
            self._policy.check_length(len(ids))
            room = self._policy.context - len(ids) + 1  # the last token does not go through the model
            sampling = dataclasses.replace(sampling, max_new_tokens=min(sampling.max_new_tokens, room))
        request = DecodeRequest(ids, sampling)
        self._waiting.append(request)
        self._start_decoding()
        return await request.result

    @contextlib.contextmanager
    def episode(self) -> Iterator[None]:
        """Counts the episodes that may still ask for a reply."""
        self._open_episodes += 1
        try:
            yield
        finally:
            self._open_episodes -= 1

    async def update_weights(self, policy: Policy, version: int) -> None:
        """Finishes the replies under way, and drops the KV cache of the old weights."""
        if version != self._version:
            await self._finish_decoding()
            self._policy = policy
            self._version = version
            self.cache = None
        self._is_paused = False
        if self._waiting:
            self._start_decoding()

    async def pause(self) -> None:
        """Finishes the replies under way, and starts no other until `update_weights`."""
        self._is_paused = True
        await self._finish_decoding()
        self.cache = None

    def prime_speculation(self, turns: Sequence[Turn]) -> None:
        """The next batch's drafts are looked up in these replies."""
        self._example_turns = turns

    def idle(self) -> None:
        """Frees the KV cache and the merged weights that it holds, unless an episode or a reply is under way."""
        if not self._open_episodes and all(request.result.done() for request in self._running + self._waiting):
            self.cache = None

    def release_memory(self) -> None:
        """Does nothing: `idle` has freed all that the trainer doesn't need."""

    def _start_decoding(self) -> None:
        if self._decode_task is None or self._decode_task.done():
            self._decode_task = asyncio.create_task(self._decode_loop())

    async def _finish_decoding(self) -> None:
        if self._decode_task and not self._decode_task.done():
            await self._decode_task

    async def _decode_loop(self) -> None:
        while True:
            await asyncio.sleep(STEP_PAUSE_SECONDS)
            self._running = _unresolved(self._running)
            self._waiting = _unresolved(self._waiting)
            if not self._running and not self._candidates():
                return

            is_admitting = self._is_time_to_admit()
            if is_admitting and not self._is_paused and self._is_repeatable() and self._has_absent_episodes():
                self._note_wait()
                continue

            began = time.monotonic()
            try:
                self.cache = self.cache or self._start_batch()
                self._preempt_if_full(self.cache)
                if is_admitting:
                    self._admit_waiting(self.cache)
                if not self._running:
                    await asyncio.sleep(FULL_PAUSE_SECONDS)
                    continue
                self._steps_since_admission += 1
                self._step(self._running[: self._settings.concurrency])
            except Exception as error:
                self.cache = None  # it may be half written
                for request in _unresolved(self._running or self._waiting):
                    request.result.set_exception(RunError(f"the local engine failed: {brief(error)}"))
            seconds = time.monotonic() - began
            self._seconds_sampling += seconds
            self._patience.sampled(seconds)

    def _is_time_to_admit(self) -> bool:
        """Whether waiting requests join the batch before the next step.

        Rounding depends on which requests share a batch, so a repeatable run can't let timing decide that. There,
        requests join only each time the batch has halved or has run for a while, and only once every open episode has
        asked.
        """
        if not self._is_repeatable() and not self._is_full:
            return True
        has_halved = 2 * len(self._running) <= self._running_at_last_admission
        return has_halved or self._steps_since_admission >= MAX_STEPS_BETWEEN_ADMISSIONS

    def _is_repeatable(self) -> bool:
        if self._settings.repeatable is not None:
            return self._settings.repeatable
        is_on_gpu = self._version is not None and self._policy.device.type != "cpu"  # whose updates never repeat
        return not self.stopped_waiting and not is_on_gpu

    def _has_absent_episodes(self) -> bool:
        """Whether an episode is away at its tools."""
        return len(self._running) + len(self._waiting) < self._open_episodes

    def _note_wait(self) -> None:
        if self._settings.repeatable:
            return
        self._patience.waited()
        if self._patience.is_used_up:
            self.stopped_waiting = True
            log.warning(
                "The tools are slow, so sampling no longer waits for them. From here on, this run can't be repeated "
                "bit for bit. With --local.repeatable true, it would wait."
            )

    def _candidates(self) -> list[DecodeRequest]:
        """The waiting requests that may join the batch. During a pause, those are the ones that have begun."""
        if not self._is_paused:
            return self._waiting
        return [request for request in self._waiting if _has_begun(request)]

    def _admit_waiting(self, cache: KvCache) -> None:
        """Admits as many as the KV cache holds, in the order of their tokens.

        That order does not depend on when they arrived. It also stays the same from turn to turn, so the episodes that
        are in the cache go on to their end, and others don't evict them.
        """
        candidates = sorted(self._candidates(), key=lambda request: (request.sequence.ids, request.sampling.seed))
        now = time.monotonic()
        self._answered = [answered for answered in self._answered if answered.kept_until > now]
        absent = [answered.ids for answered in self._answered] if self._has_absent_episodes() else []

        def fits(count: int) -> bool:
            ahead = [ids for ids in absent if ids < candidates[count - 1].sequence.ids]
            is_alone = count == 1 and not self._running and not ahead
            return is_alone or self._fits(cache, self._running + candidates[:count], ahead)

        count = _longest_fit(len(candidates), fits)
        admitted = set(candidates[:count])
        self._running += candidates[:count]
        self._waiting = [request for request in self._waiting if request not in admitted]
        self._is_full = count < len(candidates)
        self._running_at_last_admission = len(self._running)
        self._steps_since_admission = 0

    def _keep_for_its_episode(self, ids: list[int]) -> None:
        """An engine that does not wait for tools would otherwise give the episode's place to another."""
        if self._open_episodes and not self._is_repeatable() and isinstance(self.cache, TreeCache):
            seconds = len(ids) * self._seconds_sampling / self.cache.tokens_computed
            self._answered.append(_Answered(ids, time.monotonic() + seconds))

    def _preempt_if_full(self, cache: KvCache) -> None:
        """If the replies have outgrown the KV cache, the latest wait again. They keep what they have sampled."""
        unread = sum(len(request.prompt_ids) for request in self._running if not _has_begun(request))
        if cache.tokens_in_use + unread + sum(map(self._growth, self._running)) <= cache.capacity:
            return
        count = max(1, _longest_fit(len(self._running), lambda count: self._fits(cache, self._running[:count])))
        for request in self._running[count:]:
            request.sequence.leave_cache()
            self._waiting.append(request)
            self._is_full = True
        del self._running[count:]

    def _fits(self, cache: KvCache, requests: list[DecodeRequest], others: Sequence[list[int]] = ()) -> bool:
        """Whether the KV cache holds these requests and other ids, with room for the replies to grow."""
        rows = [*(request.sequence.ids for request in requests), *others]
        room = cache.capacity - sum(self._growth(request, HEADROOM_TOKENS) for request in requests)
        return cache.holds(rows, room)

    def _growth(self, request: DecodeRequest, beyond: int = 0) -> int:
        """At most how many tokens the request adds to the KV cache in its next step, and so many `beyond`."""
        return min(1 + self._settings.draft_tokens + beyond, request.tokens_left)

    @torch.inference_mode()
    def _step(self, requests: list[DecodeRequest]) -> None:
        """One decode step, with the prefill of new requests. Each gains a token, and more if its draft was right."""
        assert self.cache
        assert self._version is not None
        if self._policy.uses_tree and self._settings.draft_tokens:
            self._propose_drafts(requests)
        with self._policy.autocast():
            output = self.cache.next_logits([request.sequence for request in requests])

        groups: defaultdict[LogitsTransform, RowsByRequest] = defaultdict(dict)
        for request, rows in zip(requests, output.rows, strict=True):
            groups[request.transform][request] = rows

        for transform in sorted(groups):
            # A transform overwrites the logits, which another group may need.
            logits = output.logits.clone() if len(groups) > 1 else output.logits
            _sample_group(logits, transform, groups[transform])
            for request in groups[transform]:
                if request.is_finished:
                    turn = request.to_turn(self._version)
                    self._drafter.add_turn(turn)
                    request.result.set_result(turn)
                    self._keep_for_its_episode(request.sequence.ids)

    @torch.inference_mode()
    def _start_batch(self) -> KvCache:
        """Returns an empty KV cache. With the tree, which alone can verify drafts, it also resets the drafter."""
        if self._version is None:
            raise RuntimeError("it has no weights")
        policy = self._policy
        self._answered = []
        self._seconds_sampling = 0.0
        model = sampling_model(policy) if policy.uses_tree else half_precision_model(policy)
        if self._token_and_state_bytes is None:
            with policy.autocast():
                self._token_and_state_bytes = (TreeCache if policy.uses_tree else SequenceCache).measure(model)
        token_bytes, state_bytes = self._token_and_state_bytes
        capacity = self._settings.cache_tokens or cache_bytes(policy) // token_bytes

        if not policy.uses_tree:
            max_prefill_tokens = MAX_PADDED_PREFILL_TOKENS if self._can_batch() else 0
            return SequenceCache(model, max_prefill_tokens, capacity, state_bytes // token_bytes)
        self._drafter = NgramDrafter(self._example_turns)
        return TreeCache(model, capacity, policy.budget, self._choose_capture(model))

    def _choose_capture(self, model: Any) -> Capture | None:
        """What makes graphs of the model's passes, if the device has them and a probe finds that they work."""
        capture = capture_for(self._policy.device) if self._settings.cuda_graphs else None
        if capture and self._graphs_work is None:
            with self._policy.autocast():
                problem = graph_problem(model, self._policy.dtype, capture)
            if problem:
                warn_of_no_graphs(problem)
            self._graphs_work = problem is None
        return capture if self._graphs_work else None

    def _can_batch(self) -> bool:
        if self._batching_works is None:
            with self._policy.autocast():
                problem = batching_problem(self._policy.model, self._policy.dtype)
            if problem:
                log.warning("This model can't sample in batches (%s): one reply at a time, which is slower.", problem)
            self._batching_works = problem is None
        return self._batching_works

    def _propose_drafts(self, requests: list[DecodeRequest]) -> None:
        """Gives each request the draft tokens that are likely enough to pay off.

        A wrong one costs a token's arithmetic, and a right one saves this reply's share of a forward pass.
        """
        num_distinct = len({request.chars for request in requests})
        overhead = CPU_PASS_OVERHEAD_TOKENS if self._policy.device.type == "cpu" else GPU_PASS_OVERHEAD_TOKENS
        min_probability = num_distinct / (num_distinct + overhead)

        propose = functools.cache(self._drafter.propose)  # the rollouts of a group are often still equal
        for request in requests:
            max_tokens = min(self._settings.draft_tokens, request.tokens_left - 1)
            forced = request.forced_draft(max_tokens)
            request.sequence.draft = forced or propose(
                request.chars, min_probability, max_tokens, request.sampling.stop_ids
            )


def _unresolved(requests: list[DecodeRequest]) -> list[DecodeRequest]:
    """Those that have not finished, failed or been cancelled."""
    return [request for request in requests if not request.result.done()]


def _has_begun(request: DecodeRequest) -> bool:
    return len(request.sequence.ids) > len(request.prompt_ids)


def _longest_fit(most: int, fits: Callable[[int], bool]) -> int:
    """The largest count up to `most` that fits, or 0. As a rule, all do."""
    if not most or fits(most):
        return most
    return bisect.bisect_left(range(1, most), True, key=lambda count: not fits(count))


def _sample_group(logits: Tensor, transform: LogitsTransform, group: RowsByRequest) -> None:
    """Samples from `logits`, [rows, vocab], for requests that share a transform, and appends the tokens to them."""
    is_greedy = not transform.temperature
    all_rows = []
    uniforms = []
    for request, rows in group.items():
        all_rows += rows
        if not is_greedy:
            uniforms += request.next_uniforms(len(rows))

    if transform.is_masked:  # requests that share a row may have different grammars
        logits = masked(logits[all_rows], [mask for request in group for mask in request.next_masks()])
        all_rows = list(range(len(all_rows)))
    logits = transform.apply(logits)
    if transform.is_given:
        given = [token for request, rows in group.items() for token in request.next_given(len(rows))]
        sampled = score_tokens(logits, all_rows, given)
    else:
        sampled = sample_tokens(logits, all_rows, None if is_greedy else uniforms, transform.top_logprobs)

    start = 0
    for request, rows in group.items():
        end = start + len(rows)
        request.accept(sampled.ids[start:end], sampled.logprobs[start:end], sampled.top_logprobs[start:end])
        start = end
