"""Answers several sample requests of one sampler as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.api.backbone import Backbone
from agentrl.api.sampler import FixedWeights, ReplyRequest, reply_requests
from agentrl.api.tinker_server.messages import SampleRequest
from agentrl.episode import Json, Turn


@dataclass(frozen=True)
class SamplingWork:
    """A sample request that has been checked."""

    prompt_ids: Sequence[int]
    generations: list[ReplyRequest]  # what the engine is asked, one for each sample
    num_scored: int  # how many of the prompt's last tokens get a log-prob


def prepare_sampling(request: SampleRequest, backbone: Backbone) -> SamplingWork:
    """Check a request's prompt and parameters against the model. Raises InputError."""
    prompt_ids = request.prompt.token_ids()
    params = request.sampling_params
    generations = reply_requests(
        backbone,
        prompt_ids,
        request.num_samples,
        params.max_tokens,
        params.temperature,
        params.stop or (),
        params.seed,
        params.top_k,
        params.top_p,
    )

    num_scored = 0
    if request.prompt_logprobs:
        num_scored = request.prompt_logprobs_last_n or len(prompt_ids)
    return SamplingWork(prompt_ids, generations, num_scored)


def sample_batch(weights: FixedWeights, batch: Sequence[SamplingWork]) -> list[Json]:
    """The result of each request, in the JSON form."""
    scored_prompts = [work.prompt_ids for work in batch if work.num_scored]
    logprobs_of_scored = iter(weights.logprobs(scored_prompts))
    groups = weights.generate([work.generations for work in batch])

    results = []
    for work, turns in zip(batch, groups, strict=True):
        prompt_logprobs = None
        if work.num_scored:
            prompt_logprobs = _keep_last(next(logprobs_of_scored), work.num_scored)
        results.append({"sequences": [_sequence(turn) for turn in turns], "prompt_logprobs": prompt_logprobs})
    return results


def _keep_last(logprobs: Sequence[float], count: int) -> list[float | None]:
    """An entry for each token of a prompt, which is None for all but the last `count`."""
    entries = [None, *logprobs]  # nothing predicts the first token
    kept = entries[-count:]
    return [None] * (len(entries) - len(kept)) + kept


def _sequence(turn: Turn) -> Json:
    return {"stop_reason": turn.finish, "tokens": turn.output_ids, "logprobs": turn.logprobs}
