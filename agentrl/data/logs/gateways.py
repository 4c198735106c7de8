"""The layouts that hold the APIs' own bodies: pairs of them, batch files, LiteLLM's logs, and benchmarks' runs."""

import base64
import contextlib
import re
from collections.abc import Iterator
from typing import Any

from agentrl.data.logs.bodies import is_request, is_response
from agentrl.data.logs.entries import (
    Entry,
    LoggedExchange,
    Mark,
    RecordedRun,
    ScoreRecord,
    decoded,
    first_of,
    folded,
    marks,
    object_in,
    seconds,
)
from agentrl.data.logs.scores import scores_in
from agentrl.data.values import as_list
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.tools.results import reported_error

_REQUEST_KEYS = ("request", "request_body", "kwargs")
_RESPONSE_KEYS = ("response", "response_body", "response_obj", "completion")
_ERROR_KEYS = ("error", "error_message", "exception")
_TRAJECTORY_KEYS = ("traj", "trajectory")
_TRACE_KEYS = ("trace_id", "run_id", "episode_id")
_SESSION_KEYS = ("session_id", "conversation_id", "thread_id")
_TIME_KEYS = ("timestamp", "time", "start_time", "created_at")
_ERROR_STATUS = re.compile(r"[45]\d\d\b.*|error|failure|failed|cancelled", re.IGNORECASE)
_SDK_ERRORS = ("Error code: ", "Connection error.", "Request timed out")  # as OpenAI's and Anthropic's exceptions print


# A request beside its response


def is_pair(record: Json) -> bool:
    fields = folded(record)
    has_nested_request = is_request(_body(first_of(fields, *_REQUEST_KEYS)))
    if has_nested_request and any(key in fields for key in (*_RESPONSE_KEYS, *_ERROR_KEYS)):
        return True
    return is_request(record) and is_response(_body(first_of(fields, *_RESPONSE_KEYS)))


def read_pair(record: Json, score_name: str | None) -> Iterator[Entry]:
    """Also a record that holds only a request and its error."""
    fields = folded(record)
    request = _body(first_of(fields, *_REQUEST_KEYS)) or record
    envelope = first_of(fields, *_RESPONSE_KEYS)
    response = _unwrapped(envelope)
    body = object_in(response)
    statuses = [first_of(part, "status_code", "status") for part in (fields, folded(object_in(envelope)))]
    failed = any(fields.get(key) for key in _ERROR_KEYS) or bool(body.get("error"))
    failed |= any(_ERROR_STATUS.fullmatch(str(status)) for status in statuses)
    if isinstance(response, str):
        failed |= response.startswith(_SDK_ERRORS) or bool(reported_error(response))

    places = [record, object_in(record.get("metadata")), object_in(request.get("metadata"))]
    yield LoggedExchange(
        request,
        response,
        failed,
        time=seconds(first_of(fields, *_TIME_KEYS) or first_of(body, "created", "created_at")),
        marks=tuple(mark for place in places for mark in _marks_in(place)),
        scores=scores_in(places, score_name),
    )


def is_rating(record: Json, score_name: str | None) -> bool:
    return bool(_marks_in(record)) and bool(scores_in([record], score_name))


def read_rating(record: Json, score_name: str | None) -> Iterator[Entry]:
    """A line of its own, which names a response, a trace or a session."""
    yield ScoreRecord(_marks_in(record), scores_in([record], score_name))


def _unwrapped(value: Any) -> Any:
    """The body itself, or that of an HTTP message with its headers."""
    value = decoded(value)
    return decoded(first_of(object_in(value), "body", "json")) or value


def _body(value: Any) -> Json:
    return object_in(_unwrapped(value))


def _marks_in(record: Json) -> tuple[Mark, ...]:
    fields = folded(record)
    request = first_of(fields, "response_id", "request_id", "custom_id")
    return marks(request, first_of(fields, *_TRACE_KEYS), first_of(fields, *_SESSION_KEYS))


# Batch files


def is_batch_line(record: Json) -> bool:
    if "custom_id" not in record or is_pair(record):
        return False
    is_openais_result = {"response", "error"} <= record.keys() or "status_code" in object_in(record.get("response"))
    return _is_batch_request(record) or is_openais_result or "type" in object_in(record.get("result"))


