"""A client for OpenAI-compatible chat APIs: keys, rate limits, retries and error messages."""

import asyncio
import email.utils
import logging
import math
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

import aiohttp

from agentrl.config.llms import ApiSettings
from agentrl.engines.clients.interface import LlmContextFull, LlmError, LlmReply, LlmRequest
from agentrl.engines.clients.wire import read_completion, request_body
from agentrl.engines.remote.client import LOOPBACK_HOSTS, error_text
from agentrl.engines.remote.retries import backoff_seconds
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files import strict_json

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10.0
MIN_SECRET_CHARACTERS = 8  # a shorter key is a placeholder such as "x", and hiding it would garble replies
HIDDEN_KEY = b"[key]"

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)
_CONTEXT_FULL = re.compile(rb"context[ _](length|window|size)|prompt is too long", re.IGNORECASE)


class _TryAgain(LlmError):
    """The request failed, but another try may succeed."""


@dataclass(frozen=True)
class _HttpAnswer:
    status: int
    retry_after: float | None  # in seconds
    content: bytes


class ApiLlm:
    """An `Llm` behind an API. `section` names its settings in messages, as in "judge".

    The key goes only into the request's header. Redirects are not followed, and an answer that repeats the key is
    cleaned before anything reads it.
    """

    def __init__(self, section: str, settings: ApiSettings, model: str) -> None:
        self._section = section
        self._settings = settings
        self._model = model
        self._key = _read_key(section, settings.key_env)
        self._url = _completions_url(settings.url or "")
        self._description = f"the API at {settings.url} ({section}.url)"

        self._slots = asyncio.Semaphore(settings.concurrency)
        self._paused_until = 0.0  # a Retry-After holds for all requests, on the clock of `time.monotonic`
        self._refused_fields: set[str] = set()

    async def complete(self, request: LlmRequest) -> LlmReply:
        """The model's reply. Raises `LlmError`."""
        body = request_body(request, self._model)
        tries = 0
        while True:
            tries += 1
            try:
                return self._read(await self._exchange(body), request)
            except _TryAgain as error:
                if tries > self._settings.retries:
                    count = f" Tried {tries} times." if tries > 1 else ""
                    raise LlmError(f"{error}{count}") from None
            await asyncio.sleep(backoff_seconds(tries))

    async def _exchange(self, body: Json) -> _HttpAnswer:
        """Sends the body when its turn comes, and again at once if the API wants one of its fields otherwise."""
        async with self._slots:
            while True:
                while time.monotonic() < self._paused_until:
                    await asyncio.sleep(self._paused_until - time.monotonic())
                sent = self._without_refused_fields(body)
                answer = await self._post(sent)
                if answer.status != HTTPStatus.OK and answer.retry_after is not None:
                    self._pause(answer.retry_after)
                if not self._note_refused_field(answer, sent):
                    return answer

    async def _post(self, body: Json) -> _HttpAnswer:
        # A connection for each request costs little beside a model's reply, and leaves nothing to close.
        timeout = self._settings.timeout
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_SECONDS)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        may_use_proxy = urlsplit(self._url).hostname not in LOOPBACK_HOSTS
        try:
            async with (
                aiohttp.ClientSession(timeout=limits, trust_env=may_use_proxy) as session,
                session.post(self._url, json=body, headers=headers, allow_redirects=False) as response,
            ):
                content = await response.read()
        except (aiohttp.ClientError, OSError, ValueError) as error:  # its own text may hold the request's headers
            if type(error) is TimeoutError:
                raise _TryAgain(f"{self._description} did not answer within {timeout:g} seconds.") from None
            raise _TryAgain(f"cannot reach {self._description}: {type(error).__name__}.") from None
        return _HttpAnswer(response.status, retry_after_seconds(response.headers), self._without_key(content))

    def _without_key(self, content: bytes) -> bytes:
        if len(self._key) < MIN_SECRET_CHARACTERS:
            return content
        in_json = strict_json.dumps(self._key)[1:-1]
        for spelling in (self._key, in_json, in_json.replace("/", "\\/")):
            content = content.replace(spelling.encode(), HIDDEN_KEY)
        return content

    def _pause(self, seconds: float) -> None:
        if seconds > self._settings.timeout:
            raise LlmError(
                f"{self._description} asks to wait {seconds:.0f} seconds, which is over --{self._section}.timeout."
            )
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _note_refused_field(self, answer: _HttpAnswer, sent: Json) -> bool:
        """OpenAI's reasoning models take no temperature, and have another name for max_tokens."""
        if answer.status != HTTPStatus.BAD_REQUEST:
            return False
        reason = error_text(answer.content).lower()
        if "support" not in reason:
            return False
        if "max_tokens" in sent and "max_completion_tokens" in reason:
            self._refused_fields.add("max_tokens")
            return True
        if "temperature" in sent and "temperature" in reason:
            if "temperature" not in self._refused_fields:
                log.warning("%s takes no temperature, so it samples at its own.", self._model)
            self._refused_fields.add("temperature")
            return True
        return False

    def _without_refused_fields(self, body: Json) -> Json:
        sent = {name: value for name, value in body.items() if name not in self._refused_fields}
        if "max_tokens" in self._refused_fields:
            sent["max_completion_tokens"] = body["max_tokens"]
        return sent

    def _read(self, answer: _HttpAnswer, request: LlmRequest) -> LlmReply:
        if answer.status != HTTPStatus.OK:
            raise self._status_error(answer)
        try:
            return read_completion(strict_json.loads(answer.content.decode()), request.tools)
        except (ValueError, LookupError, TypeError, AttributeError):  # some gateways send their errors with a 200
            raise _TryAgain(f"{self._description} sent no chat completion: {error_text(answer.content)}") from None

    def _status_error(self, answer: _HttpAnswer) -> LlmError:
        status = answer.status
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):  # their text often shows a part of the key
            if self._key:
                return LlmError(f"{self._description} refused the key in {self._settings.key_env} ({status}).")
            return LlmError(f"{self._description} wants a key ({status}). Pass --{self._section}.key_env VARIABLE.")

        message = f"{self._description} answered {status}: {error_text(answer.content).rstrip('.') or 'no reason'}."
        if status in _TRANSIENT_STATUSES or status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            return _TryAgain(message)
        if _CONTEXT_FULL.search(answer.content):
            return LlmContextFull(message)
        if status == HTTPStatus.NOT_FOUND:
            message += f" Check the URL, and the model's name, {self._model}."
        return LlmError(message)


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


def _completions_url(base_url: str) -> str:
    """A bare host gets the usual /v1, and a URL that already names the route stays as it is."""
    url = base_url.rstrip("/").removesuffix("/chat/completions")
    if not urlsplit(base_url).path.strip("/"):
        url += "/v1"
    return f"{url}/chat/completions"


def _read_key(section: str, variable: str | None) -> str:
    if not variable:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        name = variable if variable.isupper() else "that it names"  # anything else may be the key itself
        raise InputError(f"{section}.key_env: the environment variable {name} is not set")
    if not key.isascii() or not key.isprintable():
        raise InputError(f"{section}.key_env: the key in {variable} has characters that an HTTP header can't hold")
    return key
