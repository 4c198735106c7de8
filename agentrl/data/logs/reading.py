"""Recognises a log by its records, and reads it whole."""

import itertools
import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from agentrl.config.settings import LogSettings
from agentrl.data.conversations import is_trained
from agentrl.data.formats import FORMATS
from agentrl.data.logs import bodies, gateways, langfuse, opentelemetry
from agentrl.data.logs.entries import Crash, Entry, LoggedExchange, Mark, RecordedRun, ScoreRecord
from agentrl.data.logs.history import Frame, History, Request
from agentrl.data.logs.joining import Joiner, LeftOut, LoggedConversation, RunScore, opening_of
from agentrl.data.logs.rows import InferredTools, conversation_as_row
from agentrl.data.logs.scores import PassMarks
from agentrl.data.rows import read_rows
from agentrl.data.source_row import SourceRow
from agentrl.data.values import fold_key
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files import strict_json
from agentrl.system.secrets import redacted
from agentrl.tools.workspace.task import holds_tasks

log = logging.getLogger(__name__)

_MAX_PEEKED = 1000  # records that may come before the first which shows that a file is a log
_MAX_FAULTS = 5  # kinds that are listed
_PLACE_IN_RECORD = re.compile(r"\A(?:\w+\[\d+\]: )+")
_PROMPT_KEYS = {data_format.prompt_key for data_format in FORMATS}


def _layout_of(record: Any, score_name: str | None) -> str | None:
    layouts: dict[str, Callable[[Json], bool]] = {
        "LiteLLM": gateways.is_litellm,
        "batch": gateways.is_batch_line,
        "request and response": gateways.is_pair,
        "OpenTelemetry": opentelemetry.is_telemetry,
        "Langfuse": langfuse.is_langfuse,
        "benchmark run": partial(gateways.is_run, score_name=score_name),
    }
    return next((name for name, fits in layouts.items() if isinstance(record, dict) and fits(record)), None)


def peek_for_log(rows: Iterator[SourceRow], settings: LogSettings) -> tuple[bool, Iterator[SourceRow]]:
    """Whether the rows are those of a log, and all of them again. A log may open with errors, scores or other lines."""
    peeked = []
    for row in itertools.islice(rows, _MAX_PEEKED):
        peeked.append(row)
        if _layout_of(row.value, settings.score):
            return True, itertools.chain(peeked, rows)
        if not isinstance(row.value, dict) or _is_task(row.value, settings.score):
            break
    return False, itertools.chain(peeked, rows)


def _is_task(record: Json, score_name: str | None) -> bool:
    if gateways.is_rating(record, score_name):  # which may repeat the question
        return False
    is_failed_request = bodies.is_request(record) and bool(record.get("error") or record.get("response", 1) is None)
    return not is_failed_request and not _PROMPT_KEYS.isdisjoint(map(fold_key, record))


def is_data_folder(name: str | Path) -> bool:
    """Whether it holds Harbor's tasks, or the files of a log. Any other may only happen to have a split's name."""
    folder = Path(name).expanduser()
    if holds_tasks(folder):
        return True
    try:
        return folder.is_dir() and peek_for_log(read_rows(folder), LogSettings())[0]
    except InputError:
        return False


