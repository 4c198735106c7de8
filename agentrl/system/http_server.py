"""Starts and stops an aiohttp application. Every server of agentrl runs through this."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

LOOPBACK = "127.0.0.1"
BACKLOG = 4096  # a whole batch connects at once, perhaps while a forward pass holds the loop
SHUTDOWN_SECONDS = 0.1  # for answers that are under way
# The rest of a refused body is read for this long, and dropped. A client that is cut off while it sends would not see
# the refusal, and would only try again.
DRAIN_SECONDS = 60.0


def _is_our_fault(record: logging.LogRecord) -> bool:
    """What is not HTTP gets status 400, and needs no traceback. That would also quote its headers, with any key."""
    return not record.exc_info or not isinstance(record.exc_info[1], HttpProcessingError)


log = logging.getLogger(__name__)
log.addFilter(_is_our_fault)


def listen(host: str = LOOPBACK, port: int = 0) -> socket.socket:
    """Takes a port, or any free one for 0. Clients can connect at once, and wait until it is served. Raises OSError."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=BACKLOG)


def url_of(listener: socket.socket, host: str = LOOPBACK) -> str:
    """The address for clients, without a slash at its end."""
    if listener.family == socket.AF_INET6:
        host = f"[{host}]"
    return f"http://{host}:{listener.getsockname()[1]}"


@contextlib.asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    """Answers requests on the running loop until the block ends. A handler is cancelled if its client hangs up."""
    runner = web.AppRunner(
        app,
        logger=log,
        access_log=None,
        handler_cancellation=True,
        auto_decompress=False,  # a small body could unpack to any size, even before its key is checked
        lingering_time=DRAIN_SECONDS,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


def serve_forever(app: web.Application, listener: socket.socket) -> None:
    """Answers requests until a signal stops the process."""

    async def serve() -> None:
        async with serving(app, listener):
            await asyncio.Event().wait()

    asyncio.run(serve())
