"""What one episode got right, and what it got wrong."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

from agentrl.data.gold import Expected, expected_calls, pair_up
from agentrl.data.native import call_to_json
from agentrl.episode import Call, Episode, Json, StopReason, Task
from agentrl.rewards.terms import answers_stated


def _call_mistakes(expected: Sequence[Expected], made: Sequence[Call]) -> Iterator[str]:
    """In words without the values, so that like mistakes can be counted."""
    pairs = pair_up(expected, made)
    unmet = [wanted for index, wanted in enumerate(expected) if index not in pairs.values()]
    spare = [call for index, call in enumerate(made) if index not in pairs]
    for call in [call for call in spare if not call.error]:
        if wanted := next((wanted for wanted in unmet if wanted.name == call.name), None):
            unmet.remove(wanted)
            spare.remove(call)
            yield f"{call.name}: {wanted.fault(call.arguments)}"
    for index, call in enumerate(spare):
        if call.error:
            yield "malformed call"
        else:
            yield f"{call.name} in place of {unmet[index].name}" if index < len(unmet) else f"needless {call.name}"
    yield from (f"no call to {wanted.name}" for wanted in unmet[len(spare) :])


def fingerprint(task: Task) -> str:
    """Of the question and the gold. Ids alone don't tell two files apart, since they default to row numbers."""
    return hashlib.sha256(ascii((task.messages, task.calls, task.answers)).encode()).hexdigest()[:12]


def verdict(episode: Episode, scored: bool = True, spoke: bool = True) -> Json:
    """A line of results.jsonl. What the task does not state is null, and so is the answer where none was saved."""
    task, made = episode.task, episode.calls
    expected = None if task.calls is None else expected_calls(task)
    mistakes = [] if expected is None else list(_call_mistakes(expected, made))
    calls = None if expected is None else not mistakes
    names = None if expected is None else Counter(c.name for c in made) == Counter(c.name for c in expected)
    answers = all(answers_stated(episode)) if task.answers else None
    if answers is False and spoke:
        mistakes.append("wrong answer" if episode.stop is StopReason.DONE else f"ran out of {_RAN_OUT[episode.stop]}")
    return {
        "id": task.id,
        "correct": None if calls is None and answers is None else calls is not False and answers is not False,
        "calls_correct": calls,
        "names_correct": names,
        "answer_correct": answers if spoke else None,
        "mistakes": mistakes,
        "calls": [call_to_json(call) for call in made],
        "answer": episode.answer if spoke else None,
        "replies": [reply.text for reply in episode.replies],
        "stop": episode.stop.value,
        "reward": episode.reward if scored else None,
        **({"state": episode.state} if episode.state else {}),
    }


def solves(episode: Episode) -> bool | None:
    """By the answers or, for a task without any, by the calls. None where the task states neither."""
    return verdict(episode)["answer_correct" if episode.task.answers else "calls_correct"]


_RAN_OUT = {StopReason.TURNS: "turns", StopReason.LENGTH: "tokens", StopReason.CONTEXT: "context"}
