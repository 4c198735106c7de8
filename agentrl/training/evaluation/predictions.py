"""Judges saved predictions, as if a model had just made them."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from agentrl.chat.parse import parse_reply
from agentrl.chat.syntaxes import Syntax
from agentrl.config.settings import RolloutSettings
from agentrl.episode import Episode, Json, Reply, StopReason, Task
from agentrl.errors import Failure, RunError
from agentrl.rollout.preflight import try_starting
from agentrl.rollout.session import EnvSpec, play_saved, score
from agentrl.training.evaluation.prediction_files import Predictions, predicted_calls
from agentrl.training.evaluation.verdicts import TaskResult, Verdict, verdict

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _PredictedSample:
    episode: Episode
    has_text: bool  # whether the prediction has a "text" or an "answer", and not only "calls"
    is_missing: bool = False  # the task has no prediction, so the episode is one empty reply


async def judge_predictions(
    tasks: Sequence[Task],
    predictions: Predictions,
    syntax: Syntax,
    env_specs: Mapping[str, EnvSpec] | None = None,
    limits: RolloutSettings | None = None,
    tools: Sequence[Json] = (),
) -> list[TaskResult]:
    """A result for each task. One without a prediction counts as wrong.

    With `env_specs` and `limits`, the replies are also played through the environment, which gives them a reward.
    Without, `tools` are the schemas that a model would have been offered, which give the defaults of arguments.
    """
    samples = []
    for task in tasks:
        samples += _task_samples(task, predictions, syntax, _schemas(task, tools))
    file_has_text = any(sample.has_text for sample in samples)

    if env_specs and limits:
        samples = await _with_rewards(samples, env_specs, limits)

    missing = [task for task in tasks if task.id not in predictions]
    if missing:
        log.warning("%d rows have no prediction, such as %s. They count as wrong.", len(missing), missing[0].id)

    scored = bool(env_specs)
    verdicts: dict[str, list[Verdict]] = {}
    for sample in samples:
        if sample.is_missing:
            judgement = _missing_verdict(sample.episode, scored, file_has_text)
        else:
            judgement = verdict(sample.episode, scored, sample.has_text)
        verdicts.setdefault(sample.episode.task.id, []).append(judgement)
    return [TaskResult(task, verdicts[task.id]) for task in tasks if task.id in verdicts]


def needs_tools(task: Task) -> bool:
    """Whether the task has a call to a tool whose schema is not in its row."""
    own = {tool["function"]["name"] for tool in _schemas(task, ())}
    return any(call.name not in own for call in task.calls or ())


def _schemas(task: Task, tools: Sequence[Json]) -> tuple[Json, ...]:
    """The task's own schemas, and those of `tools` that it offers."""
    if task.tools is None:
        return tuple(tools)
    own = [tool for tool in task.tools if isinstance(tool, dict)]
    return (*own, *(tool for tool in tools if tool["function"]["name"] in task.tools))


def _task_samples(
    task: Task, predictions: Predictions, syntax: Syntax, schemas: tuple[Json, ...]
) -> list[_PredictedSample]:
    if task.id not in predictions:
        return [_PredictedSample(_to_episode({}, task, syntax, schemas), has_text=False, is_missing=True)]

    samples = []
    for prediction in predictions[task.id]:
        has_text = prediction.get("text") is not None or prediction.get("answer") is not None
        samples.append(_PredictedSample(_to_episode(prediction, task, syntax, schemas), has_text))
    return samples


def _to_episode(prediction: Json, task: Task, syntax: Syntax, schemas: tuple[Json, ...]) -> Episode:
    """A finished episode without tokens or tool results."""
    replies = _to_replies(prediction, syntax, schemas)
    messages = task.messages + tuple(reply.message() for reply in replies)
    return Episode(task, messages, (), StopReason.DONE, replies=replies, tools=schemas)


def _to_replies(prediction: Json, syntax: Syntax, schemas: Sequence[Json]) -> tuple[Reply, ...]:
    """A "text" alone is one reply. Otherwise there is a reply with the calls, if any, and then the final one.

    "calls" and "answer" take the place of what the text says.
    """
    parsed = parse_reply(prediction.get("text") or "", False, syntax, schemas)
    calls = predicted_calls(prediction)
    answer = prediction.get("answer")
    if calls is None and answer is None:
        return (parsed,)

    call_reply = parsed if calls is None else Reply(calls=calls)
    final_reply = Reply(parsed.content, text=parsed.text) if answer is None else Reply(answer, text=answer)
    if call_reply.calls:
        return (call_reply, final_reply)
    return (final_reply,)


def _missing_verdict(episode: Episode, scored: bool, file_has_text: bool) -> Verdict:
    """Wrong in all that the task states, even where making no call would have been right."""
    judgement = verdict(episode, scored)
    for key in ("correct", "calls_correct", "names_correct", "answer_correct"):
        if judgement[key] is not None:
            judgement[key] = False
    if "success" in judgement:
        judgement["success"] = False
    if not file_has_text:  # or the missing rows alone would make up the answer accuracy
        judgement["answer_correct"] = None
    judgement["mistakes"] = ["missing"]
    return judgement


async def _with_rewards(
    samples: Sequence[_PredictedSample], env_specs: Mapping[str, EnvSpec], limits: RolloutSettings
) -> list[_PredictedSample]:
    """Plays and scores the samples. As with a model's episodes, one on which the environment fails is dropped."""
    tasks = {sample.episode.task.id: sample.episode.task for sample in samples}
    async for _ in try_starting(env_specs, list(tasks.values()), limits, check=lambda session: None):
        pass

    played = await asyncio.gather(*(play_saved(env_specs, sample.episode, limits) for sample in samples))
    outcomes = await score(env_specs, played)
    failures = [outcome for outcome in outcomes if isinstance(outcome, Failure)]
    if len(failures) == len(outcomes):
        raise RunError(f"the environment failed on every prediction, first on {_on_row(failures[0])}")
    if failures:
        log.warning("Dropped %d of %d predictions, first %s", len(failures), len(outcomes), _on_row(failures[0]))

    # The verdict is on all of the saved replies, even if the environment ended the episode before the last.
    rewarded = []
    for sample, live in zip(samples, outcomes, strict=True):
        if isinstance(live, Episode):
            episode = dataclasses.replace(
                sample.episode,
                messages=live.messages,
                tools=live.tools,
                rewards=live.rewards,
                reward=live.reward,
                graded=live.graded,
                reasons=live.reasons,
                state=live.state,
                success=live.success if sample.has_text or live.task.calls != () else None,  # its words are unknown
            )
            rewarded.append(dataclasses.replace(sample, episode=episode))
    return rewarded


def _on_row(failure: Failure) -> str:
    return f"row {failure.task_id}: {failure.reason}"
