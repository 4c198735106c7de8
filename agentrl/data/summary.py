"""Tells the user what was understood of a file, and which of its rows may not mean what they seem to."""

import difflib
import functools
import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.config.settings import CHECKERS
from agentrl.data import gold
from agentrl.data.answer_columns import ALIASES_KEY, ANSWER_COLUMNS
from agentrl.data.choices import CHOICES_KEY
from agentrl.data.conversations import is_trained, recorded_conversation
from agentrl.data.conversion import ConvertedRow
from agentrl.data.dates import possible_dates
from agentrl.data.formats import BFCL
from agentrl.data.logs.scores import read_score, scores_in
from agentrl.data.native import SPLIT_KEY
from agentrl.data.pairs import REPLY_KEYS, has_replies, with_completion
from agentrl.data.reply_text import has_call_text
from agentrl.data.serial_numbers import SerialNumbers
from agentrl.data.turns import asks_for_own_words, is_replayed
from agentrl.data.values import fold_key
from agentrl.episode import Task
from agentrl.errors import InputError
from agentrl.tools.calls import REPLAY_KEY

log = logging.getLogger(__name__)

_NATIVE_KEYS = ("tools", "calls", "answers", "single_turn", "state", "continuation", "checker", ALIASES_KEY)
# The keys of `Task.extra` that agentrl itself reads.
_READ_KEYS = {*_NATIVE_KEYS, *REPLY_KEYS, CHOICES_KEY, "reply", "possible_answer", "persona", REPLAY_KEY, SPLIT_KEY}
_READ_KEYS |= {"free_tools", "sequential", "model_written", "writer"}
_CALL_COLUMNS = ("call", "tool_calls", "expected_calls", "function_call")

_SUSPECT_ANSWER = re.compile(r"nan|n/a|null|\(\d+(?:,\d{3})*\)", re.IGNORECASE)
_ROUNDED_BY_SPREADSHEET = re.compile(r"\d\.\d+E\+(?:1[1-9]|[2-9]\d)")

_MAX_LISTED = 10  # rows in one warning, or keys in one line
_MAX_KEY_CHARS = 40
_MAX_REASON_CHARS = 200
_MAX_DISTINCT_KEYS = 1000  # that are looked at
_NEAR_MISS_RATIO = 0.82


@dataclass
class _Finding:
    first_place: str
    count: int = 0


