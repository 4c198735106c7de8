"""The report's table of episodes: what is shown, searched and filtered. assets/table.js reads it."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from agentrl.episode import Json, Message
from agentrl.report.outcomes import outcome, paying_terms, tool_error
from agentrl.report.replay.selection import Selection
from agentrl.report.texts import PageTexts
from agentrl.runs.episodes import StoredEpisode, read_stored
from agentrl.system.files import strict_json

# These keep the page of a long run small enough for a browser.
MAX_ROWS = 200_000
MAX_MESSAGE_BYTES = 8_000_000  # of all rows' messages, which are for the search. Past it, a row has only its cells.
MESSAGE_CHARS = 2000  # of one message
SNIPPET_CHARS = 100  # of a question or a reply in the table
ERROR_CHARS = 200
MIN_ARGUMENT_CHARS = 3  # a shorter one is in an error by chance
BYTES_PER_MESSAGE = 6  # for the number that stands for it in a row
MALFORMED = "(malformed)"  # in the place of a tool's name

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
        self.add_episodes(list(read_stored(path)), share)

    def add_episodes(self, episodes: Sequence[StoredEpisode], share: float) -> None:
        paying = paying_terms(episodes)
        for stored in filter(self._selection.matches, episodes):
            self.total += 1
            has_row = len(self.rows) < math.ceil(share * MAX_ROWS)
            has_messages = has_row and self._message_bytes < share * MAX_MESSAGE_BYTES
            if has_row:
                self.rows.append(self._row(stored, paying, has_messages))
            if not has_messages:
                self.is_complete = False

    def is_over_budget(self, share: float) -> bool:
        return len(self.rows) >= share * MAX_ROWS or self._message_bytes >= share * MAX_MESSAGE_BYTES

    def _row(self, stored: StoredEpisode, paying: Collection[str], has_messages: bool) -> list[object]:
        """The cells in the order of `readRow` in table.js. A list takes far less room than an object with keys."""
        add = self.texts.add
        line = stored.line
        branches = stored.branches
        messages = [message for branch in branches for message in branch["messages"] if message["role"] != "system"]
        last_reply = line["turns"][-1]["reply"]
        return [
            stored.id,
            line["reward"],
            line["advantage"],
            add(line["task"]["id"]),
            add(line.get("env", "")),
            add(shortened(last_question(line["task"]["messages"]), SNIPPET_CHARS)),
            add(shortened(last_reply["content"] or last_reply["text"], SNIPPET_CHARS)),
            [add(shortened(name, SNIPPET_CHARS)) for name in _tools_tried(branches)],
            [add(stop) for stop in dict.fromkeys([line["stop"], *stored.branch_stops])],
            add(outcome(stored, paying)),
            [add(error) for error in _error_kinds(stored, messages)],
            self._message_numbers(messages) if has_messages else None,
        ]

    def _message_numbers(self, messages: Sequence[Message]) -> list[int]:
        chars_before = self.texts.total_chars
        numbers = list(dict.fromkeys(self.texts.add(_message_text(message)) for message in messages))
        self._message_bytes += self.texts.total_chars - chars_before + BYTES_PER_MESSAGE * len(numbers)
        return numbers


def last_question(messages: Sequence[Message]) -> str:
    return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")


def _message_text(message: Message) -> str:
    lines = [message["content"]] if message["content"] else []
    for call in message.get("tool_calls", ()):
        lines.append(f"{call['function']['name']} {strict_json.dumps(call['function']['arguments'])}")
    return "\n".join(lines)[:MESSAGE_CHARS]


def shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}…"


def _tools_tried(branches: Sequence[Json]) -> list[str]:
    """Each tool that was called, once. A call that could not be read counts for the tool that its text names, too."""
    names = []
    for branch in branches:
        for turn in branch["turns"]:
            reply = turn["reply"]
            names += [call["name"] for call in reply["calls"]]
            if any(call["error"] for call in reply["calls"]):
                names += [*_tool_named_in(reply, branch["tools"]), MALFORMED]
    return [name for name in dict.fromkeys(names) if name]


def _tool_named_in(reply: Json, tools: Sequence[Json]) -> list[str]:
    """The first one that the reply names outside its prose and its sound calls, if there is one."""
    unused = {tool["function"]["name"] for tool in tools} - {call["name"] for call in reply["calls"]}
    written = reply["text"].replace(reply["reasoning"] or "", "").replace(reply["content"], "")
    return [word for word in re.findall(r"[\w.-]+", written[:MESSAGE_CHARS]) if word in unused][:1]


def _error_kinds(stored: StoredEpisode, messages: Sequence[Message]) -> list[str]:
    """The errors of tools and of malformed calls, without the numbers, quotations and arguments in them."""
    given = stored.line["task"]["messages"]  # an error in an example is not the episode's
    errors = []
    calls: Sequence[Json] = ()
    for message in messages:
        calls = message.get("tool_calls", calls)
        if (error := tool_error(message)) and message not in given:
            errors.append(_without_arguments(error[:MESSAGE_CHARS], calls))
    for branch in stored.branches:
        errors += [call["error"] for turn in branch["turns"] for call in turn["reply"]["calls"] if call["error"]]
    kinds = (shortened(_PARTICULARS.sub("…", error[:MESSAGE_CHARS]), ERROR_CHARS) for error in dict.fromkeys(errors))
    return list(dict.fromkeys(kinds))


def _without_arguments(error: str, calls: Sequence[Json]) -> str:
    """Many tools repeat an argument without quotation marks, as in "no such member: Ada Lind"."""
    values = [value for call in calls for value in call["function"]["arguments"].values() if isinstance(value, str)]
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= MIN_ARGUMENT_CHARS and value in error:
            error = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", "…", error)
    return error
