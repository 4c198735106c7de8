"""The built-in reward terms. Each scores one episode, and returns None where it does not apply.

Which terms apply depends on the task, not on what the model did. Otherwise a weak model learns that never calling a
tool pays.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from statistics import fmean

from agentrl.config.settings import CHECKERS
from agentrl.data.answer_columns import ALIASES_KEY
from agentrl.data.choices import CHOICES_KEY
from agentrl.data.gold import expected_calls, match_calls
from agentrl.data.turns import calls_due, is_replayed
from agentrl.episode import Call, Episode, StopReason, Task
from agentrl.rollout.rewards.answers import states_answers
from agentrl.rollout.rewards.numbers import numbers_in
from agentrl.tools.schemas import call_error

FREE_TOOLS_KEY = "free_tools"

CORRECT_REWARD = 2.5  # for all of a task's answers, or all of its calls
PROGRESS_REWARD = 0.25  # less than what `unfinished` costs, and with all penalties less than a success
MIN_ANSWER_CHARACTERS = 5
MAX_ANSWER_CHARACTERS = 800
MIN_REASONING_CHARACTERS = 20
MAX_REASONING_CHARACTERS = 300

_WORD = re.compile(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+")  # each Chinese character counts as a word


def is_open_ended(task: Task) -> bool:
    """Whether the task has neither calls nor answers to check an episode against."""
    return not task.calls and not task.answers


def answers_stated(episode: Episode) -> list[bool]:
    """For each of the task's answers, whether the episode's final reply states it."""
    task = episode.task
    checker = task.extra.get("checker")
    return states_answers(
        episode.answer,
        task.answers,
        given_numbers(episode),
        aliases=_texts(task.extra.get(ALIASES_KEY)),
        checker=checker if checker in CHECKERS else "auto",
        choices=_texts(task.extra.get(CHOICES_KEY)),
        prompts=[message["content"] for message in task.messages if message["role"] in ("system", "user")],
    )


def given_numbers(episode: Episode) -> set[Decimal]:
    """The numbers from the question and the tools, but not the model's guesses that a tool echoed."""
    given: set[Decimal] = set()
    in_calls: set[Decimal] = set()
    for message in episode.messages:
        if message["role"] == "assistant":
            in_calls |= numbers_in(str(message.get("tool_calls")))
        else:
            given |= numbers_in(message["content"]) - in_calls
    return given


def without_free_calls(episode: Episode) -> Episode:
    """The episode and its task without any calls of its `free_tools`, so that every way to look things up is right.

    An episode that made no call has only guessed, and still owes all of the task's calls.
    """
    task = episode.task
    free = _texts(task.extra.get(FREE_TOOLS_KEY))
    if not free or task.calls is None or not episode.calls:
        return episode

    def graded(calls: Sequence[Call]) -> tuple[Call, ...]:
        return tuple(call for call in calls if call.name not in free)

    def reduced(branch: Episode) -> Episode:
        replies = tuple(dataclasses.replace(reply, calls=graded(reply.calls)) for reply in branch.replies)
        return dataclasses.replace(branch, replies=replies)

    return dataclasses.replace(
        reduced(episode),
        task=dataclasses.replace(task, calls=graded(task.calls)),
        earlier_branches=tuple(map(reduced, episode.earlier_branches)),
    )


def is_correct(episode: Episode) -> bool | None:
    """Whether the episode made just its task's `calls` and stated its `answers`. None if the task has neither."""
    episode = without_free_calls(episode)
    task = episode.task
    if task.calls is None and not task.answers:
        return None
    if task.calls is not None and not _matched_calls(episode) == len(task.calls) == len(episode.calls):
        return False
    return not task.answers or all(answers_stated(episode))


def solves(episode: Episode) -> bool | None:
    """Whether the episode is a success: the word of its environment or agent, or else `is_correct`.

    Rewards, training and evaluation all go by this. None means that there is no notion of success.
    """
    return is_correct(episode) if episode.success is None else episode.success


def _matched_calls(episode: Episode) -> int:
    """Strings must be equal, also on BFCL's rows, whose own checker takes "-3" for "3"."""
    expected = expected_calls(episode.task, episode.tools, fold=str)
    if is_replayed(episode.task):  # or it would pay to act before the user has asked
        expected = expected[: calls_due(episode.task, episode.messages)]
    return len(match_calls(expected, episode.calls))


def _texts(value: object) -> list[str]:
    return [str(item) for item in value] if isinstance(value, list | tuple) else []


def _penalty(amount: float) -> float:
    return 0.0 - amount  # for no penalty, `-amount` would be written out as -0.0


def call_format(episode: Episode) -> float:
    """-0.5 for each call tag that lacks its partner."""
    unbalanced_tags = sum(reply.unbalanced_tags for reply in episode.replies)
    return _penalty(0.5 * unbalanced_tags)


