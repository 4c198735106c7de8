"""Shortens a long conversation for rendering its next turn, whose cost would otherwise grow with each turn."""

import itertools
from collections.abc import Iterator, Sequence

from agentrl.episode import Call, Message, Reply

LONG_MESSAGES = 24  # a shorter conversation is rendered whole
KEPT_LAST = 2  # exchanges


def abridged(messages: Sequence[Message]) -> list[Message]:
    """The opening, the first exchange of each shape, and the last ones. An exchange is a reply and what follows it."""
    starts = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    if len(starts) <= KEPT_LAST:
        return list(messages)

    roles = tuple(message["role"] for message in messages)
    first_of_shape: dict[tuple[str, ...], Sequence[Message]] = {}
    for start, end in itertools.pairwise(starts[: 1 - KEPT_LAST]):
        first_of_shape.setdefault(roles[start:end], messages[start:end])
    return [*messages[: starts[0]], *itertools.chain(*first_of_shape.values()), *messages[starts[-KEPT_LAST] :]]


def probes() -> Iterator[tuple[list[Message], list[Message]]]:
    """Long histories, each with what follows it. They tell whether a template counts or repeats earlier turns."""
    history: list[Message] = [{"role": "user", "content": "Hello"}]
    for turn in range(LONG_MESSAGES // 2 + 4):
        new: list[Message]
        if turn % 4 == 0:
            history.append(Reply(f"Answer {turn}").message())
            new = [{"role": "user", "content": f"Question {turn}"}]
        else:
            history.append(Reply(calls=(Call("probe_tool", {}),)).message())
            new = [{"role": "tool", "name": "probe_tool", "content": f"Result {turn}"}]
        if len(history) > LONG_MESSAGES:
            yield list(history), new
        history += new
