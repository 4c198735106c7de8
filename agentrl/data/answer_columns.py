"""Finds the right answer in a row, whatever its column is called, and writes it as a native row has it."""

import contextlib
import re
from typing import Any, NamedTuple

from agentrl.chat.latex import boxed_contents
from agentrl.config.settings import ColumnSettings
from agentrl.data.values import as_list, find_value, fold_key, read_text_list
from agentrl.episode import Json
from agentrl.system.files import strict_json

ALIASES_KEY = "answer_aliases"  # in a native row: other right forms of its one answer

# The columns that are taken for the answer, the likeliest first.
_ALIAS_COLUMNS = ("golden_answers", "gold_answers", "possible_answers", "accepted_answers", "acceptable_answers")
_PLAIN_COLUMNS = ["expected_answer", "final_answer", "correct_answer", "right_answer", "gold_answer", "answer_key"]
_PLAIN_COLUMNS += ["reference_answer", "gt_answer", "ground_truth", "gold", "gt", "expected", "expected_output"]
VAGUE_COLUMNS = ("solution", "target", "targets", "label")  # they may as well hold an essay, or a class of the row
ANSWER_COLUMNS = ("answers", "answer", *_ALIAS_COLUMNS, *_PLAIN_COLUMNS, *VAGUE_COLUMNS)

_KEYS_OF_FORMS = ("value", "target", "text", "aliases")  # in the objects of Search-R1, TriviaQA and SQuAD
_JSON_OF_FORMS = re.compile(r'\["|\{"target": ?\["')
_MAX_VAGUE_CHARS = 80
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3})")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")


class FoundAnswer(NamedTuple):
    """The right answer of a row."""

    column: str
    value: Any  # as the row has it
    fields: Json  # the keys that it gives the native row


def find_answer(row: Json, columns: ColumnSettings, guess: bool) -> FoundAnswer | None:
    """The answer in a column that the settings name, or in verl's. Failing that, with `guess`, in a likely one."""
    if columns.answer or columns.aliases:
        return _in_named_columns(row, columns)

    reward_model = row.get("reward_model")
    if isinstance(reward_model, dict) and reward_model.get("ground_truth") is not None:
        return _found("reward_model.ground_truth", _decoded(reward_model["ground_truth"]))
    if isinstance(row.get("answers"), dict):
        return _found("answers", row["answers"])
    if not guess:
        return None

    keys = {fold_key(key): key for key in reversed(row)}
    for name in ANSWER_COLUMNS:
        found = _guess_from(keys[name], row[keys[name]]) if name in keys else None
        if found:
            return found
    return None


def answer_fields(value: Any) -> Json:
    """The native keys for a value that is known to be the answer. Empty if it is blank."""
    if isinstance(value, dict):
        return _any_of([form for key in _KEYS_OF_FORMS for form in as_list(value.get(key)) if isinstance(form, str)])
    if isinstance(value, list) and _are_distinct_numbers(value):  # such as the roots of an equation
        return {"answers": value}
    if not isinstance(value, str):
        return _any_of(as_list(value))

    if "####" in value:  # GSM8K
        solution, _, final_answer = value.rpartition("####")
        return {"answers": [_THOUSANDS_SEPARATOR.sub("", final_answer.strip())], "solution": solution.strip()}
    boxes = boxed_contents(value)
    return _any_of(boxes[-1:] or [value])


def _in_named_columns(row: Json, columns: ColumnSettings) -> FoundAnswer | None:
    found = _found(columns.answer or "", find_value(row, columns.answer))
    aliases = find_value(row, columns.aliases)
    if aliases is None:
        return found

    forms = [*found.fields["answers"], *found.fields.get(ALIASES_KEY, ())] if found else []
    fields = _any_of(forms + read_text_list(aliases))
    return FoundAnswer(columns.answer or columns.aliases or "", None, fields) if fields else None


def _decoded(gold: Any) -> Any:
    """Parquet gives a column one type, so data sets that mix lists and texts store each list as its JSON."""
    if isinstance(gold, str) and _JSON_OF_FORMS.match(gold):
        with contextlib.suppress(ValueError):
            return strict_json.loads(gold)
    return gold


def _guess_from(key: str, value: Any) -> FoundAnswer | None:
    """None where the value does not look like an answer."""
    name = fold_key(key)
    if not isinstance(value, dict) and any(isinstance(item, list | dict | bool) for item in as_list(value)):
        return None
    if name == "answers":
        return FoundAnswer(key, value, {"answers": as_list(value)}) if value else None
    if name in _ALIAS_COLUMNS and not isinstance(value, dict):
        fields = _any_of(read_text_list(value))
        return FoundAnswer(key, value, fields) if fields else None

    found = _found(key, value)
    if found and name in VAGUE_COLUMNS:
        answer = str(found.fields["answers"][0])
        is_whole_text = answer == value and (len(answer) > _MAX_VAGUE_CHARS or "\n" in answer.strip())
        if is_whole_text:
            return None
    return found


def _found(column: str, value: Any) -> FoundAnswer | None:
    fields = answer_fields(value)
    return FoundAnswer(column, value, fields) if fields else None


def _any_of(forms: list[Any]) -> Json:
    """The native keys for an answer that has all these forms."""
    filled = [form for form in forms if form is not None and str(form).strip()]
    distinct = list({str(form): form for form in filled}.values())
    if not distinct:
        return {}
    if len(distinct) == 1:
        return {"answers": distinct}
    return {"answers": distinct[:1], ALIASES_KEY: distinct[1:]}


def _are_distinct_numbers(values: list[Any]) -> bool:
    if not all(_NUMBER.fullmatch(str(value)) for value in values):
        return False
    return len({float(value) for value in values}) > 1
