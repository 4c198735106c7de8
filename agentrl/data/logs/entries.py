"""What the reader of each layout makes of a log's records."""

import contextlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from agentrl.data.values import fold_key
from agentrl.episode import Json
from agentrl.system.files import strict_json


class Mark(NamedTuple):
    """An id by which a score refers to requests."""

    kind: Literal["request", "trace", "session"]
    id: str


@dataclass(frozen=True)
class LoggedExchange:
    """A request to a model, and its response, in the form of any of the APIs."""

    request: Json
    response: Any
    failed: bool = False
    cut_off: bool = False
    time: float = 0.0
    marks: tuple[Mark, ...] = ()
    scores: Json = field(default_factory=dict)  # by name
    lists_tools: bool = True  # False if the layout may leave out the tools that were offered


@dataclass(frozen=True)
class RecordedRun:
    """A whole conversation, as a benchmark records it."""

    request: Json  # with the replies among its messages
    scores: Json
    task: str | None  # which its other trials share


@dataclass(frozen=True)
class ScoreRecord:
    """Scores that stand apart from their requests. They are for the first of the `marks` that any request has."""

    marks: tuple[Mark, ...]
    scores: Json


@dataclass(frozen=True)
class Crash:
    """The agent's run with this trace has ended in an error."""

    trace: str


Entry = LoggedExchange | RecordedRun | ScoreRecord | Crash


def marks(request: Any = None, trace: Any = None, session: Any = None) -> tuple[Mark, ...]:
    """Those of the ids that are set, the narrowest first."""
    every = (Mark("request", str(request)), Mark("trace", str(trace)), Mark("session", str(session)))
    return tuple(mark for mark, value in zip(every, (request, trace, session), strict=True) if value not in (None, ""))


def decoded(value: Any) -> Any:
    """The list or object that a text holds as JSON, as databases and CSV files store them. Else the value itself."""
    for _ in range(2):  # a CSV export quotes once more what was stored as text
        if isinstance(value, str) and value.lstrip().startswith(("{", "[", '"')):
            with contextlib.suppress(ValueError):
                value = strict_json.loads(value)
    return value


def object_in(value: Any) -> Json:
    """The object that the value is or holds as JSON. Empty for anything else."""
    value = decoded(value)
    return value if isinstance(value, dict) else {}


def objects_in(value: Any) -> list[Json]:
    """The objects in a list, which may stand in a JSON text."""
    value = decoded(value)
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def folded(record: Json) -> Json:
    """With its keys in one spelling, since one logger has trace_id where another has traceId."""
    return {fold_key(key): value for key, value in record.items()}


def first_of(record: Json, *keys: str) -> Any:
    return next((record[key] for key in keys if record.get(key) not in (None, "")), None)


def seconds(value: Any) -> float:
    """A number or an ISO date as a time that orders a log's requests. 0 if it is neither."""
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        return float(value)
    with contextlib.suppress(ValueError, TypeError):
        moment = datetime.fromisoformat(value)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return 0.0
