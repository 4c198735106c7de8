"""The client of one inference server: its keys, its pooled connections, and the thread that serves them."""

import asyncio
import concurrent.futures
import functools
import json
import os
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import aiohttp

from agentrl.config.llms import is_base_url
from agentrl.engines.remote.retries import RetryRule
from agentrl.engines.remote.transport import OnLine, Refusal, open_session, send
from agentrl.errors import InputError, RunError


@dataclass(frozen=True)
class ServerKind:
    """The names that go with one kind of server, in messages and in the environment."""

    name: str  # as in "the NAME server at ..."
    article: str  # "a" or "an", whichever goes before the name
    engine: str  # as in --engine ENGINE. It is also the name of its section of settings, and of its package.
    key_variable: str
    admin_key_variable: str  # for the routes that change the server
    grammar_flags: str = ""  # with which, and with its tokenizer, it constrains decoding by llguidance


class HttpClient:
    """Sends requests to one server, for blocking and asynchronous callers alike.

    A failure that is worth another try raises `TransientError`, and any other `RunError`.

    Args:
        timeout: seconds to wait for a reply, unless a request gives its own.
        retries: further tries in `request_with_retries`.
        key: the key for all routes. Without it, keys come from the environment. They are not settings, so that they
            are never stored.
    """

    def __init__(self, url: str, kind: ServerKind, timeout: float, retries: int, key: str | None = None) -> None:
        if not is_base_url(url):
            raise InputError(f"{kind.engine}.url must look like http://HOST:PORT. A key goes in {kind.key_variable}.")
        self.url = url.rstrip("/")
        self.kind = kind
        self.description = f"the {kind.name} server at {self.url}"

        self._timeout = timeout
        self._retry = RetryRule(retries, timeout)
        self._key = key or os.environ.get(kind.key_variable, "").strip()
        self._admin_key = key or os.environ.get(kind.admin_key_variable, "").strip() or self._key
        self._session: aiohttp.ClientSession | None = None
        self._is_closed = False
        self._closing = threading.Lock()  # a request that came after the shut-down would wait for ever

        # A loop of its own, so that it serves blocking callers too, and a server that hangs can't hold up the exit.
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def request(
        self, route: str, body: Any = None, *, admin: bool = False, timeout: float | None = None, parse: bool = True
    ) -> Any:
        """POSTs `body`, or GETs without one, and returns the reply's JSON. It blocks, and tries once.

        Args:
            admin: whether the route needs the admin key.
            parse: False for a route whose reply is not JSON. The result is then None.
        """
        return self._submit(self._request(route, body, admin, timeout, parse)).result()

    async def request_async(
        self, route: str, body: Any, *, admin: bool = False, timeout: float | None = None, parse: bool = True
    ) -> Any:
        """Like `request`, without blocking the caller's event loop."""
        future = self._submit(self._request(route, body, admin, timeout, parse))
        return await asyncio.wrap_future(future)

    async def request_events(self, route: str, body: Any, on_event: Callable[[Any], None]) -> None:
        """POSTs `body`, and passes the JSON of each server-sent event to `on_event`, on the caller's event loop."""
        loop = asyncio.get_running_loop()
        lines: asyncio.Queue[bytes | None] = asyncio.Queue()
        sending = self._send(route, body, False, None, lambda line: loop.call_soon_threadsafe(lines.put_nowait, line))
        request = asyncio.wrap_future(self._submit(sending))
        request.add_done_callback(lambda _: lines.put_nowait(None))
        try:
            while (line := await lines.get()) is not None:
                if line.startswith(b"data: {"):
                    on_event(self._parsed(line.removeprefix(b"data: "), route))
            await request
        finally:
            request.cancel()

    def request_with_retries(
        self, route: str, body: Any = None, *, admin: bool = False, timeout: float | None = None, parse: bool = True
    ) -> Any:
        """Like `request`, but tries again after a `TransientError`."""
        attempt = functools.partial(self._request, route, body, admin, timeout, parse)
        return self._submit(self._retry.run(attempt)).result()

    def close(self) -> None:
        """Cancels the requests in flight, and ends the connections and the threads."""
        with self._closing:
            self._is_closed = True
        asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> concurrent.futures.Future[Any]:
        with self._closing:
            if not self._is_closed:
                return asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        coroutine.close()
        raise RunError(f"the connection to {self.description} is closed")

    async def _request(self, route: str, body: Any, admin: bool, timeout: float | None, parse: bool) -> Any:
        content = await self._send(route, body, admin, timeout)
        return self._parsed(content, route) if content and parse else None

    async def _send(
        self, route: str, body: Any, admin: bool, timeout: float | None, on_line: OnLine | None = None
    ) -> bytes:
        if self._session is None:  # only now, because aiohttp must make it on the loop that uses it
            self._session = open_session(self.url)
        key = self._admin_key if admin else self._key
        timeout = timeout or self._timeout
        try:
            return await send(
                self._session,
                self.url,
                body,
                key=key,
                timeout=timeout,
                server=self.description,
                route=route,
                on_line=on_line,
            )
        except Refusal as refusal:
            if not refusal.is_about_key:
                raise
            variable = self.kind.admin_key_variable if admin else self.kind.key_variable
            message = f"{self.description} refused the key for {route}. Set {variable} to its key."
            raise Refusal(message, refusal.status) from None

    def _parsed(self, content: bytes, route: str) -> Any:
        try:
            return json.loads(content)
        except ValueError:
            raise RunError(f"{self.description} answered {route} with something other than JSON") from None

    async def _shut_down(self) -> None:
        in_flight = asyncio.all_tasks() - {asyncio.current_task()}
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)
        if self._session:
            await self._session.close()
        await self._loop.shutdown_default_executor()  # whose threads look up host names