class Log:
    """The entries of a log, from which its conversations follow once all have been read."""

    def __init__(self, records: Iterable[SourceRow], source: str, settings: LogSettings) -> None:
        self.layouts: Counter[str] = Counter()
        self._source = source
        self._settings = settings
        self._history = History()
        self._runs: list[tuple[str, RecordedRun]] = []
        self._ratings: list[tuple[str, ScoreRecord]] = []
        self._crashed: set[Mark] = set()
        self._faults: dict[str, list[str]] = defaultdict(list)  # the places, by what can't be read there
        self._left_out: Counter[LeftOut] = Counter()
        self._read(records)
        every_score = [request.scores for request in self._history.requests]
        every_score += [rating.scores for _, rating in self._ratings] + [run.scores for _, run in self._runs]
        self._pass_marks = PassMarks(every_score, settings, source)

    def rows(self) -> list[SourceRow]:
        """One for each conversation that is to be taught, by its id. Raises InputError if there is none."""
        inferred = InferredTools()
        inferred.see(self._history.messages())
        conversations = [*self._joined(), *self._recorded_runs(inferred)]
        schemas = inferred.schemas()

        rows: dict[str, SourceRow] = {}
        for conversation in sorted(conversations, key=lambda each: (each.score is not None, each.score, each.opening)):
            row = conversation_as_row(conversation, schemas)
            self._left_out[LeftOut.DUPLICATE] += row["id"] in rows
            rows[row["id"]] = SourceRow(conversation.where, row)
        if not rows:
            reasons = [*self._account(), *self._fault_lines()]
            raise InputError(" ".join([f"{self._source}: this log has no conversation to learn from.", *reasons]))
        return [rows[row_id] for row_id in sorted(rows)]

    def describe(self) -> None:
        for line in self._account():
            log.info("  %s", line)

    def warn(self) -> None:
        for line in self._fault_lines():
            log.warning("%s", line)

    def _read(self, records: Iterable[SourceRow]) -> None:
        score_name = self._settings.score
        batches = gateways.Batches()
        telemetry = opentelemetry.Telemetry(score_name)
        readers = {
            "LiteLLM": gateways.read_litellm,
            "request and response": gateways.read_pair,
            "Langfuse": langfuse.read_langfuse,
            "benchmark run": gateways.read_run,
        }
        for where, record in records:
            layout = _layout_of(record, score_name)
            self.layouts.update(filter(None, [layout]))
            if layout == "batch":
                batches.add(where, record)
            elif layout == "OpenTelemetry":
                self._take(where, telemetry.read(where, record))
            elif layout:
                self._take(where, readers[layout](record, score_name))
            elif isinstance(record, dict) and bodies.is_request(record):
                self._take(where, gateways.read_pair(record, score_name))
            elif isinstance(record, dict) and gateways.is_rating(record, score_name):
                self._take(where, gateways.read_rating(record, score_name))
            else:
                self._faults["it is no request to a chat model, and no score of one"].append(where)

        for where, pair in batches.pairs():
            if pair:
                self._take(where, gateways.read_pair(pair, score_name))
            else:
                self._faults["a batch needs its requests and its results. Pass a folder with both files"].append(where)
        for where, entry in telemetry.rest():
            if isinstance(entry, ValueError):
                self._faults[str(entry)].append(where)
            else:
                self._take(where, [entry])

        self._history.finish()
        for request in self._history.requests:
            if request.fault:
                self._note_fault(request.where, request.fault)

    def _take(self, where: str, entries: Iterable[Entry]) -> None:
        try:
            for entry in entries:
                if isinstance(entry, LoggedExchange):
                    self._history.add(where, entry)
                elif isinstance(entry, RecordedRun):
                    self._runs.append((where, entry))
                elif isinstance(entry, Crash):
                    self._crashed.add(Mark("trace", entry.trace))
                else:
                    self._ratings.append((where, entry))
        except ValueError as error:
            self._note_fault(where, str(error))

    def _note_fault(self, where: str, fault: str) -> None:
        self._faults[_PLACE_IN_RECORD.sub("", fault)].append(where)

    def _joined(self) -> list[LoggedConversation]:
        known = {mark for request in self._history.requests for mark in request.marks}
        rated: dict[Mark, list[Json]] = defaultdict(list)
        for where, rating in self._ratings:
            if mark := next((mark for mark in rating.marks if mark in known), None):
                rated[mark].append(rating.scores)
            elif self._pass_marks.values([rating.scores]):
                self._faults["it is a score, and no request has its response, trace or session"].append(where)
        worst = {mark: self._pass_marks.extremes(scores) for mark, scores in rated.items()}

        def judge(request: Request) -> RunScore:
            verdict = self._verdict(
                [request.scores, *(scores for mark in request.marks for scores in worst.get(mark, ()))]
            )
            return verdict._replace(passed=False) if self._crashed.intersection(request.marks) else verdict

        joiner = Joiner(self._history.requests, judge)
        conversations = list(joiner.conversations())
        self._left_out.update(joiner.left_out)
        return conversations

    def _recorded_runs(self, inferred: InferredTools) -> Iterator[LoggedConversation]:
        for where, run in self._runs:
            verdict = self._verdict([run.scores])
            try:
                messages = bodies.read_messages(bodies.sent_items(run.request))
                tools = bodies.read_tools(run.request)
                if not any(map(is_trained, messages[1:])):
                    raise ValueError("the run has no reply")
            except ValueError as error:
                if verdict.passed is not False:
                    self._note_fault(where, str(error))
                    continue
                messages = []
            inferred.see(messages)
            if verdict.passed is False:
                self._left_out[LeftOut.FAILED_RUN] += 1
                continue
            frame = Frame("", strict_json.dumps(tools) if tools else None, ("", None))
            yield LoggedConversation(where, frame, messages, verdict.score, run.task or opening_of(messages))

    def _verdict(self, every_score: Iterable[Json]) -> RunScore:
        values = self._pass_marks.values(every_score)
        return RunScore(self._pass_marks.passes(values), min((value for _, value in values), default=None))

    def _account(self) -> list[str]:
        counts = {"requests": len(self._history.requests), "runs": len(self._runs)}
        found = " and ".join(f"{name}: {count}" for name, count in counts.items() if count)
        if not found:
            return [] if self._faults else ["It holds no request to a model."]
        lines = [f"Logged {found}."]
        if rule := self._pass_marks.rule():
            lines.append(f"A run with a score needs {rule}. See --logs.min_score.")
        else:
            lines.append("No score is used, so a run that ended without an error counts as good.")
        if self._pass_marks.ignored:
            lines.append(f"Scores that are not used: {', '.join(self._pass_marks.ignored)[:200]}. See --logs.score.")
        left_out = [f"{reason}: {self._left_out[reason]}" for reason in LeftOut if self._left_out[reason]]
        return lines + [f"Left out, {line}." for line in left_out]

    def _fault_lines(self) -> list[str]:
        faults = sorted(self._faults.items(), key=lambda fault: -len(fault[1]))
        lines = [
            f"Leaving out {len(places)} of the log's records, such as {places[0]}: {fault[:200]}."
            for fault, places in faults[:_MAX_FAULTS]
        ]
        if others := sum(len(places) for _, places in faults[_MAX_FAULTS:]):
            lines.append(f"Leaving out {others} more that can't be read.")
        if unread := self._pass_marks.unread:
            name, value = unread[0]
            lines.append(
                f"Scores that are no number and no known verdict, and so fail no run: {len(unread)}. "
                f'The first: "{name[:40]}" is {redacted(strict_json.dumps(value))[:40]}.'
            )
        return lines
