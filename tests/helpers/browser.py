"""Opens our pages in a real Chromium."""

import asyncio
import contextlib
import threading
from urllib.parse import urljoin

import requests

from agentrl.report.server import make_app
from agentrl.system import http_server


@contextlib.contextmanager
def open_page(browser, url, requests_may_fail=False, **options):
    """The page must request nothing from elsewhere, and neither raise nor log anything."""
    with browser.new_context(offline=url.startswith("file:"), **options) as context:
        page = context.new_page()
        requested = []
        events = []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: events.append(str(error)))
        page.on("console", lambda message: events.append(message.text))
        page.goto(url)
        yield page
        assert [event for event in events if not (requests_may_fail and "Failed to load resource" in event)] == []
        own = urljoin(url, "/") if url.startswith("http") else url.partition("#")[0]
        assert all(address.startswith(own) for address in requested)


@contextlib.contextmanager
def watching(*places, port=0, **options):
    """The address of the first page of agentrl watch. For one run, that is the run's own."""
    stop = threading.Event()

    async def serve(listener):
        async with http_server.serving(make_app(places, **options), listener):
            await asyncio.to_thread(stop.wait)

    with http_server.listen(port=port) as listener:
        url = f"{http_server.url_of(listener)}/"
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),))
        thread.start()
        try:
            yield requests.get(url).url.removesuffix("#")
        finally:
            stop.set()
            thread.join()
