"""Serves the reports of runs while they go on. It only reads, and answers only under this machine's own names."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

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
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
NO_SUCH_PAGE = "There is no such page."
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


def make_app(runs: Sequence[Path]) -> web.Application:
    """/ is the report of the one run, or the comparison of several. /runs/N/ is that of the Nth, from 0."""
    app = web.Application()
    app.router.add_get("/{path:.*}", _ReportPages(runs).handle)
    return app


class _ReportPages:
    """Requests share each run's index, so they are answered one at a time, on the loop."""

    def __init__(self, runs: Sequence[Path]) -> None:
        self._runs = [WatchedRun(run) for run in runs]

    async def handle(self, request: web.Request) -> web.Response:
        # Another site can point its own name at this address, and its pages could then read the runs.
        host = re.sub(r":\d+$", "", request.headers.get("Host", "")).strip("[]")
        if host.lower() not in LOCAL_HOSTS:
            return _answer(HTTPStatus.FORBIDDEN, f"Open this page at {LOCAL_HOSTS[0]} or {LOCAL_HOSTS[1]}.")
        try:
            return self._route(request.path, request.query)
        except (InputError, OSError) as error:
            return _answer(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))

    def _route(self, path: str, query: Mapping[str, str]) -> web.Response:
        match = _RUN_ROUTE.fullmatch(path)
        if match and int(match["number"]) < len(self._runs):
            return self._answer_for_run(self._runs[int(match["number"])], match["resource"], query)
        if len(self._runs) == 1:
            return self._answer_for_run(self._runs[0], path.removeprefix("/"), query)
        return self._answer_for_all(path.removeprefix("/"), query)

    def _answer_for_run(self, run: WatchedRun, resource: str, query: Mapping[str, str]) -> web.Response:
        if resource == "":
            return _answer(HTTPStatus.OK, pages.run_page(None), "text/html")
        if resource == "tree":
            return _json_answer(run.tree(query.get("group", "")))
        if resource != "data":
            return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_PAGE)

        step = int(query["step"]) if re.fullmatch(r"\d{1,9}", query.get("step", "")) else None
        version = _short(f"{run.version()} {step}")
        if query.get("known") == version:
            return _answer(HTTPStatus.NO_CONTENT)
        return _json_answer(run.data(step) | {"version": version})

    def _answer_for_all(self, resource: str, query: Mapping[str, str]) -> web.Response:
        if resource == "":
            return _answer(HTTPStatus.OK, pages.comparison_page(None), "text/html")
        if resource != "data":
            return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_PAGE)

        version = _short(" ".join(run.version() for run in self._runs))
        if query.get("known") == version:
            return _answer(HTTPStatus.NO_CONTENT)
        numbers = [number for number, run in enumerate(self._runs) if read_status(run.path) != "starting"]
        data = page_data(compare_runs([self._runs[number].path for number in numbers]))
        for number, run in zip(numbers, data["runs"], strict=True):
            run["link"] = f"runs/{number}/"
        return _json_answer(data | {"version": version})


def _short(version: str) -> str:
    return hashlib.sha256(version.encode(errors="replace")).hexdigest()[:16]


def _json_answer(data: Json) -> web.Response:
    return _answer(HTTPStatus.OK, pages.to_json(data), "application/json")


def _answer(status: HTTPStatus, text: str = "", content_type: str = "text/plain") -> web.Response:
    body = text.encode(errors="replace")
    return web.Response(status=status, body=body, content_type=content_type, charset="utf-8", headers=HEADERS)
