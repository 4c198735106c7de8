"""Opens our pages in a real Chromium."""

import asyncio
import contextlib
import threading

from agentrl.report.server import make_app
from agentrl.system import http_server


@contextlib.contextmanager
def open_page(browser, url, **options):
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
        assert events == []
        assert all(address.startswith(url) for address in requested)


@contextlib.contextmanager
def watching(*runs):
    """The address of the server of agentrl watch."""
    stop = threading.Event()

    async def serve(listener):
        async with http_server.serving(make_app(runs), listener):
            await asyncio.to_thread(stop.wait)

    with http_server.listen() as listener:
        url = f"{http_server.url_of(listener)}/"
        thread = threading.Thread(target=asyncio.run, args=(serve(listener),))
        thread.start()
        try:
            yield url
        finally:
            stop.set()
            thread.join()
