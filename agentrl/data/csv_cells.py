"""The value in one cell of a spreadsheet. Text stays text, unless the column or the spreadsheet says otherwise."""

import re
from typing import Any

from agentrl.data.answer_columns import ALIASES_KEY
from agentrl.data.values import read_text_list
from agentrl.system.files import strict_json

_JSON_COLUMNS = {
    "messages",
    "tools",
    "calls",
    "answers",
    "state",
    "continuation",
    "conversations",
    "gt",
    "reward_model",
}
_JSON_OR_TEXT_COLUMNS = {"prompt", "chosen", "rejected", "completion"}  # their plain text may start like JSON
_LIST_COLUMNS = {"answers", "gt", ALIASES_KEY}
_JSON_LIST_OR_OBJECT = re.compile(r'\[\s*["{\]\d-]|\{\s*["}]')

_TEXT_FORMULA = re.compile(r'="([^"]*)"')  # how a spreadsheet is made to keep a leading zero
_FORMULA_ERROR = re.compile(r"#(?:N/A|REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|SPILL!)|#{4,}")
_NEGATIVE = re.compile(r"\(([$€£][\d,.]+|[\d,]+\.\d+)\)|(\d[\d,.]*)-")  # as accountants write one
_SPACED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(?:[ '\u00a0\u202f]\d{3})+(?:[.,]\d+)?")
_DECIMAL_COMMA = re.compile(r"-?(?:(?:\d{1,3}(?:\.\d{3})+|\d+),\d+|[1-9]\d{0,2}(?:\.\d{3}){2,})")
_THOUSANDS_OR_DECIMALS = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


def read_cell(column: str, text: str, delimiter: str, is_answer: bool) -> Any:
    """Raises ValueError."""
    formula = _TEXT_FORMULA.fullmatch(text)
    if formula:
        text = formula[1]

    if column in _JSON_COLUMNS | _JSON_OR_TEXT_COLUMNS and _JSON_LIST_OR_OBJECT.match(text):
        try:
            return strict_json.loads(text)
        except ValueError as error:
            if column in _JSON_COLUMNS:
                raise ValueError(f"{column}: not valid JSON: {error}") from None

    if is_answer:
        return _read_answers(column, text, delimiter)
    return text


def may_be_thousands(answer: str, delimiter: str) -> bool:
    """Whether an answer that is read as 1.234 may mean 1234."""
    return delimiter == ";" and _THOUSANDS_OR_DECIMALS.fullmatch(answer) is not None


def _read_answers(column: str, text: str, delimiter: str) -> Any:
    if _FORMULA_ERROR.fullmatch(text):
        raise ValueError(f"{column} is {text}, the spreadsheet's sign of a formula that failed")

    text = _plain_number(column, text, delimiter)
    answers = read_text_list(text)
    if answers == [text] and column not in _LIST_COLUMNS:
        return text
    return answers


def _plain_number(column: str, text: str, delimiter: str) -> str:
    """A number without the spreadsheet's format. Any other text stays as it is."""
    negative = _NEGATIVE.fullmatch(text)
    if negative:
        text = f"-{negative[1] or negative[2]}"
    if _SPACED_THOUSANDS.fullmatch(text):
        text = re.sub(r"[\s']", "", text)
    if delimiter != ";":  # spreadsheets write semicolons where numbers have a decimal comma
        return text

    if _THOUSANDS_OR_DECIMALS.fullmatch(text) and "," in text:
        whole, part = text.split(",")
        raise ValueError(
            f"{column}: in a file with semicolons, {text} is ambiguous. Write {whole}{part} or {whole}.{part}0."
        )
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    return text
