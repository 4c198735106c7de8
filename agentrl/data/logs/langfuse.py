"""Langfuse's observations, traces and scores, as its tables, its blob storage export and its API give them."""

from collections.abc import Iterator
from typing import Any

from agentrl.data.logs.bodies import is_request
from agentrl.data.logs.entries import (
    Crash,
    Entry,
    LoggedExchange,
    ScoreRecord,
    decoded,
    first_of,
    folded,
    marks,
    object_in,
    objects_in,
    seconds,
)
from agentrl.data.logs.scores import read_score
from agentrl.data.values import fold_key
from agentrl.episode import Json

_OTHER_LISTS = ("tags", "trace_tags", "input", "output", "tool_call_names", "tool_calls", "observations", "scores")
_SUBJECT_IDS = ("observation_id", "trace_id", "session_id")


def is_langfuse(record: Json) -> bool:
    if "meta" in record and "data" in record:  # a page of its API
        return all(map(is_langfuse, objects_in(record["data"]))) and isinstance(record["data"], list)
    fields = _fields(record)
    return _is_observation(fields) or _is_score(fields) or _is_trace(fields)


def read_langfuse(record: Json, score_name: str | None) -> Iterator[Entry]:
    fields = _fields(record)
    if _is_score(fields):
        yield from _read_score(fields)
        return

    is_observation = _is_observation(fields)
    ids = (fields.get("id"), fields.get("trace_id")) if is_observation else (None, fields.get("id"))
    own_marks = marks(*ids, fields.get("session_id"))
    for name, values in _score_columns(record):
        yield from (ScoreRecord(own_marks, {name: value}) for value in values)
    for key in ("data", "observations", "scores"):
        for part in objects_in(fields.get(key)):
            yield from read_langfuse({"sessionId": fields.get("session_id")} | part, score_name)

    failed = fields.get("level") == "ERROR"
    if is_observation and fields["type"] == "GENERATION":
        request, response = _request(decoded(fields.get("input"))), decoded(fields.get("output"))
        if isinstance(response, dict) and not response.keys() & {"role", "type", "choices", "output"}:
            response = fields["output"] if isinstance(fields["output"], str) else None  # the reply's text is JSON
        time = seconds(fields["start_time"])
        yield LoggedExchange(request, response, failed, time=time, marks=own_marks, lists_tools=False)
    elif is_observation and failed and not fields.get("parent_observation_id"):
        yield Crash(str(fields["trace_id"]))


def _fields(record: Json) -> Json:
    return {key: value for key, value in folded(record).items() if value is not None or key in ("input", "output")}


def _is_observation(fields: Json) -> bool:
    return {"trace_id", "start_time", "type"} <= fields.keys()


def _is_score(fields: Json) -> bool:
    return {"name", "value"} <= fields.keys() and bool(fields.keys() & {"subject", *_SUBJECT_IDS})


def _is_trace(fields: Json) -> bool:
    return {"id", "timestamp", "input", "output"} <= fields.keys() and bool(fields.keys() & {"bookmarked", "html_path"})


def _read_score(fields: Json) -> Iterator[ScoreRecord]:
    if fields.get("data_type") in ("TEXT", "CORRECTION"):
        return
    subject = _fields(object_in(fields.get("subject")))
    ids = fields | subject | {f"{subject.get('kind')}_id": subject.get("id")}
    is_category = fields.get("data_type") == "CATEGORICAL"  # whose number is 0 unless the user has given it one
    value = first_of(fields, "string_value", "value") if is_category else fields["value"]
    yield ScoreRecord(marks(*map(ids.get, _SUBJECT_IDS)), {str(fields["name"]): value})


def _score_columns(record: Json) -> Iterator[tuple[str, list[Any]]]:
    """A table's export has a column for each score's name, with a list of its values."""
    for name, cell in record.items():
        values = None if fold_key(name) in _OTHER_LISTS else decoded(cell)
        if isinstance(values, list) and all(not isinstance(v, dict) and read_score(v) is not None for v in values):
            yield name, values


def _request(value: Any) -> Json:
    """Its LangChain handler lists each tool as a message after the others."""
    request = value if isinstance(value, dict) and is_request(value) else {"input": value}
    key = "messages" if "messages" in request else "input"
    if not isinstance(request[key], list):
        return request
    tools = [item["content"] for item in request[key] if _is_listed_tool(item)]
    return {"tools": tools} | request | {key: [item for item in request[key] if not _is_listed_tool(item)]}


def _is_listed_tool(item: Any) -> bool:
    if not isinstance(item, dict) or item.get("role") != "tool" or "tool_call_id" in item:
        return False
    return isinstance(item.get("content"), dict) and bool(
        item["content"].keys() & {"function", "input_schema", "parameters"}
    )
