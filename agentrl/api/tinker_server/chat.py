"""OpenAI's and Anthropic's routes of `agentrl serve`."""

import asyncio
import dataclasses
import functools
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web

from agentrl.api.backbone import Backbone
from agentrl.api.sampler import FixedWeights, ReplyRequest, generate_group, reply_requests
from agentrl.api.tinker_server.worker import ModelWorker, WorkItem, failure
from agentrl.chat.template import Chat
from agentrl.engines.engine import Engine
from agentrl.episode import Json, Turn
from agentrl.errors import InputError, RunError
from agentrl.rollout.chat_api import routes
from agentrl.rollout.chat_api.completion import build_grammar, build_prompt
from agentrl.rollout.chat_api.replies import ReplyReader
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion, Listener
from agentrl.rollout.sources import Extras

DEFAULT_MAX_TOKENS = 1024
BATCH_KEY = "chat"
JOIN_SECONDS = 0.005  # how often a running batch looks for new requests


class _ChatJob(NamedTuple):
    """The replies to one request."""

    requests: Sequence[ReplyRequest]
    result: Future[Json]

    async def run(self, engine: Engine) -> None:
        try:
            self.result.set_result({"turns": await generate_group(engine, self.requests)})
        except Exception as error:
            self.result.set_result(failure(error))


class ChatRoutes:
    """Answers with the served model itself. Requests join and leave one batch, so none waits for another's end."""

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

    async def handle(self, request: web.Request) -> web.StreamResponse:
        return await routes.handle(request, self._name, self)

    def count_tokens(self, request: ChatRequest) -> int:
        return len(build_prompt(self._required_chat(), request, thinking=bool(request.thinking)).ids)

    async def complete(self, request: ChatRequest, listener: Listener | None = None) -> list[Completion]:
        chat = self._required_chat()
        if request.biased:
            raise ApiError("agentrl supports no penalties and no logit_bias", code="unsupported")

        prompt = build_prompt(chat, request, thinking=bool(request.thinking))
        room = prompt.room(request, request.max_tokens or DEFAULT_MAX_TOKENS, self._backbone.bounds.context)
        grammar = build_grammar(chat, request, prompt)
        plain_requests = reply_requests(
            self._backbone,
            prompt.ids,
            samples=request.replies,
            max_tokens=room,
            temperature=1.0 if request.temperature is None else request.temperature,
            stop=[*chat.stop_ids, *request.stop],
            seed=request.seed,
            top_k=request.top_k or 0,
            top_p=1.0 if request.top_p is None else request.top_p,
        )

        loop = asyncio.get_running_loop()
        is_over = threading.Event()  # so that nothing more is sampled for a client that has hung up
        at_stop_string = plain_requests[0].sampling.ends

        def ends(output_ids: Sequence[int]) -> bool:
            return is_over.is_set() or bool(at_stop_string and at_stop_string(output_ids))

        def pass_on(reader: ReplyReader, turn: Turn) -> None:
            loop.call_soon_threadsafe(reader.on_progress, turn)

        readers = []
        requests = []
        for index, (ids, sampling) in enumerate(plain_requests):
            readers.append(ReplyReader(chat, request, prompt, secrets.token_hex(12), index, listener))
            on_progress = functools.partial(pass_on, readers[-1]) if listener else None
            extras = Extras(grammar, request.top_logprobs or 0, on_progress)
            requests.append(ReplyRequest(ids, dataclasses.replace(sampling, ends=ends, **extras._asdict())))

        job = _ChatJob(requests, Future())
        self._worker.submit(WorkItem(self._sample, job, 0, BATCH_KEY, len(requests), job.result))
        try:
            result = await asyncio.wrap_future(job.result)
            if "error" in result:
                raise RunError(result["error"])
            return [
                reader.finish(turn, grammar).completion for reader, turn in zip(readers, result["turns"], strict=True)
            ]
        except RunError as error:
            raise ApiError(str(error), HTTPStatus.INTERNAL_SERVER_ERROR) from None
        finally:
            is_over.set()

    def _required_chat(self) -> Chat:
        if isinstance(self._chat, InputError):
            raise ApiError(str(self._chat))
        return self._chat

    def _sample(self, jobs: Sequence[_ChatJob]) -> list[Json]:
        self._weights.with_engine(functools.partial(self._sample_while_any_runs, jobs))
        return [job.result.result() for job in jobs]

    async def _sample_while_any_runs(self, jobs: Sequence[_ChatJob], engine: Engine) -> None:
        running = {asyncio.create_task(job.run(engine)): len(job.requests) for job in jobs}
        while running:
            await asyncio.wait(running, timeout=JOIN_SECONDS)
            running = {task: samples for task, samples in running.items() if not task.done()}
            while item := self._worker.take_next(BATCH_KEY, sum(running.values())):
                running[asyncio.create_task(item.payload.run(engine))] = item.num_samples
