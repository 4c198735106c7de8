"""Verdicts on greedy episodes, and their means."""

from collections import Counter
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Any

from agentrl.engines.engine import Engine
from agentrl.episode import Call, Episode, Json, StopReason, Task
from agentrl.rewards.terms import answers_stated
from agentrl.rollout import Rollouts


def _frozen(value: Any) -> Hashable:
    """Equal where JSON values are: 1 is 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else (isinstance(value, bool), value)


def same_calls(made: Sequence[Call], gold: Sequence[Call]) -> bool:
    """The same names with the same arguments, in any order."""
    a, b = (Counter((call.name, _frozen(call.arguments), call.error) for call in calls) for calls in (made, gold))
    return a == b


def verdict(episode: Episode) -> Json:
    """A line of results.jsonl. What the task does not state is null."""
    task = episode.task
    calls = None if task.calls is None else same_calls(episode.calls, task.calls)
    answers = all(answers_stated(episode)) if task.answers else None
    return {
        "id": task.id,
        "correct": calls is not False and answers is not False,
        "calls_correct": calls,
        "answer_correct": answers,
        "calls": [
            {"name": call.name, "arguments": call.arguments, **({"error": call.error} if call.error else {})}
            for call in episode.calls
        ],
        "answer": episode.answer,
        "replies": [reply.text for reply in episode.replies],
        "stop": episode.stop.value,
        "reward": episode.reward,
    }


def accuracy(episodes: Sequence[Episode]) -> Json:
    verdicts = [verdict(episode) for episode in episodes]

    def mean(key: str) -> float | None:
        known = [line[key] for line in verdicts if line[key] is not None]
        return fmean(known) if known else None

    return {
        "rows": len(verdicts),
        "answer_accuracy": mean("answer_correct"),
        "call_accuracy": mean("calls_correct"),
        "reward": mean("reward"),
        "unfinished": fmean(episode.stop is not StopReason.DONE for episode in episodes),
    }


async def evaluate(rollouts: Rollouts, engine: Engine, tasks: Sequence[Task]) -> tuple[Json, list[Episode]]:
    """The means, and the episodes behind them."""
    episodes = [e for group in await rollouts.sample(engine, tasks, 1, "eval", greedy=True) for e in group]
    return accuracy(episodes) | {"dropped": len(tasks) - len(episodes)}, episodes