def repetition(episode: Episode) -> float:
    """Minus the share of the answer's word trigrams that repeat an earlier one, down to -0.5."""
    words = _WORD.findall(episode.answer.casefold())
    trigrams = list(zip(words, words[1:], words[2:], strict=False))
    if not trigrams:
        return 0.0
    repeats = len(trigrams) - len(set(trigrams))
    return _penalty(min(0.5, repeats / len(trigrams)))


def unfinished(episode: Episode) -> float:
    """-0.5 if the episode was cut off."""
    return 0.0 if episode.stop is StopReason.DONE else -0.5


def endless(episode: Episode) -> float:
    """-1 if the episode was cut off."""
    return 0.0 if episode.stop is StopReason.DONE else -1.0


def calls(episode: Episode) -> float | None:
    """0.5 for just as many valid calls as the task needs. Otherwise -0.5 for each missing, extra or invalid call."""
    task = episode.task
    calls_made = episode.calls
    if is_open_ended(task) and not calls_made:
        return None

    expected = len(task.answers) if task.calls is None else len(task.calls)
    if task.extra.get("single_turn") and not episode.tools:
        # The tools are described in prose, so there are no schemas to check against.
        valid = sum(not call.error for call in calls_made)
    else:
        valid = sum(not call_error(call, episode.tools) for call in calls_made)
    invalid = len(calls_made) - valid

    mistakes = abs(valid - expected) + invalid
    return 0.5 if mistakes == 0 else -0.5 * mistakes


def match(episode: Episode) -> float | None:
    """Up to 2.5, by the share of calls that match the task's.

    It applies to single-turn tasks only. Their calls are not run, so no answer can show that they were right.
    """
    task = episode.task
    if not task.calls or not task.extra.get("single_turn"):
        return None
    return CORRECT_REWARD * _matched_calls(episode) / max(len(task.calls), len(episode.calls))


def arguments(episode: Episode) -> float | None:
    """Down to -1, by the share of the task's calls that were not made with just their arguments.

    `calls` and `answer` pay for any valid call that leads to the answer.
    """
    task = episode.task
    if not task.calls:
        return None
    return _penalty(1 - _matched_calls(episode) / len(task.calls))


def answer(episode: Episode) -> float | None:
    """Up to 2.5, by the share of the task's answers that the final reply states."""
    if not episode.task.answers:
        return None
    return CORRECT_REWARD * sum(answers_stated(episode)) / len(episode.task.answers)


def success(episode: Episode) -> float | None:
    """1 for a success, and 0 for a failure."""
    solved = solves(episode)
    return None if solved is None else float(solved)


def progress(episode: Episode) -> float | None:
    """Up to 0.25, by the share of the task's calls that were made, and of its answers that were stated.

    It ranks the failures. Calls are judged only where the task lists them, and each needless one dilutes their share.
    Making no call earns only as far as the task is otherwise done, or doing nothing would be paid.
    """
    episode = without_free_calls(episode)
    task = episode.task
    shares = [fmean(answers_stated(episode))] if task.answers else []
    if task.calls is not None:
        most = max(len(task.calls), len(episode.calls))
        if most:
            shares.append(_matched_calls(episode) / most)
        elif not task.answers:
            shares.append(float(bool(solves(episode))))
    return PROGRESS_REWARD * fmean(shares) if shares else None


def malformed(episode: Episode) -> float:
    """-0.1 if any call could not be read, or lacks one of its tags."""
    is_malformed = any(reply.unbalanced_tags for reply in episode.replies) or any(call.error for call in episode.calls)
    return _penalty(0.1 * is_malformed)


def length(episode: Episode) -> float | None:
    """On an open-ended task, 0.5 for an answer of a reasonable length, and otherwise -0.5."""
    if not is_open_ended(episode.task):
        return None
    reasonable = MIN_ANSWER_CHARACTERS <= len(episode.answer) <= MAX_ANSWER_CHARACTERS
    return 0.5 if reasonable else -0.5


def thinking(episode: Episode) -> float | None:
    """On an open-ended task whose last reply reasons, a score for that reasoning's length and for closing it once."""
    reply = episode.replies[-1]
    if not is_open_ended(episode.task) or reply.reasoning is None:
        return None
    reasonable = MIN_REASONING_CHARACTERS <= len(reply.reasoning) <= MAX_REASONING_CHARACTERS
    length_score = 1.0 if reasonable else -0.5
    format_score = 0.25 if reply.text.count("</think>") == 1 else -0.25
    return length_score + format_score


# These apply to every episode, and only take away. They can't tell a right reply from a wrong one.
PENALTIES = ("format", "repetition", "unfinished", "endless", "malformed")

TERMS: dict[str, Callable[[Episode], float | None]] = {
    "format": call_format,
    "repetition": repetition,
    "unfinished": unfinished,
    "endless": endless,
    "calls": calls,
    "match": match,
    "arguments": arguments,
    "answer": answer,
    "success": success,
    "progress": progress,
    "malformed": malformed,
    "length": length,
    "thinking": thinking,
}
