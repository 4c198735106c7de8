"""Judges an episode against its task: what it got right, and what it got wrong."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NotRequired, TypedDict

from agentrl.data.gold import ExpectedCall, expected_calls, match_calls
from agentrl.data.native import call_to_json
from agentrl.episode import Call, Episode, Json, StopReason, Task, with_known_reward
from agentrl.rollout.rewards.terms import answers_stated, is_correct, solves, without_free_calls

FINGERPRINT_DIGITS = 12
MAX_FAILURE_CHARS = 100

# The mistake that explains a missing or wrong answer, by how the episode ended.
_ANSWER_MISTAKES = {
    StopReason.DONE: "wrong answer",
    StopReason.TURNS: "ran out of turns",
    StopReason.LENGTH: "ran out of tokens",
    StopReason.CONTEXT: "ran out of context",
}


class Verdict(TypedDict):
    """The judgement of one episode, with its keys in the order in which results.jsonl stores them.

    Each of the four `correct` keys is None where the task does not state what would be right.
    """

    id: str  # the task's
    correct: bool | None  # whether it `solves` its task, but on BFCL's rows by BFCL's checker
    calls_correct: bool | None  # exactly the expected calls were made, in any order
    names_correct: bool | None  # the right tools were called, whatever the arguments
    answer_correct: bool | None  # the final message states every answer; also None if a prediction saved no text
    mistakes: list[str]  # such as "f: x is wrong", without values, so that like mistakes can be counted
    calls: list[Json]  # the calls of all turns; a malformed one has an "error"
    answer: str | None  # the final message; None if a prediction saved no text
    replies: list[str]  # the raw text of each turn
    stop: str  # the value of a StopReason
    reward: float | None  # None if nothing graded the episode
    success: NotRequired[bool]  # if the environment has told
    reasons: NotRequired[Json]  # by term, why a judge gave its score
    state: NotRequired[Json]  # the tools' final state, if they keep any


@dataclass(frozen=True)
class TaskResult:
    """A task, with a verdict for each of its samples."""

    task: Task
    verdicts: Sequence[Verdict]

    def to_json(self) -> Json:
        """A line of results.jsonl: the first sample's verdict, the task's fingerprint, and any other samples."""
        line: Json = {**self.verdicts[0], "task": fingerprint(self.task)}
        if len(self.verdicts) > 1:
            line["samples"] = list(self.verdicts)
        return line


def verdict(episode: Episode, scored: bool = True, has_text: bool = True) -> Verdict:
    """Compares an episode's calls and final answer with those that its task states.

    The flags are for saved predictions, which may have no reward (`scored`), or only calls (`has_text`).
    """
    task = episode.task
    calls = episode.calls

    mistakes: list[str] = []
    calls_correct = None
    names_correct = None
    if task.calls is not None:
        graded = without_free_calls(episode)
        expected = expected_calls(graded.task, episode.tools)
        mistakes = _call_mistakes(expected, graded.calls)
        calls_correct = not mistakes
        names_correct = Counter(call.name for call in graded.calls) == Counter(call.name for call in expected)

    answer_correct = None
    if task.answers:
        answer_correct = all(answers_stated(episode))
        if has_text and not answer_correct:
            mistakes.append(_ANSWER_MISTAKES[episode.stop])

    correct = solves(episode)
    # Published BFCL figures compare strings loosely, so its accuracy does too. No reward does.
    passes_only_loosely = calls_correct and answer_correct is not False and is_correct(episode) is False
    if passes_only_loosely:
        correct = True
    if correct is False and not mistakes and episode.success is not None:
        mistakes.append(_cause_of_failure(episode))

    judgement = Verdict(
        id=task.id,
        correct=correct,
        calls_correct=calls_correct,
        names_correct=names_correct,
        answer_correct=answer_correct if has_text else None,
        mistakes=mistakes,
        calls=[call_to_json(call) for call in calls],
        answer=episode.answer if has_text else None,
        replies=[reply.text for reply in episode.replies],
        stop=episode.stop.value,
        reward=episode.reward if scored and with_known_reward([episode]) else None,
    )
    if episode.success is not None:
        judgement["success"] = episode.success
    if episode.reasons:
        judgement["reasons"] = dict(episode.reasons)
    if episode.state:
        judgement["state"] = episode.state
    return judgement


def _cause_of_failure(episode: Episode) -> str:
    """The limit that ended the episode, or else the environment's own word for what went wrong."""
    if episode.stop is not StopReason.DONE:
        return _ANSWER_MISTAKES[episode.stop]
    failure = episode.state.get("failure")
    if isinstance(failure, str) and failure.strip():
        return " ".join(failure.split())[:MAX_FAILURE_CHARS]
    return "did not succeed"


def judge_groups(groups: Sequence[Sequence[Episode]]) -> list[TaskResult]:
    """A result for each group of one task's episodes. A group whose episodes were all dropped has none."""
    known = set(map(id, with_known_reward([episode for group in groups for episode in group])))
    results = []
    for group in groups:
        if group:
            verdicts = [verdict(episode, scored=id(episode) in known) for episode in group]
            results.append(TaskResult(group[0].task, verdicts))
    return results


def fingerprint(task: Task) -> str:
    """A digest of the question and its ground truth. Ids default to row numbers, so they can't tell files apart."""
    content = ascii((task.messages, task.calls, task.answers))
    return hashlib.sha256(content.encode()).hexdigest()[:FINGERPRINT_DIGITS]


def _call_mistakes(expected: Sequence[ExpectedCall], calls: Sequence[Call]) -> list[str]:
    """Describes how the calls differ from the expected ones. Empty if they match."""
    matches = match_calls(expected, calls)  # index of a call -> index of the expected call that it meets
    unmet = [wanted for index, wanted in enumerate(expected) if index not in matches.values()]
    unmatched = [call for index, call in enumerate(calls) if index not in matches]
    mistakes = []

    # A call to a tool that is still expected has the wrong arguments.
    stray = []
    for call in unmatched:
        same_tool = [wanted for wanted in unmet if wanted.name == call.name]
        if same_tool and not call.error:
            wanted = same_tool[0]
            unmet.remove(wanted)
            mistakes.append(f"{call.name}: {wanted.fault(call.arguments)}")
        else:
            stray.append(call)

    # Each other call stands in for an expected one, as long as there are any.
    for index, call in enumerate(stray):
        if call.error:
            mistakes.append("malformed call")
        elif index < len(unmet):
            mistakes.append(f"{call.name} in place of {unmet[index].name}")
        else:
            mistakes.append(f"needless {call.name}")

    for wanted in unmet[len(stray) :]:
        mistakes.append(f"no call to {wanted.name}")
    return mistakes