class DataSummary:
    """Is shown each row as it is read, and speaks once all have been."""

    def __init__(self, source: str, log_layouts: Sequence[str] = ()) -> None:
        self._log_layouts = log_layouts
        self._source = source
        self._rows = 0
        self._layouts: Counter[str] = Counter()
        self._prompt_columns: Counter[str] = Counter()
        self._answer_columns: Counter[str] = Counter()
        self._gold: Counter[str] = Counter()  # rows, by the kind of gold that they have
        self._unused_keys: Counter[str] = Counter()
        self._without_gold: _Finding | None = None
        self._findings: dict[str, _Finding] = {}  # by the warning's text
        self._unsatisfiable: list[str] = []
        self._left_out: dict[str, _Finding] = {}  # by the column that rates the reply as bad
        self._serial_numbers = SerialNumbers()

    def add(self, where: str, converted: ConvertedRow, task: Task) -> None:
        self._rows += 1
        self._layouts[converted.layout] += 1
        self._prompt_columns[converted.prompt_column] += 1
        self._count_gold(where, converted, task)
        self._check_keys(where, converted, task)
        self._check_values(where, converted, task)

        if task.extra.get("checker") != "math":
            for answer in task.answers:
                self._serial_numbers.add(where, answer)

        reason = gold.why_unsatisfiable(task)
        if reason:
            self._unsatisfiable.append(f"{where} (id {task.id}): {reason[:_MAX_REASON_CHARS]}")

    def leave_out(self, where: str, column: str) -> None:
        """Counts a row whose reply is rated as bad."""
        self._left_out.setdefault(column, _Finding(where)).count += 1

    def check(self) -> None:
        """Raises InputError for what only all rows together show."""
        if self._left_out and not self._rows:
            raise InputError(
                f'{self._source}: every reply is rated as bad by "{min(self._left_out)}", so no row is left'
            )
        for suspect in self._serial_numbers.suspects():
            if suspect.is_likely:
                raise InputError(suspect.message)
            log.warning("%s", suspect.message)

    def describe(self) -> None:
        """Logs the layout, the columns that were taken, and those that were not."""
        origin = f"in the layout {' and '.join(self._layouts)}, with the prompt from {_names(self._prompt_columns)}"
        if self._log_layouts:
            origin = f"from a log in the layout {' and '.join(sorted(self._log_layouts))}, one for each conversation"
        log.info("%s: %s %s.", self._source, _rows(self._rows), origin)
        parts = []
        for kind, count in self._gold.items():
            origin = f" from {_names(self._answer_columns)}" if kind == "answers" else ""
            parts.append(f"{kind}{origin} in {_rows(count)}")
        log.info("  Gold: %s.", ", ".join(parts) or "none")
        if self._unused_keys:
            log.info("  Unused, unless your environment or reward reads them: %s.", _names(self._unused_keys))

    def warn(self) -> None:
        for column, finding in self._left_out.items():
            log.warning(
                'Leaving out %s whose "%s" rates the reply as bad. The first: %s. If that column holds a '
                'class, pass --columns.answer "%s".',
                _rows(finding.count),
                column,
                finding.first_place,
                column,
            )

        for text, finding in self._findings.items():
            log.warning("In %d of %s, %s The first: %s.", finding.count, _rows(self._rows), text, finding.first_place)

        if self._without_gold and self._without_gold.count < self._rows:
            log.warning(
                "In %d of %s, the answer is missing, though other rows have theirs. The first: %s.",
                self._without_gold.count,
                _rows(self._rows),
                self._without_gold.first_place,
            )

        if self._unsatisfiable:
            lines = self._unsatisfiable[:_MAX_LISTED]
            if len(self._unsatisfiable) > _MAX_LISTED:
                lines.append("...")
            listing = "".join(f"\n  {line}" for line in lines)
            count = len(self._unsatisfiable)
            log.warning("In %d of %d rows, the right calls break their own schema:%s", count, self._rows, listing)

    def _count_gold(self, where: str, converted: ConvertedRow, task: Task) -> None:
        if task.answers:
            self._gold["answers"] += 1
            self._answer_columns[converted.answer.column if converted.answer else "answers"] += 1
        if task.calls:
            self._gold["calls"] += 1
        if task.calls == () and task.tools != ():
            self._gold["that no call is right"] += 1
        if has_replies(task):
            try:
                with_completion(task)
                self._gold["recorded replies"] += 1
            except ValueError:
                self._note(where, "the reply is neither a text nor the assistant's messages, so SFT would refuse it.")

        if not task.answers and task.calls is None and not has_replies(task):
            self._without_gold = self._without_gold or _Finding(where)
            self._without_gold.count += 1

    def _check_keys(self, where: str, converted: ConvertedRow, task: Task) -> None:
        for key, value in task.extra.items():
            is_read = key in _READ_KEYS or fold_key(key) == "hint" or key in converted.used_columns
            is_derived = converted.answer is not None and key in converted.answer.fields
            if key == "score" and task.extra.get(REPLAY_KEY):
                continue
            if is_read or is_derived or value in (None, ""):
                continue
            if key not in self._unused_keys and len(self._unused_keys) >= _MAX_DISTINCT_KEYS:
                continue
            self._unused_keys[key] += 1
            if key == "reward_model" and isinstance(value, dict) and value.get("ground_truth") == "":
                continue  # verl's way to say that there is no gold

            meant = _closest_known_key(key)
            name = key[:_MAX_KEY_CHARS]
            if meant in ANSWER_COLUMNS:
                if not task.answers and not task.calls and (task.calls is None or key != "reward_model"):
                    self._note(where, f'"{name}" is not read as the answer. If it is, pass --columns.answer "{name}".')
            elif meant and meant not in converted.native:
                self._note(where, f'built-in rewards ignore "{name}". Did you mean "{meant}"?')

    def _check_values(self, where: str, converted: ConvertedRow, task: Task) -> None:
        if converted.layout == BFCL.name and task.calls is None:
            self._note(where, "the right calls are missing. Pass BFCL's possible_answer file as --answers.")
        if task.extra.get("checker") not in (None, *CHECKERS):
            self._note(where, f'"checker" is ignored, since it is none of {", ".join(CHECKERS)}.')

        for text in filter(_SUSPECT_ANSWER.fullmatch, task.answers[:1]):
            meaning = "a negative number" if text.startswith("(") else "a missing value"
            self._note(
                where, f"the answer looks like a spreadsheet's way to write {meaning}, but is taken as it stands."
            )
        if any(map(_ROUNDED_BY_SPREADSHEET.fullmatch, task.answers)):
            self._note(where, "the answer looks like a long number that a spreadsheet has rounded. Store it as text.")
        if any(len(possible_dates(answer)) > 1 for answer in task.answers):
            self._note(where, "the answer is a date whose day and month are unclear. Write it as YYYY-MM-DD.")

        answer = converted.answer
        if answer and fold_key(answer.column) == "answer" and isinstance(answer.value, list):
            if ALIASES_KEY in task.extra:
                self._note(where, 'any one item of the list in "answer" is right. To ask for all, name it "answers".')
            elif len(task.answers) > 1:
                self._note(
                    where, 'a reply must state all of "answer". To accept any one, pass --columns.aliases answer.'
                )

        if is_replayed(task) and asks_for_own_words(task):
            self._note(where, "a call has a long free text. SFT learns it, but a success in RL must repeat it exactly.")
        if "continuation" in task.extra and not task.extra.get(REPLAY_KEY):
            for name, value in scores_in([dict(task.extra)], None).items():
                if read_score(value) == 0:
                    self._note(where, f'"{name}" is 0 or false. To leave out failed runs, pass --logs.score "{name}".')

        replies = [message for message in recorded_conversation(task) if is_trained(message)]
        if any(has_call_text(reply["content"]) for reply in replies):
            self._note(where, "a reply holds a call that can't be read, which is trained as plain text.")

    def _note(self, where: str, text: str) -> None:
        self._findings.setdefault(text, _Finding(where)).count += 1


@functools.lru_cache(maxsize=_MAX_DISTINCT_KEYS)
def _closest_known_key(key: str) -> str | None:
    """The key that a user may have meant by this one."""
    name = fold_key(key[:_MAX_KEY_CHARS])
    if name in _CALL_COLUMNS:
        return "calls"
    if name == "reward_model":  # verl's, with a ground truth that could not be read
        return "answer"
    close = difflib.get_close_matches(name, [*_NATIVE_KEYS, *ANSWER_COLUMNS], n=1, cutoff=_NEAR_MISS_RATIO)
    if close:
        return close[0]
    for known in _NATIVE_KEYS:
        if sorted(name) == sorted(known):  # swapped letters, which count for much in a short word
            return known
    return "answer" if "answer" in name else None


def _names(keys: Counter[str]) -> str:
    names = [f'"{key[:_MAX_KEY_CHARS]}"' for key, _ in keys.most_common(_MAX_LISTED)]
    if len(keys) > _MAX_LISTED:
        names.append("...")
    return ", ".join(names)


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"