def _is_batch_request(record: Json) -> bool:
    return is_request(object_in(first_of(record, "body", "params")))


class Batches:
    """OpenAI's and Anthropic's. The requests and the results stand in different files, and share a `custom_id`."""

    def __init__(self) -> None:
        self._halves: dict[tuple[bool, str], tuple[str, Json]] = {}  # by whether it is the request, and by its id

    def add(self, where: str, record: Json) -> None:
        key = (_is_batch_request(record), str(record["custom_id"]))
        earlier_place, earlier = self._halves.setdefault(key, (where, record))
        if earlier != record:
            raise InputError(f"{where}: its custom_id is also that of {earlier_place}. Read each batch by itself.")

    def pairs(self) -> Iterator[tuple[str, Json | None]]:
        """Each request with its result, as one record. None for a line whose other half is missing."""
        for (is_input, custom_id), (where, record) in self._halves.items():
            _, other = self._halves.get((not is_input, custom_id), ("", None))
            if other is None:
                yield where, None
            elif is_input:
                response = other.get("response") or object_in(other.get("result")).get("message")
                yield where, record | other | {"request": first_of(record, "body", "params"), "response": response}


# LiteLLM


def is_litellm(record: Json) -> bool:
    return "standard_logging_object" in record or ("call_type" in record and {"messages", "response"} <= record.keys())


def read_litellm(record: Json, score_name: str | None) -> Iterator[Entry]:
    """Its StandardLoggingPayload, or a row of the proxy's spend logs."""
    outer = record
    record = object_in(record.get("standard_logging_object")) or record
    if not any(kind in str(record.get("call_type")) for kind in ("completion", "responses", "messages")):
        return
    if "redacted-by-litellm" in str(record.get("response")):
        raise ValueError("LiteLLM has redacted its messages. See its setting turn_off_message_logging")

    request = object_in(record.get("model_parameters")) | _body(record.get("proxy_server_request"))
    if messages := decoded(record.get("messages")):
        request["messages"] = messages
        if object_in(as_list(messages)[0]).get("role") == "system":
            request.pop("system", None)  # it has been copied there
    request["previous_response_id"] = _providers_id(request.get("previous_response_id"))
    response = decoded(record.get("response"))
    if isinstance(response, dict):
        response = response | {"id": _providers_id(response.get("id"))}

    metadata = object_in(record.get("metadata"))
    own_metadata = [object_in(metadata.get(key)) for key in ("requester_metadata", "spend_logs_metadata")]
    yield LoggedExchange(
        request,
        response,
        failed=record.get("status") == "failure",
        time=seconds(record.get("startTime")),
        marks=(*marks(record.get("id")), *(mark for place in (record, *own_metadata) for mark in _marks_in(place))),
        scores=scores_in([outer, record, metadata, *own_metadata], score_name),
    )


def _providers_id(response_id: Any) -> Any:
    """LiteLLM wraps a response's id in one of its own, and logs now the one and now the other."""
    with contextlib.suppress(ValueError):
        text = base64.b64decode(str(response_id).removeprefix("resp_"), validate=True).decode()
        if text.startswith("litellm:"):
            return text.rpartition("response_id:")[2]
    return response_id


# Benchmarks


def is_run(record: Json, score_name: str | None) -> bool:
    """A row with "messages" is one only if the user names its score. Otherwise it is a task or a demonstration."""
    if "messages" in record:
        return "continuation" not in record and score_name in scores_in([record], score_name)
    messages = first_of(record, *_TRAJECTORY_KEYS)
    if not isinstance(messages, list) or record.keys() & {"prompt", "question"}:
        return False
    return "role" in object_in(messages[0]) if messages else "reward" in record  # one that crashed has none


def read_run(record: Json, score_name: str | None) -> Iterator[Entry]:
    """As tau-bench writes one: {"task_id": ..., "reward": ..., "traj": [MESSAGE, ...]}."""
    request: Json = {key: record[key] for key in ("system", "tools") if key in record}
    request["messages"] = first_of(record, "messages", *_TRAJECTORY_KEYS)
    task = first_of(record, "task_id", "instance_id")
    yield RecordedRun(request, scores_in([record], score_name), None if task is None else str(task))
