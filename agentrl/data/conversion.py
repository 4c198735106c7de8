"""Rewrites one row, in any format, as a native row, and keeps note of what was taken from where."""

from dataclasses import dataclass, field
from typing import Any

from agentrl.config.settings import CHECKERS, ColumnSettings, LogSettings
from agentrl.data import formats
from agentrl.data.answer_columns import ALIASES_KEY, VAGUE_COLUMNS, FoundAnswer, answer_fields, find_answer
from agentrl.data.choices import CHOICES_KEY, find_choices, letter_of, question_with_choices
from agentrl.data.native import TASK_KEYS_KEY, read_answer, read_list
from agentrl.data.pairs import Rating, find_rating
from agentrl.data.values import find_key, fold_key, read_boolean
from agentrl.episode import Json


@dataclass(frozen=True)
class ReadOptions:
    """How a run wants its rows read."""

    columns: ColumnSettings = field(default_factory=ColumnSettings)
    checker: str = "auto"  # for the rows that name none
    # Whether to guess the answer's column and to put options into the question. An environment that judges replies
    # in its own way reads such columns by itself.
    guess: bool = True
    logs: LogSettings = field(default_factory=LogSettings)


@dataclass
class ConvertedRow:
    """A native row, and where its parts came from."""

    native: Json
    layout: str
    prompt_column: str
    answer: FoundAnswer | None = None
    rating: Rating | None = None
    used_columns: list[str] = field(default_factory=list)  # those that were read, and yet remain in the native row


def convert_row(row: Any, options: ReadOptions) -> ConvertedRow:
    """Raises ValueError."""
    row, data_format = formats.recognize(row, options.columns.prompt)
    system_key = _find_system_prompt(row, data_format.prompt_key) if options.guess else None
    if system_key:
        row = row | {"system": row[system_key]}
    converted = ConvertedRow(data_format.read(row), data_format.name, data_format.prompt_key)
    converted.used_columns += filter(None, [system_key])
    native = converted.native

    reply_key = find_key(row, options.columns.reply)
    if reply_key:
        native["completion"] = row[reply_key]
        converted.used_columns.append(reply_key)

    rating = find_rating(native)
    if rating and rating.column != find_key(row, options.columns.answer):
        converted.rating = rating
        converted.used_columns.append(rating.column)

    converted.answer = _find_answer(row, converted, options)
    if data_format is formats.TOOLRL:
        converted.used_columns.append("reward_model")
    if converted.answer:
        if converted.answer.column == "answer" and converted.prompt_column == "question":
            del native["answer"]
        native.update(converted.answer.fields)
        for column in filter(None, (converted.answer.column, options.columns.aliases)):
            converted.used_columns.append(find_key(row, column) or column.partition(".")[0])
    if options.guess and isinstance(row.get(data_format.prompt_key), str) and "continuation" not in native:
        _add_choices(row, converted)

    if isinstance(native.get(TASK_KEYS_KEY), dict):
        native.update(native.pop(TASK_KEYS_KEY))
    _check_options_of_row(native, options)
    return converted


def _find_system_prompt(row: Json, prompt_key: str) -> str | None:
    """The key that holds it under another name than "system", unless the row's messages have their own."""
    prompt = row.get(prompt_key)
    first = prompt[0] if isinstance(prompt, list) and prompt else None
    if row.get("system") or (isinstance(first, dict) and "system" in (first.get("role"), first.get("from"))):
        return None
    names = ["system_prompt", "system_message"]
    if prompt_key == "input":  # a request of the Responses API
        names.append("instructions")
    return next((key for key in row if fold_key(key) in names and isinstance(row[key], str)), None)


def _find_answer(row: Json, converted: ConvertedRow, options: ReadOptions) -> FoundAnswer | None:
    native = converted.native
    columns = options.columns
    if columns.answer or columns.aliases:
        return find_answer(row, columns, options.guess)

    has_own_answers = native.get("answers") and not isinstance(native["answers"], dict)
    asks_only_for_calls = native.get("single_turn") is True and native.get("calls") is not None
    is_recorded_answer = "continuation" in native and not native.get("calls")
    if has_own_answers or (asks_only_for_calls and converted.layout != "plain" and not is_recorded_answer):
        return None
    if isinstance(native.get("answers"), dict):
        del native["answers"]

    is_question = converted.prompt_column in ("question", "prompt", "problem")  # whose "answer" is no guess
    if not is_question and not options.guess and not isinstance(row.get("answers"), dict):
        return None
    if is_question and not isinstance(row.get("reward_model"), dict):
        fields = answer_fields(row.get("answer"))
        if fields:
            return FoundAnswer("answer", row["answer"], fields)
    unread = {key: value for key, value in row.items() if key in native or key == "answers"}
    if is_recorded_answer or converted.rating:
        unread = {key: value for key, value in unread.items() if fold_key(key) not in VAGUE_COLUMNS}
    return find_answer(unread, columns, options.guess)


def _add_choices(row: Json, converted: ConvertedRow) -> None:
    choices = find_choices(row)
    if not choices:
        return
    native = converted.native
    question = native["messages"][-1]
    question["content"] = question_with_choices(question["content"], choices)
    native[CHOICES_KEY] = choices.texts
    converted.used_columns += choices.columns

    if converted.answer:
        # Each item of a list is a right option, and not another form of one.
        answers = [*native["answers"], *native.pop(ALIASES_KEY, ())]
        native["answers"] = list(dict.fromkeys(letter_of(answer, choices) for answer in answers))


def _check_options_of_row(native: Json, options: ReadOptions) -> None:
    if not isinstance(native.get("single_turn"), bool | None):
        try:
            native["single_turn"] = read_boolean(native["single_turn"])
        except ValueError as error:
            raise ValueError(f"single_turn {error}") from None

    if native.get(ALIASES_KEY):
        native[ALIASES_KEY] = list(read_list(native, ALIASES_KEY, read_answer) or ())
        if len(read_list(native, "answers", read_answer) or ()) > 1:
            raise ValueError(f"{ALIASES_KEY} are other forms of one answer, and this row has several answers")

    checker = native.get("checker")
    if isinstance(checker, str) and checker.strip().lower() in CHECKERS:
        native["checker"] = checker.strip().lower()
    if checker is None and options.checker != "auto" and native.get("answers"):
        native["checker"] = options.checker
