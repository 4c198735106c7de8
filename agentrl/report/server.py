"""Serves the reports of runs while they go on. It only reads, and answers only under this machine's own names."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from aiohttp import web

from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.report import pages
from agentrl.report.compared_run import DAMAGE, KEY_DIGITS, run_key
from agentrl.report.comparison import At, choose_measure, compare_runs
from agentrl.report.comparison_data import page_data, pair_data
from agentrl.report.watched_places import WatchedPlaces, run_version, version_of
from agentrl.report.watched_run import WatchedRun
from agentrl.runs.monitor.safe_text import printable
from agentrl.system.files import strict_json

LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
NO_SUCH_PAGE = "There is no such page."
NO_SUCH_RUN = "This run is not among those that are watched. It may have been deleted, moved, replaced or damaged."
MANY_RUNS = 12  # with more, the first answer has no tests, so that the page need not wait for them
OPEN_RUNS = 4  # the indexes of so many are kept in memory

_RUN_ROUTE = re.compile(rf"/runs/(?P<name>.*)~(?P<key>[0-9a-f]{{{KEY_DIGITS}}})(?P<slash>/|$)(?P<resource>[^/]*)", re.S)

Query = Mapping[str, str]


def make_app(places: Sequence[Path], metric: str | None = None, at: At = "final") -> web.Application:
    """/ is the comparison, or leads to the only run. /runs/NAME~KEY/ is the report on a run, which the key decides."""
    app = web.Application()
    app.router.add_get("/{path:(?s:.*)}", _ReportPages(WatchedPlaces(places), metric, at).handle)
    return app


class _ReportPages:
    """Requests share what has been read, so they are answered one at a time, on the loop."""

    def __init__(self, places: WatchedPlaces, metric: str | None, at: At) -> None:
        self._places = places
        self._metric = metric
        self._at = at
        self._has_compared = False
        self._watched_run = functools.lru_cache(OPEN_RUNS)(WatchedRun)
        self._paths: dict[str, Path] = {}  # by key, of each run that was ever seen

    async def handle(self, request: web.Request) -> web.Response:
        # Another site can point its own name at this address, and its pages could then read the runs.
        host = re.sub(r":\d+$", "", request.headers.get("Host", "")).strip("[]")
        if host.lower() not in LOCAL_HOSTS:
            return _answer(HTTPStatus.FORBIDDEN, f"Open this page at {LOCAL_HOSTS[0]} or {LOCAL_HOSTS[1]}.")

        match = _RUN_ROUTE.fullmatch(request.path)
        if match and match["slash"]:
            return self._answer_for_run(match["key"], match["resource"], request.query)
        if match:
            return _redirect(f"{request.rel_url.raw_path}/")
        if request.path.startswith("/runs/"):
            return self._answer_for_name(request.path.removeprefix("/runs/").removesuffix("/"))
        return self._answer_for_all(request.path.removeprefix("/"), request.query)

    def _answer_for_run(self, key: str, resource: str, query: Query) -> web.Response:
        if resource == "":  # also for a run that is not here. The page says so, and shows it once it is.
            return _answer(HTTPStatus.OK, pages.run_page(None), "text/html")

        names = self._places.names()
        if key not in self._paths or run_key(self._paths[key]) != key:
            self._paths |= {own: path for path in names if (own := run_key(path))}
        path = self._paths.get(key)
        if not path or run_key(path) != key:
            return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_RUN)

        try:
            if resource != "data":
                return _json_answer(self._watched_run(path).answer(resource, query))
            place = {"name": names[path], "back": None if self._places.only_run() else "/"}
            version = version_of(run_version(path), place, query.get("step"))
            return _news(version, query, lambda: {**(self._watched_run(path).answer(resource, query) or {}), **place})
        except DAMAGE as error:
            reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            return _answer(HTTPStatus.CONFLICT, printable(f"The run's files can't be read: {reason}"))

    def _answer_for_name(self, name: str) -> web.Response:
        """An address that was typed. Links once named runs by their numbers, so a number leads to none."""
        for path, own_name in self._places.names().items():
            if own_name == name and not name.isdecimal() and (key := run_key(path)):
                return _redirect(_address(name, key))
        return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_RUN)

    def _answer_for_all(self, resource: str, query: Query) -> web.Response:
        if resource == "":
            if address := self._address_of_only_run(self._places.names()):
                return _redirect(f"{address}#")  # which drops the # of an old link, since that may be to another run
            return _answer(HTTPStatus.OK, pages.comparison_page(None), "text/html")
        if resource == "data":
            return self._answer_for_comparison(query)
        if resource == "tasks":
            return self._answer_for_pair(query)
        return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_PAGE)

    def _answer_for_comparison(self, query: Query) -> web.Response:
        version, runs = self._places.runs()
        with_tests = self._has_compared or len(runs) <= MANY_RUNS
        self._has_compared = True
        own = {
            "places": [printable(str(place)) for place in self._places.places],
            "onlyRun": self._address_of_only_run({run.path: run.name for run in runs}),
            "testsFollow": not with_tests,
        }
        version = version_of(version, own, self._metric, self._at)
        return _news(version, query, lambda: page_data(compare_runs(runs, self._metric, self._at, with_tests)) | own)

    def _answer_for_pair(self, query: Query) -> web.Response:
        _, runs = self._places.runs()
        by_key = {run.key: run for run in runs if not run.problem}
        first, second = (by_key.get(query.get(side, "")) for side in ("first", "second"))
        if not first or not second:
            return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_RUN)
        match = re.fullmatch(r"(\d{1,9}),(\d{1,9})", query.get("steps", ""))
        steps = [int(step) for step in match.groups()] if match else []
        return _json_answer(pair_data(choose_measure(runs, self._metric, self._at), first, second, steps))

    def _address_of_only_run(self, names: Mapping[Path, str]) -> str | None:
        path = self._places.only_run()
        key = path and run_key(path)
        return _address(names[path], key) if path and key else None


def _address(name: str, key: str) -> str:
    return f"/runs/{quote(name)}~{key}/"


def _news(version: str, query: Query, data: Callable[[], Json]) -> web.Response:
    if query.get("known") == version:
        return _answer(HTTPStatus.NO_CONTENT)
    return _json_answer(data() | {"version": version})


def _redirect(address: str) -> web.Response:
    return web.Response(status=HTTPStatus.FOUND, headers=HEADERS | {"Location": address})


def _json_answer(data: Json | None) -> web.Response:
    if data is None:
        return _answer(HTTPStatus.NOT_FOUND, NO_SUCH_PAGE)
    return _answer(HTTPStatus.OK, strict_json.dumps(data), "application/json")


def _answer(status: HTTPStatus, text: str = "", content_type: str = "text/plain") -> web.Response:
    body = text.encode(errors="replace")
    return web.Response(status=status, body=body, content_type=content_type, charset="utf-8", headers=HEADERS)
