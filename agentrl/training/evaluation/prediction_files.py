"""Reads a file of saved predictions. The results.jsonl of an earlier evaluation is one too."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentrl.chat.syntaxes import call_from_json
from agentrl.data.native import read_list
from agentrl.data.rows import read_rows
from agentrl.episode import Call, Json, Task
from agentrl.errors import InputError
from agentrl.training.evaluation.verdicts import TaskResult, fingerprint

log = logging.getLogger(__name__)

# The file's lines by task id, one for each sample. A line has "calls", "text" (a raw reply) or "answer".
Predictions = Mapping[str, Sequence[Json]]

# The keys of a Verdict that a report reads. A line that has them all need not be judged again.
_VERDICT_KEYS = {"correct", "calls_correct", "names_correct", "answer_correct", "mistakes", "calls", "stop", "reward"}


def read_predictions(path: str | Path, samples: int, task_ids: set[str]) -> Predictions:
    """Reads and checks the file. An id may come up to `samples` times, and at least one must be in `task_ids`."""
    predictions: dict[str, list[Json]] = {}
    for location, row in read_rows(path):
        try:
            prediction = _checked_prediction(row)
        except ValueError as error:
            raise InputError(f"{location}: {error}") from None

        task_id = str(prediction["id"])
        predictions.setdefault(task_id, []).append(prediction)
        if len(predictions[task_id]) > samples:
            raise InputError(
                f"{location}: the id {task_id} comes too often. For N samples of each row, pass --samples N."
            )

    unknown = [task_id for task_id in predictions if task_id not in task_ids]
    if len(unknown) == len(predictions):
        message = f"{path} has no prediction for any row of the data."
        if unknown:
            message += f" It has {unknown[0]}, and the data has {min(task_ids)}."
        raise InputError(message)
    if unknown:
        log.warning("%s has %d ids that the data lacks, such as %s. They are left out.", path, len(unknown), unknown[0])
    return predictions


def predicted_calls(prediction: Json) -> tuple[Call, ...] | None:
    """The prediction's "calls", or None if it has no such key."""
    return read_list(prediction, "calls", _read_call)


def stored_results(tasks: Sequence[Task], predictions: Predictions) -> list[TaskResult] | None:
    """The verdicts that the lines already hold, if they are those of a results.jsonl. Otherwise None.

    They are better than new ones, since they were made with the tools' results, which the file does not keep.
    """
    verdicts: dict[str, Any] = {}
    for task_id, lines in predictions.items():
        verdicts[task_id] = lines[0].get("samples", lines)
        if not all(_is_verdict(sample) for sample in verdicts[task_id]):
            return None

    results = []
    for task in tasks:
        if task.id not in predictions:
            continue
        first_line = predictions[task.id][0]
        if "task" in first_line and first_line["task"] != fingerprint(task):
            raise InputError(f"against: its row {task.id} was another task, so these are results on other data")
        results.append(TaskResult(task, verdicts[task.id]))
    return results


def _checked_prediction(row: Any) -> Json:
    """The row, with a numeric answer turned into text. Raises ValueError if it is no prediction."""
    has_id = isinstance(row, dict) and row.get("id") is not None
    if not has_id or all(row.get(key) is None for key in ("calls", "text", "answer")):
        raise ValueError('a prediction is an object with an "id", and "calls", "text" or "answer"')

    if type(row.get("answer")) in (int, float):  # isinstance would take a bool too
        row["answer"] = str(row["answer"])
    for key in ("text", "answer"):
        if not isinstance(row.get(key), str | None):
            raise ValueError(f"{key} must be a string")

    predicted_calls(row)  # raises if they are not a list
    return row


def _read_call(value: Any) -> Call:
    """Never raises: a bad call is the model's mistake and not the file's, so it becomes a Call with an error."""
    if not isinstance(value, dict):
        return call_from_json(value)
    if value.get("error"):
        return Call(str(value.get("name", "")), {}, str(value["error"]))
    return call_from_json(value.get("function", value))  # OpenAI's format wraps the call


def _is_verdict(sample: Any) -> bool:
    return isinstance(sample, dict) and sample.keys() >= _VERDICT_KEYS
