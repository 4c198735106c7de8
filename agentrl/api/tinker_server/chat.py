"""OpenAI's and Anthropic's routes of `agentrl serve`."""

import asyncio
import secrets
from collections.abc import Sequence
from http import HTTPStatus

from aiohttp import web

from agentrl.api.backbone import Backbone
from agentrl.api.sampler import FixedWeights, ReplyRequest, reply_requests
from agentrl.api.tinker_server.worker import ModelWorker, WorkItem
from agentrl.chat.template import Chat
from agentrl.episode import Json
from agentrl.errors import InputError
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.completion import build_prompt, read_answer
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion

DEFAULT_MAX_TOKENS = 1024


class ChatRoutes:
    """Answers with the served model itself. Requests that arrive together are sampled as one batch."""

    def __init__(self, backbone: Backbone, name: str, template: str | None, worker: ModelWorker) -> None:
        self._backbone = backbone
        self._name = name
        self._worker = worker
        self._weights = FixedWeights.load(backbone, folder=None)
        self._chat: Chat | InputError
        try:
            self._chat = Chat(backbone.tokenizer, template, backbone.stop_ids, max_tokens=backbone.bounds.context)
        except InputError as error:
            if template:
                raise
            self._chat = error  # Tinker's routes need no template

    async def handle(self, request: web.Request) -> web.Response:
        return await routes.handle(request, self._name, self)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(build_prompt(self._required_chat(), request, thinking=bool(request.thinking)).ids)

    async def complete(self, request: ChatRequest) -> Completion:
        chat = self._required_chat()
        if request.biased:
            raise ApiError("agentrl supports no penalties and no logit_bias", code="unsupported")

        prompt = build_prompt(chat, request, thinking=bool(request.thinking))
        room = prompt.room(request, request.max_tokens or DEFAULT_MAX_TOKENS, self._backbone.bounds.context)
        [reply_request] = reply_requests(
            self._backbone,
            prompt.ids,
            samples=1,
            max_tokens=room,
            temperature=1.0 if request.temperature is None else request.temperature,
            stop=[*chat.stop_ids, *request.stop],
            seed=request.seed,
            top_k=request.top_k or 0,
            top_p=1.0 if request.top_p is None else request.top_p,
        )

        queued = self._worker.submit(WorkItem(self._sample, reply_request, batch_key="chat"))
        result = await asyncio.wrap_future(queued)
        if "error" in result:
            raise ApiError(result["error"], HTTPStatus.INTERNAL_SERVER_ERROR)
        return read_answer(chat, request, prompt, result["turn"], secrets.token_hex(12)).completion

    def _required_chat(self) -> Chat:
        if isinstance(self._chat, InputError):
            raise ApiError(str(self._chat))
        return self._chat

    def _sample(self, batch: Sequence[ReplyRequest]) -> list[Json]:
        [turns] = self._weights.generate([batch])
        return [{"turn": turn} for turn in turns]
