"""The report's table of episodes: what is shown, searched and filtered. assets/table.js reads it."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from agentrl.episode import Json, Message, StopReason
from agentrl.report.replay.selection import Selection
from agentrl.report.texts import PageTexts
from agentrl.rollout.tool_errors import error_in
from agentrl.runs.episodes import StoredEpisode, read_stored
from agentrl.system.files import strict_json

# These keep the page of a long run small enough for a browser.
MAX_ROWS = 200_000
MAX_MESSAGE_BYTES = 15_000_000  # of all rows' messages. Past it, a row has only its snippets and errors.
MESSAGE_CHARS = 2000  # of one message
SNIPPET_CHARS = 100  # of a question, a reply or an error in the table
BYTES_PER_MESSAGE = 10  # for the two numbers that stand for it in a row

_PARTICULARS = re.compile(r"""(?<!\w)'[^']*'|"[^"]*"|\d+(?:\.\d+)?""")  # by which errors of one kind differ


class EpisodeIndex:
    """A row for each selected episode, as far as the budgets go."""

    def __init__(self, files: Sequence[Path], selection: Selection) -> None:
        self.texts = PageTexts()
        self.rows: list[list[object]] = []
        self.total = 0  # the selected episodes, with those that have no row
        self.is_complete = True  # whether each has a row, with its messages
        self._selection = selection
        self._message_bytes = 0
        for number, path in enumerate(files, 1):
            self.add(path, share=number / len(files))  # so that all parts of the run are shown

    def add(self, path: Path, share: float) -> None:
        """Adds a file's episodes, until that share of each budget is spent."""
        for stored in filter(self._selection.matches, read_stored(path)):
            self.total += 1
            has_row = len(self.rows) < math.ceil(share * MAX_ROWS)
            has_messages = has_row and self._message_bytes < share * MAX_MESSAGE_BYTES
            if has_row:
                self.rows.append(self._row(stored, has_messages))
            if not has_messages:
                self.is_complete = False

    def is_over_budget(self, share: float) -> bool:
        return len(self.rows) >= share * MAX_ROWS or self._message_bytes >= share * MAX_MESSAGE_BYTES

    def _row(self, stored: StoredEpisode, has_messages: bool) -> list[object]:
        """The cells in the order of `readRow` in table.js. A list takes far less room than an object with keys."""
        add = self.texts.add
        line = stored.line
        branches = [*line.get("branches", ()), line]
        messages = [message for branch in branches for message in branch["messages"] if message["role"] != "system"]
        errors = _error_kinds(branches, messages)
        last_reply = line["turns"][-1]["reply"]
        return [
            stored.id,
            round(line["reward"], 3),
            None if line["advantage"] is None else round(line["advantage"], 2),
            add(line["task"]["id"]),
            add(last_question(line["task"]["messages"])[:SNIPPET_CHARS]),
            add((last_reply["content"] or last_reply["text"])[:SNIPPET_CHARS]),
            [add(name[:SNIPPET_CHARS] or "(malformed)") for name in stored.tools_called],
            add(line["stop"]),
            add(_outcome(line, bool(errors))),
            [add(error) for error in errors],
            add(strict_json.dumps({name: round(value, 3) for name, value in line["rewards"].items()})),
            self._message_numbers(messages) if has_messages else None,
        ]

    def _message_numbers(self, messages: Sequence[Message]) -> list[int]:
        """For each message, the number of its role and that of its text."""
        chars_before = self.texts.total_chars
        numbers = []
        for message in messages:
            numbers += [self.texts.add(message["role"]), self.texts.add(_message_text(message))]
        self._message_bytes += self.texts.total_chars - chars_before + BYTES_PER_MESSAGE * len(messages)
        return numbers


def last_question(messages: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def _message_text(message: Message) -> str:
    lines = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        lines.append(f"{call['function']['name']} {strict_json.dumps(call['function']['arguments'])}")
    text = "\n".join(lines)
    return text if len(text) <= MESSAGE_CHARS else f"{text[:MESSAGE_CHARS]}…"


def _error_kinds(branches: Sequence[Json], messages: Sequence[Message]) -> list[str]:
    """The errors of tools and of malformed calls, without the numbers and quotations in them."""
    errors = [error_in(message["content"]) for message in messages if message["role"] == "tool"]
    for branch in branches:
        errors += [call["error"] for turn in branch["turns"] for call in turn["reply"]["calls"]]
    kinds = (_PARTICULARS.sub("…", error[:MESSAGE_CHARS])[:SNIPPET_CHARS] for error in errors if error)
    return list(dict.fromkeys(kinds))


def _outcome(line: Json, has_errors: bool) -> str:
    """The environment's word. Without one, only some failures can be told, and no success."""
    if "hint" in line or "searched" in line:  # these count in no score
        return "hinted" if "hint" in line else "searched"
    if "success" in line:
        return "succeeded" if line["success"] else "failed"
    answer_reward = line["rewards"].get("answer")
    went_wrong = has_errors if answer_reward is None else answer_reward == 0
    return "failed" if went_wrong or line["stop"] != StopReason.DONE else ""
