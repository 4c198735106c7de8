"""Serves the reports of runs while they go on. It only reads, and listens only on loopback."""

import contextlib
import hashlib
import re
import threading
from collections.abc import Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report import pages
from agentrl.report.comparison import compare_runs
from agentrl.report.comparison_views import page_data
from agentrl.report.index import EpisodeIndex
from agentrl.report.replay.selection import Selection
from agentrl.report.run_data import run_data
from agentrl.report.texts import PageTexts
from agentrl.report.trees import group_tree
from agentrl.runs.records import episode_files, read_decoder, read_status

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")
GROWTH = 2  # an index may grow to this many times its budget, before it is thinned out by building it anew

_RUN_ROUTE = re.compile(r"/runs/(?P<number>\d{1,6})/(?P<resource>.*)")
_GROUP_ID = re.compile(r"(?P<phase>train|eval)-(?P<step>\d{1,9})-\d+")


class FileStamp(NamedTuple):
    """It changes when the file does."""

    path: Path
    size: int
    modified: int


def _stamp(path: Path) -> FileStamp:
    try:
        status = path.stat()
    except FileNotFoundError:
        return FileStamp(path, 0, 0)
    return FileStamp(path, status.st_size, status.st_mtime_ns)


class WatchedRun:
    """A run's folder, of which each episode file is read once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._index = EpisodeIndex([], Selection())
        self._indexed: list[FileStamp] = []

    def version(self) -> str:
        """It changes whenever there is news. A step's line of metrics is written after its episodes."""
        return f"{read_status(self.path)} {_stamp(self.path / 'metrics.jsonl')}"

    def data(self, step: int | None) -> Json:
        """If the run is too large to list whole, the rows are all those of `step`, where one is given."""
        self._update_index()
        if step is None or self._index.is_complete:
            return run_data(self.path, self._index, filtered=False)
        selection = Selection(step=step)
        return run_data(self.path, EpisodeIndex(selection.files(self.path), selection), filtered=True)

    def tree(self, group_id: str) -> Json:
        match = _GROUP_ID.fullmatch(group_id)
        if not match:
            return {"tree": None}
        selection = Selection(step=int(match["step"]), phase=match["phase"], episode=group_id)
        group = next(selection.batches(self.path), None)
        texts = PageTexts()
        tree = group_tree(group, read_decoder(self.path), texts) if group else None
        return {"tree": tree, "strings": texts.strings}

    def _update_index(self) -> None:
        stamps = [_stamp(file.path) for file in episode_files(self.path)]
        index, indexed = self._index, self._indexed
        self._indexed = []  # if reading fails halfway, the next try starts over

        has_only_grown = bool(indexed) and stamps[: len(indexed)] == indexed  # resuming may roll steps back
        if has_only_grown:
            for stamp in stamps[len(indexed) :]:
                index.add(stamp.path, GROWTH)
        if not has_only_grown or index.is_over_budget(GROWTH):
            self._index = EpisodeIndex([stamp.path for stamp in stamps], Selection())
        self._indexed = stamps


class PageAnswer(NamedTuple):
    status: HTTPStatus
    body: str = ""
    content_type: str = "text/plain"


NOT_FOUND = PageAnswer(HTTPStatus.NOT_FOUND, "There is no such page.")


class ReportServer(ThreadingHTTPServer):
    """/ is the report of the one run, or the comparison of several. /runs/N/ is that of the Nth, from 0."""

    def __init__(self, runs: Sequence[Path], port: int) -> None:
        super().__init__((LOCAL_HOSTS[0], port), _Handler)
        self._runs = [WatchedRun(run) for run in runs]
        self._lock = threading.Lock()

    @property
    def url(self) -> str:
        return f"http://{LOCAL_HOSTS[0]}:{self.server_port}/"

    def answer(self, path: str, query: dict[str, str]) -> PageAnswer:
        match = _RUN_ROUTE.fullmatch(path)
        with self._lock:
            if match and int(match["number"]) < len(self._runs):
                return self._answer_for_run(self._runs[int(match["number"])], match["resource"], query)
            if len(self._runs) == 1:
                return self._answer_for_run(self._runs[0], path.removeprefix("/"), query)
            return self._answer_for_all(path.removeprefix("/"), query)

    def _answer_for_run(self, run: WatchedRun, resource: str, query: dict[str, str]) -> PageAnswer:
        if resource == "":
            return PageAnswer(HTTPStatus.OK, pages.run_page(None), "text/html")
        if resource == "tree":
            return _json_answer(run.tree(query.get("group", "")))
        if resource != "data":
            return NOT_FOUND

        step = int(query["step"]) if re.fullmatch(r"\d{1,9}", query.get("step", "")) else None
        version = _short(f"{run.version()} {step}")
        if query.get("known") == version:
            return PageAnswer(HTTPStatus.NO_CONTENT)
        return _json_answer(run.data(step) | {"version": version})

    def _answer_for_all(self, resource: str, query: dict[str, str]) -> PageAnswer:
        if resource == "":
            return PageAnswer(HTTPStatus.OK, pages.comparison_page(None), "text/html")
        if resource != "data":
            return NOT_FOUND

        version = _short(" ".join(run.version() for run in self._runs))
        if query.get("known") == version:
            return PageAnswer(HTTPStatus.NO_CONTENT)
        numbers = [number for number, run in enumerate(self._runs) if read_status(run.path) != "starting"]
        data = page_data(compare_runs([self._runs[number].path for number in numbers]))
        for number, run in zip(numbers, data["runs"], strict=True):
            run["link"] = f"runs/{number}/"
        return _json_answer(data | {"version": version})


def _short(version: str) -> str:
    return hashlib.sha256(version.encode(errors="replace")).hexdigest()[:16]


def _json_answer(data: Json) -> PageAnswer:
    return PageAnswer(HTTPStatus.OK, pages.to_json(data), "application/json")


class _Handler(BaseHTTPRequestHandler):
    server: ReportServer

    def do_GET(self) -> None:
        answer = self._answer()
        body = answer.body.encode(errors="replace")
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.send_response(answer.status)
            self.send_header("Content-Type", f"{answer.content_type}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def _answer(self) -> PageAnswer:
        # Another site can point its own name at this address, and its pages could then read the runs.
        host = re.sub(r":\d+$", "", self.headers.get("Host", "")).strip("[]")
        if host.lower() not in LOCAL_HOSTS:
            return PageAnswer(HTTPStatus.FORBIDDEN, f"Open {self.server.url}")

        url = urlsplit(self.path)
        try:
            return self.server.answer(url.path, dict(parse_qsl(url.query)))
        except (InputError, OSError) as error:
            return PageAnswer(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    def log_message(self, *arguments: Any) -> None:
        """An open page asks every few seconds, which is no news."""
