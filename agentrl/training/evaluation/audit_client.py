"""Asks a deployed server for a reply as any OpenAI client would, and for the prompt that it builds."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import aiohttp

from agentrl.config.llms import ApiSettings
from agentrl.engines.clients.api import completions_url, read_key
from agentrl.engines.clients.interface import LlmReply, LlmRequest
from agentrl.engines.clients.wire import ProviderFailure, read_completion, request_body
from agentrl.engines.remote.retries import ServerTimeout, ServerUnreachable, TransientError
from agentrl.engines.remote.transport import Refusal, send, without_key
from agentrl.episode import Json, Message
from agentrl.errors import InputError, RunError

Prompt = tuple[int, ...] | str  # its ids or, if the server shows no more, its text

_OTHER_SHAPE = (json.JSONDecodeError, UnicodeDecodeError, LookupError, TypeError, AttributeError)


class Answered(NamedTuple):
    """What a server made of one request."""

    answer: LlmReply
    prompt: Prompt | None  # None if it has no route that shows it


class ServerFault(RunError):
    """The server is there, but fails on a request that training answered."""


class AuditedServer:
    """An OpenAI-compatible server. Nothing is retried, since a failure is a finding."""

    def __init__(self, session: aiohttp.ClientSession, settings: ApiSettings) -> None:
        self._session = session
        self._settings = settings
        self._key = read_key("api", settings.key_env)
        self._api = completions_url(settings.url or "").removesuffix("/chat/completions")
        self._root = self._api.removesuffix("/v1")
        self._readers: dict[str, Callable[[Json], Awaitable[Prompt]]] = {
            "/apply-template": self._llama_cpp_prompt,
            "/tokenize": self._tokenized_prompt,
            "_debug_render_only": self._ollama_prompt,
        }
        self.prompt_route: str | None = None

    async def list_models(self) -> list[str]:
        try:
            return [str(model["id"]) for model in (await self._call(self._api, "/models", None))["data"] or ()]
        except (ServerFault, *_OTHER_SHAPE):
            raise InputError(f"{self._api}/models gives no list of models. Check --url, or pass --name.") from None

    async def ask(
        self, model: str, messages: Sequence[Message], tools: Sequence[Json], max_new_tokens: int
    ) -> Answered:
        """The greedy reply. Raises ServerFault."""
        # The tools are added here so that they keep their names, which are part of the prompt.
        body = request_body(LlmRequest(messages, 0.0, max_new_tokens), model)
        if tools:
            body["tools"] = list(tools)
        try:
            answer = read_completion(await self._call(self._api, "/chat/completions", body), tools=())
        except (ProviderFailure, *_OTHER_SHAPE):
            raise ServerFault("the server's answer is no whole chat completion") from None
        return Answered(answer, await self._prompt(body))

    async def _prompt(self, body: Json) -> Prompt | None:
        """The first request finds out which of the routes this server has."""
        for route, read in list(self._readers.items()):
            with contextlib.suppress(ServerFault, *_OTHER_SHAPE):
                if prompt := await read(body):
                    self._readers = {route: read}
                    self.prompt_route = route
                    return prompt
        if not self.prompt_route:
            self._readers = {}
        return None

    async def _llama_cpp_prompt(self, body: Json) -> Prompt:
        text = (await self._call(self._root, "/apply-template", body))["prompt"]
        return _ids(await self._call(self._root, "/tokenize", {"content": text, "add_special": True}))

    async def _tokenized_prompt(self, body: Json) -> Prompt:
        """SGLang's and vLLM's."""
        chat: Json = {key: body[key] for key in ("model", "messages", "tools") if key in body}
        return _ids(await self._call(self._root, "/tokenize", chat))

    async def _ollama_prompt(self, body: Json) -> Prompt:
        await self._call(self._root, "/api/version", None)  # so that no other server is asked for a second reply
        rendered = await self._call(self._api, "/chat/completions", body | {"_debug_render_only": True})
        return str(rendered["_debug_info"]["rendered_template"])

    async def _call(self, url: str, route: str, body: Json | None) -> Any:
        timeout = self._settings.timeout
        try:
            content = await send(
                self._session, url, body, key=self._key, timeout=timeout, server="the server", route=route
            )
        except (ServerUnreachable, ServerTimeout) as error:
            raise RunError(f"{self._settings.url}: {error}") from None
        except (Refusal, TransientError) as error:
            if isinstance(error, Refusal) and error.is_about_key and url == self._api:
                raise InputError(
                    f"the server wants another key ({error.status}). Pass --api.key_env VARIABLE."
                ) from None
            raise ServerFault(str(error)) from None
        return json.loads(without_key(content, self._key))


def _ids(tokenized: Json) -> tuple[int, ...]:
    return tuple(map(int, tokenized["tokens"]))
