"""A client for OpenAI-compatible chat APIs."""

import functools
import logging
import os
import re
from http import HTTPStatus
from urllib.parse import urlsplit

from agentrl.config.llms import ApiSettings
from agentrl.engines.clients.interface import LlmContextFull, LlmError, LlmReply, LlmRequest
from agentrl.engines.clients.refused_fields import find_refused, leave_out
from agentrl.engines.clients.wire import ProviderFailure, read_completion, request_body
from agentrl.engines.remote.retries import RetryRule, TransientError
from agentrl.engines.remote.transport import Refusal, error_reason, error_text, open_session, send, without_key
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.system.files import strict_json

log = logging.getLogger(__name__)

_BAD_REQUEST_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_CONTEXT_FULL = re.compile(rb"context[ _](length|window|size)|prompt is too long", re.IGNORECASE)


class ApiLlm:
    """An `Llm` behind an API. `section` names its settings in messages, as in "judge".

    An answer that repeats the key is cleaned before anything reads it.
    """

    def __init__(self, section: str, settings: ApiSettings, model: str) -> None:
        self._section = section
        self._settings = settings
        self._model = model
        self._key = read_key(section, settings.key_env)
        self._url = completions_url(settings.url or "")
        self._description = f"the API at {settings.url} ({section}.url)"
        self._retry = RetryRule(settings.retries, settings.timeout, settings.concurrency)
        self._refused: set[str] = set()  # the fields and schema keywords that this API does not take

    async def complete(self, request: LlmRequest) -> LlmReply:
        """The model's reply. Raises `LlmError`."""
        suspects: set[str] = set()  # they outlast a try, or a rate limit could keep them from ever being all found
        try:
            return await self._retry.run(functools.partial(self._try, request, suspects))
        except TransientError as error:
            count = f" Tried {error.tries} times." if error.tries > 1 else ""
            raise LlmError(f"{error}.{count}") from None
        except Refusal as refusal:
            raise self._explain(refusal) from None

    async def _try(self, request: LlmRequest, suspects: set[str]) -> LlmReply:
        content = await self._post_what_it_takes(request_body(request, self._model), suspects)
        try:
            return read_completion(strict_json.loads(content.decode()), request.tools, request.stop)
        except ProviderFailure as failure:
            raise TransientError(f"{self._description} {failure}") from None
        except (ValueError, LookupError, TypeError, AttributeError):  # some gateways send their errors with a 200
            raise TransientError(f"{self._description} sent no chat completion: {error_text(content)}") from None

    async def _post_what_it_takes(self, body: Json, suspects: set[str]) -> bytes:
        """Sends the body again without each field that is refused. Later requests do so only if that has helped."""
        while True:
            left_out = self._refused | suspects
            try:
                content = await self._post(leave_out(body, left_out))
                break
            except Refusal as refusal:
                if refusal.status not in _BAD_REQUEST_STATUSES or _CONTEXT_FULL.search(refusal.content):
                    raise
                suspect = find_refused(error_reason(refusal.content), body, left_out)
                if not suspect:
                    raise
                suspects.add(suspect)

        for name in sorted(suspects - self._refused):
            log.warning("%s takes no %s, so it is asked without.", self._model, name)
        self._refused |= suspects
        return content

    async def _post(self, body: Json) -> bytes:
        # A connection for each request costs little beside a model's reply, and leaves nothing to close.
        async with open_session(self._url) as session:
            content = await send(
                session, self._url, body, key=self._key, timeout=self._settings.timeout, server=self._description
            )
        return without_key(content, self._key)

    def _explain(self, refusal: Refusal) -> LlmError:
        status = refusal.status
        if refusal.is_about_key and self._key:
            return LlmError(f"{self._description} refused the key in {self._settings.key_env} ({status}).")
        if refusal.is_about_key:
            return LlmError(f"{self._description} wants a key ({status}). Pass --{self._section}.key_env VARIABLE.")
        if _CONTEXT_FULL.search(refusal.content):
            return LlmContextFull(f"{refusal}.")
        if status == HTTPStatus.NOT_FOUND:
            return LlmError(f"{refusal}. Check the URL, and the model's name, {self._model}.")
        return LlmError(f"{refusal}.")


def completions_url(base_url: str) -> str:
    """A bare host gets the usual /v1, and a URL that already names the route stays as it is."""
    url = base_url.rstrip("/").removesuffix("/chat/completions")
    if not urlsplit(base_url).path.strip("/"):
        url += "/v1"
    return f"{url}/chat/completions"


def read_key(section: str, variable: str | None) -> str:
    if not variable:
        return ""
    key = os.environ.get(variable, "").strip()
    if not key:
        name = variable if variable.isupper() else "that it names"  # anything else may be the key itself
        raise InputError(f"{section}.key_env: the environment variable {name} is not set")
    if not key.isascii() or not key.isprintable():
        raise InputError(f"{section}.key_env: the key in {variable} has characters that an HTTP header can't hold")
    return key
