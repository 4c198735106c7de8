"""A model that is loaded in this process, and sampled by a local engine of its own."""

import asyncio
import functools
from collections.abc import Sequence
from datetime import datetime

import torch

from agentrl.chat.codec import Codec
from agentrl.chat.loading import load_limits, load_tokenizer
from agentrl.chat.renderer import TemplateRenderer
from agentrl.chat.reply_grammar import Demand, Shape, reply_grammar
from agentrl.chat.template import Chat, read_template
from agentrl.config.settings import ComputeSettings, LocalSettings, LoraSettings
from agentrl.engines.clients.interface import LlmContextFull, LlmError, LlmReply, LlmRequest
from agentrl.engines.clients.reasoning import THINK_TAGS, split_reasoning, trailing_opener
from agentrl.engines.engine import SamplingParams
from agentrl.engines.local.engine import LocalEngine
from agentrl.episode import Json, Message, Reply
from agentrl.errors import InputError, RunError
from agentrl.model.context import load_context
from agentrl.model.policy import Policy
from agentrl.system.files import strict_json

MAX_STRING_TOKENS = 96  # of one string in a JSON reply
NUMBER_STEPS = 10  # into which a number's range is divided


class LocalLlm:
    """An `Llm` from a folder or the hub, which answers at most `concurrency` requests at once."""

    def __init__(self, name: str, compute: ComputeSettings, concurrency: int) -> None:
        tokenizer = load_tokenizer(name)
        tokenizer.chat_template = tokenizer.chat_template or read_template("chatml")
        self._name = name
        self._render = TemplateRenderer(tokenizer, datetime.now())
        self._context = load_context(name)
        self._codec = Codec(tokenizer, self._context)
        self._stop_ids = frozenset({tokenizer.eos_token_id, *load_limits(name).stop_ids})

        self._policy = Policy(name, LoraSettings(rank=0), compute, frozen=True)
        self._policy.halve_frozen_weights(may_round=compute.precision == "auto")
        self._engine = LocalEngine(LocalSettings(repeatable=False))
        self._slots = asyncio.Semaphore(concurrency)
        self._open_requests = 0

    async def complete(self, request: LlmRequest) -> LlmReply:
        """The model's reply. With a schema, it always fits that, and a forced call fits its tool's."""
        # An environment may be the caller. A task that it starts is watched, and the forward passes would count as
        # its blocking the loop. So the task is started from the loop itself.
        loop = asyncio.get_running_loop()
        started: asyncio.Future[asyncio.Task[LlmReply]] = loop.create_future()

        def start() -> None:
            if not started.cancelled():
                started.set_result(loop.create_task(self._complete(request)))

        loop.call_soon(start)
        return await (await started)

    async def _complete(self, request: LlmRequest) -> LlmReply:
        self._open_requests += 1
        try:
            async with self._slots:
                await self._engine.update_weights(self._policy, version=0)
                return await self._reply(request)
        except LlmError:
            raise
        except (RunError, InputError) as error:
            raise LlmError(f"{self._name}: {error}") from error
        finally:
            self._open_requests -= 1
            if not self._open_requests:
                self._engine.idle()

    @functools.cached_property
    def _chat(self) -> Chat:
        """Only for requests with tools, since not every judge's template can show them."""
        return Chat(load_tokenizer(self._name), stop_ids=self._stop_ids, max_tokens=self._context)

    async def _reply_with_tools(self, request: LlmRequest) -> LlmReply:
        chat = self._chat
        ids = chat.prompt_ids(request.messages, request.tools)
        limit = min(request.max_new_tokens, self._room(ids))
        grammar = None
        if request.must_call:
            functions = [tool["function"] for tool in request.tools]
            shapes = tuple(
                Shape(function["name"], function.get("parameters", {}), strict=False)
                for function in functions
                if request.must_call in (True, function["name"])
            )
            is_thinking = chat.is_in_think_block(ids)
            demand = Demand(shapes, True, one_call=True, answer=None, thinking=False, in_think_block=is_thinking)
            grammar = reply_grammar(chat, demand)

        sampling = SamplingParams(request.temperature, limit, chat.stop_ids, request.seed, grammar=grammar)
        turn = await self._engine.generate(ids, sampling)
        reply = chat.read(turn, request.tools)
        return LlmReply(reply, cut_off=turn.finish == "length", api_message=reply.message())

    async def _reply(self, request: LlmRequest) -> LlmReply:
        if request.tools:
            return await self._reply_with_tools(request)
        prompt = self._prompt(request.messages)
        opener = trailing_opener(prompt)
        if request.schema:
            if opener:
                prompt += f"{THINK_TAGS[opener]}\n"
            text = await self._write_json(prompt, request.schema, request)
            return LlmReply(Reply(text, text=text), cut_off=False)

        ids = self._encode(prompt)
        limit = min(request.max_new_tokens, self._room(ids))
        turn = await self._engine.generate(
            ids, SamplingParams(request.temperature, limit, self._stop_ids, request.seed)
        )
        text = self._decode(turn.output_ids)
        reasoning, content = split_reasoning(opener + text)
        return LlmReply(Reply(content.strip(), reasoning=reasoning, text=text), cut_off=turn.finish == "length")

    def _prompt(self, messages: Sequence[Message]) -> str:
        escaped = self._codec.escape(messages)  # so that an episode's text can't forge the turns around it
        try:
            return self._render(escaped, ())
        except InputError:
            if escaped[0]["role"] != "system":
                raise
        # Some templates, such as Gemma 2's, refuse a system message.
        system, first, *rest = escaped
        return self._render([first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest], ())

    async def _write_json(self, before: str, schema: Json, request: LlmRequest) -> str:
        """Constrained decoding, for objects of strings and bounded numbers. The model supplies only the values."""
        if schema["type"] == "string":
            return strict_json.dumps(await self._sample_string(before + '"', request))
        if schema["type"] == "number":
            return strict_json.dumps(await self._expected_number(before, schema["minimum"], schema["maximum"]))

        text = "{"
        for index, (name, value_schema) in enumerate(schema["properties"].items()):
            separator = ", " if index else ""
            text += f"{separator}{strict_json.dumps(name)}: "
            text += await self._write_json(before + self._codec.escape(text), value_schema, request)
        return text + "}"

    async def _sample_string(self, before: str, request: LlmRequest) -> str:
        """What the model writes up to a closing quote."""

        def is_closed(output_ids: Sequence[int]) -> bool:
            return '"' in self._codec.decode(output_ids[-1:])

        ids = self._encode(before)
        limit = min(MAX_STRING_TOKENS, request.max_new_tokens, self._room(ids))
        sampling = SamplingParams(request.temperature, limit, self._stop_ids, request.seed, ends=is_closed)
        turn = await self._engine.generate(ids, sampling)
        return self._decode(turn.output_ids).partition('"')[0].removesuffix("\\").strip()

    async def _expected_number(self, before: str, minimum: float, maximum: float) -> float:
        """The mean of evenly spaced values, weighted by the model's probability of writing each.

        A small model writes the same number for most inputs, while these probabilities still tell them apart.
        """
        prompt_ids = self._encode(before.rstrip())  # the space belongs to the number's first token
        values = [minimum + (maximum - minimum) * step / NUMBER_STEPS for step in range(NUMBER_STEPS + 1)]
        spellings = [self._codec.encode(f" {value:.1f}") for value in values]
        self._room(prompt_ids + max(spellings, key=len))

        # Through the engine, whose KV cache has the prompt already.
        scoring = [SamplingParams(0.0, len(ids), frozenset(), given=ids) for ids in spellings]
        turns = await asyncio.gather(*(self._engine.generate(prompt_ids, params) for params in scoring))
        probabilities = torch.tensor([sum(turn.logprobs) for turn in turns]).softmax(0)
        if not probabilities.isfinite().all():
            raise LlmError(f"{self._name} gave probabilities that are not finite.")
        return round(float(probabilities @ torch.tensor(values)), 4)

    def _encode(self, text: str) -> tuple[int, ...]:
        return self._codec.encode(text, start=True)

    def _decode(self, output_ids: Sequence[int]) -> str:
        return self._codec.decode([token for token in output_ids if token not in self._stop_ids])

    def _room(self, ids: Sequence[int]) -> int:
        """How many more tokens the model takes. Raises if there is no room."""
        if self._context is None:
            return 2**31
        if len(ids) >= self._context:
            raise LlmContextFull(f"{self._name} takes {self._context} tokens, and this request has {len(ids)}.")
        return self._context - len(ids)
