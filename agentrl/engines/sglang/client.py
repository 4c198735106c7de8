"""HTTP to an SGLang server: pooled connections, keys, time-outs and its several forms of error."""

import asyncio
import concurrent.futures
import os
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import requests

from agentrl.errors import InputError, RunError
from agentrl.settings import SglangSettings

CONNECT_SECONDS = 5.0


class TransientError(RunError):
    """Another try may succeed."""


class Unreachable(TransientError):
    """The server is down, or has just been."""


def pause(attempt: int) -> float:
    """Seconds to wait before a try. The first is number 0."""
    return min(0.25 * 2**attempt, 30.0) if attempt else 0.0


def _error_text(response: requests.Response) -> str:
    try:
        body = response.json()
    except ValueError:
        body = response.text
    while isinstance(body, dict):
        body = next((body[key] for key in ("error", "message", "error_message", "detail") if body.get(key)), str(body))
    return " ".join(str(body).split())[:300]


class Client:
    def __init__(self, url: str, settings: SglangSettings, key: str | None = None) -> None:
        """Without `key`, keys come from the environment. They are no settings, so that they are never stored."""
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or "@" in url or parts.query:
            raise InputError("sglang.url must look like http://HOST:PORT. A key goes in SGLANG_API_KEY.")
        self.url, self._settings = url.rstrip("/"), settings
        self._key = key or os.environ.get("SGLANG_API_KEY", "").strip()
        self._admin_key = key or os.environ.get("SGLANG_ADMIN_API_KEY", "").strip() or self._key
        self._session = requests.Session()
        self._session.trust_env = parts.hostname not in ("127.0.0.1", "localhost", "::1")  # no proxy for loopback
        self._session.mount(self.url, requests.adapters.HTTPAdapter(pool_maxsize=settings.concurrency + 1))

    def send(self, route: str, body: Any = None, *, admin: bool = False, timeout: float | None = None) -> Any:
        """One try: a POST of `body`, or a GET without one."""
        key, timeout = self._admin_key if admin else self._key, timeout or self._settings.timeout
        server = f"the SGLang server at {self.url}"
        try:
            response = self._session.request(
                "GET" if body is None else "POST",
                self.url + route,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=(CONNECT_SECONDS, timeout),
                allow_redirects=False,
            )
        except requests.ReadTimeout:
            raise TransientError(f"{server} did not answer {route} within {timeout:g} seconds") from None
        except requests.RequestException as error:
            raise Unreachable(f"cannot reach {server} ({type(error).__name__})") from None
        if response.status_code in (401, 403):
            raise RunError(f"{server} refused the key for {route}. Set SGLANG_{'ADMIN_' * admin}API_KEY.")
        if response.status_code != 200:
            kind = TransientError if response.status_code >= 500 or response.status_code == 429 else RunError
            raise kind(f"{server} answered {route} with {response.status_code}: {_error_text(response)}")
        try:
            return response.json() if response.content else None
        except ValueError:
            raise RunError(f"{server} answered {route} with something other than JSON") from None

    def ready(self) -> bool:
        try:
            self.send("/ready", timeout=5)
        except RunError as error:
            return not isinstance(error, TransientError)  # a router may not have this route
        return True

    def insist(self, route: str, body: Any = None, **options: Any) -> Any:
        """`send`, with the retries."""
        for attempt in range(self._settings.retries):
            try:
                return self.send(route, body, **options)
            except TransientError:
                time.sleep(pause(attempt + 1))
        return self.send(route, body, **options)

    async def send_later(self, route: str, body: Any, **options: Any) -> Any:
        """`send` on a daemon thread. A pool's thread would hold up the exit for as long as the server hangs."""
        result: concurrent.futures.Future[Any] = concurrent.futures.Future()
        result.set_running_or_notify_cancel()

        def work() -> None:
            try:
                result.set_result(self.send(route, body, **options))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return await asyncio.wrap_future(result)

    def close(self) -> None:
        self._session.close()
