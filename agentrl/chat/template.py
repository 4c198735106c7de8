"""Drives a model's Jinja chat template. Sampled ids never pass through it: it only supplies what lies between them."""

import logging
import os.path
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jinja2

from agentrl.chat.codec import Codec
from agentrl.chat.parse import parse_reply
from agentrl.episode import Call, Json, Message, Reply, Turn
from agentrl.errors import InputError, brief
from agentrl.files import locate, read_text

log = logging.getLogger(__name__)

_MARK = "\ufdd1"  # a noncharacter that shows where a message lands in the rendered text
_PROBE_CALL = Call("probe_tool", {"text": "x"})
_PROBE_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe_tool", "description": "Probe.", "parameters": _PROBE_PARAMETERS}}
]
_HELLO = [{"role": "user", "content": "Hello"}]


class Chat:
    def __init__(self, tokenizer: Any, template: str | None = None, stop_ids: Iterable[int] = ()) -> None:
        """Sets the tokenizer's template, so that it is saved with the result. `template` is a file."""
        if tokenizer.eos_token is None:
            raise InputError("model: its tokenizer has no end-of-sequence token, so a reply could never end")
        self.tokenizer = tokenizer
        self.codec = Codec(tokenizer)
        if template is None and not (tokenizer.chat_template and self._shows_tools()):
            log.info("The model's chat template ignores tools: using the shipped ChatML tool template.")
            template = "chatml"
        if template is not None:
            tokenizer.chat_template = read_text(locate(template, Path(__file__).parent, ".jinja", "template"))
            if not self._shows_tools():
                raise InputError(f"template: {template} does not show the model its tools")
        self.stop_ids = frozenset({tokenizer.eos_token_id, *stop_ids, *self._end_of_turn()})
        self._stop_texts = {self.codec.decode([token]): token for token in self.stop_ids}
        probe = self.codec.decode(self.reply_ids(Reply(calls=(_PROBE_CALL,)), _HELLO, _PROBE_TOOLS))
        if parse_reply(probe).calls != (_PROBE_CALL,):
            raise InputError(
                "template: it does not write calls as JSON in <tool_call> tags, the syntax that agentrl reads. "
                "Pass --template chatml to teach the model that syntax."
            )

    def render(
        self, messages: Sequence[Message], tools: Sequence[Json], *, thinking: bool = False, ask: bool = True
    ) -> str:
        """The conversation as text for `codec.encode`. `ask` opens the assistant's next turn."""
        try:
            return self.tokenizer.apply_chat_template(
                self.codec.escape(messages),
                tools=self.codec.escape(tools) or None,
                add_generation_prompt=ask,
                tokenize=False,
                enable_thinking=thinking,
                open_thinking=thinking,
            )
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template failed: {brief(error)}") from error

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Json], thinking: bool = False) -> tuple[int, ...]:
        return self.codec.encode(self.render(messages, tools, thinking=thinking), start=True)

    def observation_ids(
        self, turn: Turn, history: Sequence[Message], new: Sequence[Message], tools: Sequence[Json], thinking: bool
    ) -> tuple[int, ...]:
        """What follows the turn's stop token, up to the next reply. `history` ends with the turn's message."""
        marked = {**new[0], "content": _MARK}
        before = self.render([*history, marked], tools, thinking=thinking).rpartition(_MARK)[0]
        at, closer = max((before.rfind(text), text) for text in self._stop_texts)
        if at < 0:
            raise InputError("the chat template puts no stop token between a reply and the message after it")
        # All results are rendered together, since a second one changes how the first ends.
        text = self.render([*history, *new], tools, thinking=thinking)
        if not text.startswith(before[:at]):
            raise InputError("the chat template rewrites earlier turns according to what a later message says")
        closed = turn.output_ids[-1] == self._stop_texts[closer]
        return self.codec.encode(text[at + len(closer) * closed :])

    def reply_ids(self, reply: Reply, messages: Sequence[Message], tools: Sequence[Json]) -> tuple[int, ...]:
        """The ids that a model would sample to give this reply, the stop token included."""
        prompt = self.render(messages, tools)
        whole = self.render([*messages, reply.message()], tools, ask=False)
        if not whole.startswith(prompt):  # the template now shows earlier turns differently, so leave them out
            prompt = self.render(_HELLO, tools)
            whole = self.render([*_HELLO, reply.message()], tools, ask=False)
        text = whole[len(os.path.commonprefix([prompt, whole])) :]  # noqa: RUF071 (these are no paths)
        ids = (*self.codec.encode(text), self.tokenizer.eos_token_id)
        return ids[: 1 + next(i for i, token in enumerate(ids) if token in self.stop_ids)]

    def read(self, turn: Turn) -> Reply:
        """The turn is decoded whole: a character can span several tokens."""
        text = self.codec.decode(turn.output_ids[:-1] if turn.finish == "stop" else turn.output_ids)
        return parse_reply(text, thinking=self.codec.decode(turn.prompt_ids[-8:]).rstrip().endswith("<think>"))

    def _shows_tools(self) -> bool:
        return _PROBE_CALL.name in self.render(_HELLO, _PROBE_TOOLS)

    def _end_of_turn(self) -> list[int]:
        """The control token that the template puts after a reply. Model configs often leave it out."""
        text = self.render([*_HELLO, {"role": "assistant", "content": _MARK}], (), ask=False)
        after = text.rpartition(_MARK)[2].lstrip()
        return [token for control, token in self.codec.controls.items() if after.startswith(control)]
