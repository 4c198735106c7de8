"""The built-in reward terms. Each returns None where it does not apply.

Which terms apply depends on the task, not on what the model did. Otherwise a weak model learns that never calling a
tool pays.
"""

import re
from collections.abc import Callable
from decimal import Decimal

from agentrl.data.gold import expected_calls, pair_up
from agentrl.episode import Episode, StopReason, Task
from agentrl.rewards.answers import numbers_in, stated
from agentrl.tooling.schemas import refusal


def open_ended(task: Task) -> bool:
    return not task.calls and not task.answers


def answers_stated(episode: Episode) -> list[bool]:
    """Numbers from the question and the tools may stand beside the answer, but not guesses that a tool echoed."""
    given: set[Decimal] = set()
    own: set[Decimal] = set()
    for message in episode.messages:
        if message["role"] == "assistant":
            own |= numbers_in(str(message.get("tool_calls")))
        else:
            given |= numbers_in(message["content"]) - own
    return stated(episode.answer, episode.task.answers, given)


def call_format(episode: Episode) -> float:
    return 0.0 - 0.5 * sum(reply.unbalanced_tags for reply in episode.replies)


def repetition(episode: Episode) -> float:
    words = re.findall(r"[\u4e00-\u9fff]|[^\W\u4e00-\u9fff]+", episode.answer.casefold())
    grams = list(zip(words, words[1:], words[2:], strict=False))
    return 0.0 - min(0.5, (len(grams) - len(set(grams))) / max(len(grams), 1))


def unfinished(episode: Episode) -> float:
    return 0.0 if episode.stop is StopReason.DONE else -0.5


def endless(episode: Episode) -> float:
    return 0.0 if episode.stop is StopReason.DONE else -1.0


def calls(episode: Episode) -> float | None:
    task, made = episode.task, episode.calls
    if open_ended(task) and not made:
        return None
    expected = len(task.answers if task.calls is None else task.calls)
    in_prose = task.extra.get("single_turn") and not episode.tools  # then there are no schemas to check against
    valid = sum(not (call.error if in_prose else refusal(call, episode.tools)) for call in made)
    gap = abs(valid - expected) + len(made) - valid
    return 0.5 if gap == 0 else -0.5 * gap


def match(episode: Episode) -> float | None:
    """Where calls are not run, no answer can show that they were right."""
    task, made = episode.task, episode.calls
    if not task.calls or not task.extra.get("single_turn"):
        return None
    return 2.5 * len(pair_up(expected_calls(task, fold=str), made)) / max(len(task.calls), len(made))


def answer(episode: Episode) -> float | None:
    return 2.5 * sum(answers_stated(episode)) / len(episode.task.answers) if episode.task.answers else None


def length(episode: Episode) -> float | None:
    if not open_ended(episode.task):
        return None
    return 0.5 if 5 <= len(episode.answer) <= 800 else -0.5


def thinking(episode: Episode) -> float | None:
    reply = episode.replies[-1]
    if not open_ended(episode.task) or reply.reasoning is None:
        return None
    return (1.0 if 20 <= len(reply.reasoning) <= 300 else -0.5) + (0.25 if reply.text.count("</think>") == 1 else -0.25)


TERMS: dict[str, Callable[[Episode], float | None]] = {
    "format": call_format,
    "repetition": repetition,
    "unfinished": unfinished,
    "endless": endless,
    "calls": calls,
    "match": match,
    "answer": answer,
    "length": length,
    "thinking": thinking,
}
