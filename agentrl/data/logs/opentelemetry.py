"""OpenTelemetry's GenAI spans and events, as OTLP JSON or as the Python SDK's console exporters print them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from agentrl.data.logs.bodies import is_cut_off
from agentrl.data.logs.entries import (
    Crash,
    Entry,
    LoggedExchange,
    Mark,
    ScoreRecord,
    decoded,
    first_of,
    marks,
    object_in,
    objects_in,
    seconds,
)
from agentrl.data.logs.scores import scores_in
from agentrl.data.values import as_list
from agentrl.episode import Json

_MODEL_OPERATIONS = ("chat", "generate_content", "text_completion")
_MESSAGE_EVENT = re.compile(r"gen_ai\.(system|user|assistant|tool)\.message")
_ERROR_CODES = ("ERROR", "STATUS_CODE_ERROR", 2)
_OTLP_LEVELS = (("resourceSpans", "scopeSpans", "spans"), ("resourceLogs", "scopeLogs", "logRecords"))
_NO_CONTENT = (
    "the span has no messages. Record them with OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT, and export the "
    "log events too"
)


class _Signal(NamedTuple):
    """A span or an event, whichever exporter wrote it."""

    name: str
    trace: str
    span: str
    time: float
    attributes: Json
    body: Json
    failed: bool
    is_root: bool

    @property
    def marks(self) -> tuple[Mark, ...]:
        session = first_of(self.attributes, "gen_ai.conversation.id", "session.id")
        return (*marks(self.attributes.get("gen_ai.response.id")), *marks(self.span, self.trace, session))


def is_telemetry(record: Json) -> bool:
    is_printed = "attributes" in record and ("span_id" in record or "span_id" in object_in(record.get("context")))
    return is_printed or any(outer in record for outer, _, _ in _OTLP_LEVELS)


class Telemetry:
    """A request's messages stand in its span, in one event, or, up to version 1.36, in an event each."""

    def __init__(self, score_name: str | None) -> None:
        self._score_name = score_name
        self._read: set[tuple[str, str]] = set()  # by trace and span, as are the next two
        self._without_messages: dict[tuple[str, str], tuple[str, _Signal]] = {}
        self._events: dict[tuple[str, str], list[tuple[str, _Signal]]] = defaultdict(list)

    def read(self, where: str, record: Json) -> Iterator[Entry]:
        for signal in _signals(record):
            attributes = signal.attributes
            key = (signal.trace, signal.span)
            if signal.name == "gen_ai.choice" or _MESSAGE_EVENT.fullmatch(signal.name):
                self._events[key].append((where, signal))
                continue

            scores = scores_in([attributes], self._score_name)
            if "gen_ai.evaluation.name" in attributes:
                value = first_of(attributes, "gen_ai.evaluation.score.value", "gen_ai.evaluation.score.label")
                scores[str(attributes["gen_ai.evaluation.name"])] = value
            if scores:
                yield ScoreRecord(signal.marks, scores)

            operation = attributes.get("gen_ai.operation.name")
            if "gen_ai.input.messages" in attributes and operation in (None, *_MODEL_OPERATIONS):
                if key not in self._read or not signal.span:
                    self._read.add(key)
                    yield _exchange(signal)
            elif operation in _MODEL_OPERATIONS:
                self._without_messages[key] = (where, signal)
            elif signal.failed and signal.is_root:
                yield Crash(signal.trace)

    def rest(self) -> Iterator[tuple[str, Entry | ValueError]]:
        """What only the whole log shows."""
        for key, events in self._events.items():
            if key not in self._read:
                _, span = self._without_messages.pop(key, events[0])
                yield events[0][0], _exchange_of_events(span, [event for _, event in events])
        for key, (where, span) in self._without_messages.items():
            if key not in self._read and not span.failed:
                yield where, ValueError(_NO_CONTENT)


def _exchange(signal: _Signal) -> LoggedExchange:
    attributes = signal.attributes
    messages = decoded(attributes["gen_ai.input.messages"])
    system = decoded(attributes.get("gen_ai.system_instructions"))
    if system and isinstance(messages, list) and object_in(next(iter(messages), None)).get("role") != "system":
        messages = [{"role": "system", "parts": as_list(system)}, *messages]
    request = {"messages": messages, "tools": attributes.get("gen_ai.tool.definitions")}
    reply = objects_in(attributes.get("gen_ai.output.messages"))[:1]
    cut_off = is_cut_off(*as_list(attributes.get("gen_ai.response.finish_reasons"))[:1])
    return LoggedExchange(request, reply, signal.failed, cut_off, signal.time, signal.marks, lists_tools=False)


def _exchange_of_events(span: _Signal, events: list[_Signal]) -> LoggedExchange | ValueError:
    messages = []
    choices = []
    for event in sorted(events, key=lambda event: event.time):
        if role := _MESSAGE_EVENT.fullmatch(event.name):
            messages.append({"role": role[1], "tool_call_id": event.body.get("id"), **event.body})
        else:
            choices.append(event.body)
    if not any(message.get("content") for message in messages):
        return ValueError(_NO_CONTENT)
    response = {"choices": choices} if choices else None
    return LoggedExchange(
        {"messages": messages}, response, span.failed, time=span.time, marks=span.marks, lists_tools=False
    )


def _signals(record: Json) -> Iterator[_Signal]:
    items = [record] if "attributes" in record else []
    for outer, middle, inner in _OTLP_LEVELS:
        for resource in objects_in(record.get(outer)):
            items += [item for scope in objects_in(resource.get(middle)) for item in objects_in(scope.get(inner))]
    for item in items:
        signal = _signal(item)
        yield signal
        for event in objects_in(item.get("events")):
            yield _signal(event)._replace(trace=signal.trace, span=signal.span)


def _signal(item: Json) -> _Signal:
    attributes = item.get("attributes")
    attributes = _plain_pairs(attributes) if isinstance(attributes, list) else object_in(attributes)
    ids = object_in(item.get("context")) or item
    trace, span = (str(first_of(ids, f"{kind}_id", f"{kind}Id") or "").removeprefix("0x") for kind in ("trace", "span"))
    nanoseconds = seconds(first_of(item, "startTimeUnixNano", "timeUnixNano", "observedTimeUnixNano"))
    status = first_of(object_in(item.get("status")), "status_code", "code")
    body = object_in(item.get("body"))
    return _Signal(
        name=str(first_of(item, "event_name", "eventName") or attributes.get("event.name") or item.get("name")),
        trace=trace,
        span=span if span.strip("0") else "",
        time=nanoseconds / 1e9 or seconds(first_of(item, "start_time", "timestamp", "observed_timestamp")),
        attributes=attributes,
        body=_plain(body) if "kvlistValue" in body else body or attributes,
        failed=status in _ERROR_CODES or "error.type" in attributes,
        is_root="status" in item and not first_of(item, "parent_id", "parentSpanId"),
    )


def _plain_pairs(pairs: Any) -> Json:
    return {str(pair.get("key")): _plain(pair.get("value")) for pair in objects_in(pairs)}


def _plain(value: Any) -> Any:
    """The JSON value in one of OTLP's AnyValues, whose only key names its type."""
    kind, content = next(iter(object_in(value).items()), ("", None))
    if kind == "kvlistValue":
        return _plain_pairs(object_in(content).get("values"))
    if kind == "arrayValue":
        return [_plain(item) for item in objects_in(object_in(content).get("values"))]
    return int(str(content)) if kind == "intValue" else content
