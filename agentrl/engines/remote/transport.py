"""One HTTP request, to an inference server or a provider's API, and what its failure means.

It uses aiohttp, since `requests` needs a thread for each request in flight and several times the CPU.
"""

import email.utils
import json
import math
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from agentrl.engines.remote.retries import ServerBusy, ServerTimeout, ServerUnreachable, TransientError
from agentrl.errors import MAX_ERROR_CHARS, RunError

CONNECT_SECONDS = 10.0
KEEPALIVE_SECONDS = 4  # we drop an idle connection before the server would, at 5 seconds
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
ERROR_FIELDS = ("error", "message", "error_message", "detail")  # where servers put the reason for a refusal
MIN_SECRET_CHARACTERS = 8  # a shorter key is a placeholder such as "x", and hiding it would garble replies
HIDDEN_KEY = b"[key]"

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)

OnLine = Callable[[bytes], object]


class Refusal(RunError):
    """The server answered with an HTTP status that another try would not change."""

    def __init__(self, message: str, status: int = 0, content: bytes = b"") -> None:
        super().__init__(message)
        self.status = status
        self.content = content

    @property
    def is_about_key(self) -> bool:
        """The text of such a refusal often shows a part of the key, so it must not be repeated."""
        return self.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)


def open_session(url: str) -> aiohttp.ClientSession:
    """Pooled connections to the host of `url`, for the running loop. The caller closes it."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS)
    may_use_proxy = urlsplit(url).hostname not in LOOPBACK_HOSTS
    return aiohttp.ClientSession(connector=connector, trust_env=may_use_proxy)


async def send(
    session: aiohttp.ClientSession,
    url: str,
    body: Any,
    *,
    key: str,
    timeout: float,
    server: str,
    route: str = "",
    on_line: OnLine | None = None,
) -> bytes:
    """POSTs `body` as JSON to `url + route`, or GETs without one, and returns the reply's content.

    It tries once, and raises `TransientError` or `Refusal`, whose messages name the `server` and the route. The key
    goes only into the header, and no redirect is followed. With `on_line`, a good reply goes to that as it comes.
    """
    to_route = f" {route}" if route else ""
    try:
        async with session.request(
            "GET" if body is None else "POST",
            url + route,
            json=body,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_SECONDS),
            allow_redirects=False,
        ) as response:
            if on_line and response.status == HTTPStatus.OK:
                unfinished = b""  # aiohttp's own reader of lines has a limit
                async for chunk in response.content.iter_any():
                    *lines, unfinished = (unfinished + chunk).split(b"\n")
                    for line in lines:
                        on_line(line)
                return b""
            content = await response.read()
    except (aiohttp.ClientError, OSError, ValueError) as error:  # its own text may hold the request's headers
        if type(error) is TimeoutError:  # a time-out of connecting is a subclass
            raise ServerTimeout(f"{server} did not answer{to_route} within {timeout:g} seconds") from None
        raise ServerUnreachable(f"cannot reach {server} ({type(error).__name__})") from None

    status = response.status
    if status == HTTPStatus.OK:
        return content

    content = without_key(content, key)
    answered = f"answered {route} with" if route else "answered"
    message = f"{server} {answered} {status}: {error_text(content)}"
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRANSIENT_STATUSES:
        raise Refusal(message, status, content)
    retry_after = retry_after_seconds(response.headers)
    if retry_after or status == HTTPStatus.TOO_MANY_REQUESTS:
        raise ServerBusy(message, retry_after)
    raise TransientError(message)


def without_key(content: bytes, key: str) -> bytes:
    """The content with a mark in place of the key, however JSON spells that."""
    if len(key) < MIN_SECRET_CHARACTERS:
        return content
    in_json = json.dumps(key)[1:-1]
    for spelling in (key, in_json, in_json.replace("/", "\\/")):
        content = content.replace(spelling.encode(), HIDDEN_KEY)
    return content


def retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    """How long a Retry-After header asks to wait. It holds seconds or a date. None if it is absent or unreadable."""
    value = headers.get("Retry-After", "")
    try:
        seconds = float(value)
    except ValueError:
        date = email.utils.parsedate_tz(value)
        if date is None:
            return None
        seconds = email.utils.mktime_tz(date) - time.time()
    return max(seconds, 0.0) if math.isfinite(seconds) else None


def error_text(content: bytes) -> str:
    """The server's reason for a refusal, as one short line without a full stop."""
    return " ".join(error_reason(content).split())[:MAX_ERROR_CHARS].rstrip(".") or "no reason"


def error_reason(content: bytes) -> str:
    """The server's whole reason for a refusal. It may be plain text, or nested in JSON objects."""
    try:
        reason = json.loads(content)
    except ValueError:
        return content.decode(errors="replace")

    while isinstance(reason, dict):
        match reason:
            case {"metadata": {"raw": from_upstream}}:  # OpenRouter's own message only says that a provider failed
                return str(from_upstream)
            case {"message": str(message), "param": str(parameter)} if parameter not in message:
                return f"{message} ({parameter})"
        fields = [name for name in ERROR_FIELDS if reason.get(name)]
        if not fields:
            break
        reason = reason[fields[0]]
    return str(reason)
