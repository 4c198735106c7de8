"""The state of one reply while the local engine samples it."""

import asyncio
import itertools
import random
from collections.abc import Sequence

from agentrl.chat.masks import Mask
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.cache import DecodeSequence
from agentrl.engines.local.sampling import LogitsTransform
from agentrl.engines.local.speculation import ids_to_chars
from agentrl.episode import TopLogprobs, Turn


class DecodeRequest:
    """One call of `generate`. The engine adds tokens until it is finished, and then resolves `result`."""

    def __init__(self, prompt_ids: tuple[int, ...], sampling: SamplingParams) -> None:
        self.prompt_ids = prompt_ids
        self.sampling = sampling
        self.transform = LogitsTransform.from_params(sampling)
        self.result: asyncio.Future[Turn] = asyncio.get_running_loop().create_future()

        self.sequence = DecodeSequence(list(prompt_ids))
        self.chars = ids_to_chars(prompt_ids)  # the same sequence, as the drafter reads it
        self._logprobs: list[float] = []
        self._top_logprobs: list[TopLogprobs] = []
        self._stopped = False
        self._matcher = sampling.grammar.matcher() if sampling.grammar else None

        # The n-th token of the reply always gets the n-th number of the request's own generator.
        # So it depends neither on what else is in the batch nor on drafts.
        self._random = random.Random(sampling.seed)
        self._uniforms: list[float] = []

    @property
    def tokens_left(self) -> int:
        """How many more tokens the reply may have."""
        return self.sampling.max_new_tokens - len(self._logprobs)

    @property
    def is_finished(self) -> bool:
        """Whether the reply has stopped or reached its length limit."""
        return self._stopped or self.tokens_left <= 0

    def next_uniforms(self, count: int) -> list[float]:
        """The random numbers for the next `count` tokens of the reply."""
        start = len(self._logprobs)
        while len(self._uniforms) < start + count:
            self._uniforms.append(self._random.random())
        return self._uniforms[start : start + count]

    def next_given(self, count: int) -> list[int]:
        """The next `count` tokens of a reply that is given."""
        return list(self.sampling.given[len(self._logprobs) :][:count])

    def next_masks(self) -> list[Mask]:
        """What its grammar allows after the sequence, and then after each draft token."""
        assert self._matcher
        return self._matcher.masks_along(self.sequence.draft)

    def forced_draft(self, max_tokens: int) -> list[int]:
        """The tokens that are given, or that its grammar leaves no choice about: a draft that is always right."""
        if not self._matcher:
            return self.next_given(max_tokens)
        forced = self._matcher.forced_ids()[:max_tokens]
        return list(itertools.takewhile(lambda token: token not in self.sampling.stop_ids, forced))

    def accept(self, tokens: Sequence[int], logprobs: Sequence[float], top: Sequence[TopLogprobs] = ()) -> None:
        """Verifies the draft: appends sampled tokens up to the first that stops the reply or differs from the draft.

        `tokens` has the sample after the sequence, and then the sample after each draft token.
        """
        length_before = len(self._logprobs)
        for token, logprob, drafted in zip(tokens, logprobs, [*self.sequence.draft, None], strict=True):
            self.sequence.ids.append(token)
            self.chars += chr(token)
            self._logprobs.append(logprob)
            if self._matcher:
                self._matcher.advance(token)

            self._stopped = self._should_stop(token)
            if self._stopped or token != drafted:
                break  # the later samples continue a sequence that did not come about

        self._top_logprobs += top[: len(self._logprobs) - length_before]
        if self.sampling.on_progress and not self.is_finished:
            self.sampling.on_progress(self.to_turn(policy_version=0))

    def to_turn(self, policy_version: int) -> Turn:
        """The reply as it stands."""
        return Turn(
            prompt_ids=self.prompt_ids,
            output_ids=tuple(self._output_ids()),
            logprobs=tuple(self._logprobs),
            finish="stop" if self._stopped else "length",
            policy_version=policy_version,
            grammar=self.sampling.grammar.text if self.sampling.grammar else None,
            top_logprobs=tuple(self._top_logprobs),
        )

    def _should_stop(self, last_token: int) -> bool:
        if last_token in self.sampling.stop_ids:
            return True
        return self.sampling.ends is not None and self.sampling.ends(self._output_ids())

    def _output_ids(self) -> list[int]:
        return self.sequence.ids[len(self.prompt_ids) :]
