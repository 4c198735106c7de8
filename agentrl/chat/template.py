"""Turns conversations into token ids with a model's chat template, and sampled ids into replies."""

import functools
import hashlib
import logging
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from agentrl.chat import abridging, probing
from agentrl.chat.codec import Codec
from agentrl.chat.dialect import Dialect, UnfitTemplate
from agentrl.chat.masks import Grammars
from agentrl.chat.parse import parse_reply, split_reply
from agentrl.chat.renderer import TemplateRenderer
from agentrl.chat.syntaxes import PYTHONIC_OPENER
from agentrl.episode import Call, Json, Message, Reply, Turn
from agentrl.errors import InputError
from agentrl.system.files import strict_json
from agentrl.system.files.given import given_object, is_given
from agentrl.system.files.reading import locate, read_text

log = logging.getLogger(__name__)

_FALLBACK_TEMPLATE = "chatml"
_MAX_CACHED_PROMPTS = 64
_PROMPT_TAIL_TOKENS = 12  # enough to hold the tag that opens a think block
_PLACEHOLDER = "x"  # the text of a stand-in reply


def read_template(name: str) -> str:
    """The source of a shipped template, or of the user's Jinja file."""
    if is_given(name):
        return given_object(name, "template").decode()
    return read_text(locate(name, Path(__file__).parent, ".jinja", "template"))


class Chat:
    """A tokenizer and a chat template, which together build an episode's ids turn by turn.

    Sampled ids never pass through the template, which only supplies what lies between them:

        prompt_ids + sampled ids + observation_ids + sampled ids + ...

    Args:
        tokenizer: Its `chat_template` is set to the one in use, so that it is saved with the trained model.
        template: A Jinja file, or the name of a shipped one. By default the tokenizer's own.
        stop_ids: Ids that end a reply, besides the template's and the end-of-sequence token.
        now: The time for a template that prints the date.
        max_tokens: The limit of an episode. The ids of a far longer text may end early, though well past it.
    """

    def __init__(
        self,
        tokenizer: Any,
        template: str | None = None,
        stop_ids: Iterable[int] = (),
        now: datetime | None = None,
        max_tokens: int | None = None,
    ) -> None:
        if tokenizer.eos_token is None:
            raise InputError("model: its tokenizer has no end-of-sequence token, so a reply could never end")
        self.tokenizer = tokenizer
        self.codec = Codec(tokenizer, max_tokens)
        self.grammars = Grammars(tokenizer)
        self._renderer, self.dialect = _choose_template(tokenizer, template, now or datetime.now())

        turn_ends = probing.find_turn_ends(self._renderer, self.dialect, self.codec.controls)
        self._answer_end_id = self.codec.controls[turn_ends.after_answer]
        self._call_end_id = self.codec.controls[turn_ends.after_call]
        self.next_role_ends = turn_ends.open_next_turn  # a reply ends with the next turn's role marker
        self.turn_end_ids = frozenset({self._answer_end_id, self._call_end_id})
        self.stop_ids = frozenset({tokenizer.eos_token_id, *stop_ids, *self.turn_end_ids})

        self._tools_affect_later_turns = probing.tools_affect_later_turns(self._renderer, self.dialect)
        self._prompt_cache: dict[bytes, tuple[int, ...]] = {}

    def render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json],
        *,
        thinking: bool = False,
        add_generation_prompt: bool = True,
    ) -> str:
        """The conversation as escaped text, for `codec.encode`."""
        messages = self.codec.escape(self.dialect.adapt(messages))
        tools = self.codec.escape(self.dialect.adapt_tools(tools))
        messages = self.with_tools_listed(messages, tools)
        return self._renderer(messages, tools, thinking=thinking, add_generation_prompt=add_generation_prompt)

    def with_tools_listed(self, messages: Sequence[Message], tools: Sequence[Json]) -> Sequence[Message]:
        """If the template never lists the tools, they go in the system message."""
        if tools and not self.dialect.shows_tools:
            return extend_system_prompt(messages, self._describe_tools(tools))
        return messages

    def prompt_ids(self, messages: Sequence[Message], tools: Sequence[Json], thinking: bool = False) -> tuple[int, ...]:
        """The ids from which an episode's first reply is sampled."""
        # A group's rollouts ask for the same prompt one after the other, so the last few are kept.
        key = hashlib.sha256(repr((messages, tools, thinking)).encode()).digest()
        if key not in self._prompt_cache:
            if len(self._prompt_cache) >= _MAX_CACHED_PROMPTS:
                self._prompt_cache.clear()
            text = self.render(messages, tools, thinking=thinking)
            self._prompt_cache[key] = self.codec.encode(text, start=True)
        return self._prompt_cache[key]

    def observation_ids(
        self, turn: Turn, history: Sequence[Message], new: Sequence[Message], tools: Sequence[Json], thinking: bool
    ) -> tuple[int, ...]:
        """The ids between the turn's stop token and the next reply.

        `history` ends with the turn's message, and `new` is what the environment answered. The conversation is
        rendered with a mark in the place of the turn's reply, and the text after the mark is encoded.
        """
        if len(history) > abridging.LONG_MESSAGES and self._may_abridge:
            history = abridging.abridged(history)
        return self._ids_after(turn, history, new, tools, thinking)

    @functools.cached_property
    def _may_abridge(self) -> bool:
        turn = Turn((), (self._answer_end_id,), (0.0,), "stop", policy_version=0)
        try:
            return all(
                self._ids_after(turn, abridging.abridged(history), new, (), False)
                == self._ids_after(turn, history, new, (), False)
                for history, new in abridging.probes()
            )
        except InputError:
            return False

    def _ids_after(
        self, turn: Turn, history: Sequence[Message], new: Sequence[Message], tools: Sequence[Json], thinking: bool
    ) -> tuple[int, ...]:
        if not self._tools_affect_later_turns:
            tools = ()  # rendering them is most of the work
        mark = _unused_mark(repr((history, new, tools)))

        # All results are rendered together, since a second one changes how the first ends.
        result_count = _count_leading_results(new)
        outline = _with_stand_in_replies([*history, *new[:result_count]], mark)
        outline += new[result_count:]
        if not self.dialect.parallel and result_count > 1:
            # The model made its calls at once, so no further call may come between their results.
            del outline[len(history) - 1]["tool_calls"][1:]

        _, shown_mark, after_reply = self.render(outline, tools, thinking=thinking).rpartition(mark)
        end_of_turn = self.dialect.find_end_of_turn(after_reply, self.codec.controls)
        if not shown_mark or not end_of_turn:
            raise UnfitTemplate("the chat template puts no control token between a reply and the message after it")

        if self._is_closed(turn, end_of_turn[0]):
            return self.codec.encode(after_reply[end_of_turn.end() :])
        return self.codec.encode(after_reply[end_of_turn.start() :])

    def reply_ids(
        self, reply: Reply, messages: Sequence[Message], tools: Sequence[Json], thinking: bool = False
    ) -> tuple[int, ...]:
        """The ids that a model would sample to give this reply to the messages, the stop token included."""
        text = self._reply_text(reply, messages, tools, thinking)
        if reply.reasoning and self.dialect.syntax.think_closer not in text:
            text = self._with_think_block(text, reply, tools)
        ids = self.codec.encode(text)
        for index, token_id in enumerate(ids):
            if token_id in self.stop_ids:
                return ids[: index + 1]
        end_id = self._call_end_id if reply.calls else self._answer_end_id
        return (*ids, end_id)

    def read(self, turn: Turn, tools: Sequence[Json] = ()) -> Reply:
        """Parses a sampled turn into its reasoning, content and calls."""
        output_ids = turn.output_ids
        if turn.finish == "stop":
            output_ids = output_ids[:-1]
        text = self.codec.decode(output_ids)  # all at once, since a character can span several tokens
        return parse_reply(text, self.is_in_think_block(turn.prompt_ids), self.dialect.syntax, tools)

    def has_irregular_call(self, turn: Turn, tools: Sequence[Json] = ()) -> bool:
        """Whether `read` takes a call from it that inference servers would not."""
        text = self.read(turn, tools).text
        parts = split_reply(text, self.is_in_think_block(turn.prompt_ids), self.dialect.syntax, tools)
        return any(part.is_irregular for part in parts)

    def is_in_think_block(self, prompt_ids: Sequence[int]) -> bool:
        """Whether the prompt has opened one, so that the reply begins with its reasoning."""
        return self._opens_think_block(self.codec.decode(prompt_ids[-_PROMPT_TAIL_TOKENS:]))

    def _describe_tools(self, tools: Sequence[Json]) -> str:
        """A list of the tools with an example call, for a template that writes calls but never shows the tools."""
        schemas = "\n".join(strict_json.dumps(tool["function"]) for tool in tools)
        example_reply = Reply(calls=(Call("NAME", {"PARAMETER": "VALUE"}),))
        example_turn = probing.reply_text(self._renderer, self.dialect, example_reply)
        example = example_turn.partition(self.codec.decode([self._call_end_id]))[0]
        return f"Tools:\n{schemas}\nTo use one, write:\n{example}"

    def _is_closed(self, turn: Turn, end_of_turn: str) -> bool:
        """Whether the sampled stop token closed the turn, so that the template's `end_of_turn` must not follow it."""
        if turn.output_ids[-1] not in self.stop_ids:  # an agent goes on after a reply that was cut off
            return False
        stop_token = self.codec.decode(turn.output_ids[-1:])
        if stop_token == end_of_turn:
            return True
        # A template can have several ends, of which any closes a turn. A stop token that it never writes does not.
        return not self.next_role_ends and stop_token in self._renderer.source

    def _reply_text(self, reply: Reply, messages: Sequence[Message], tools: Sequence[Json], thinking: bool) -> str:
        history = _with_stand_in_replies(messages, _PLACEHOLDER)
        prompt = self.render(history, tools, thinking=thinking)
        whole = self.render([*history, reply.message()], tools, thinking=thinking, add_generation_prompt=False)
        if whole.startswith(prompt):
            return whole[len(prompt) :]

        if self._opens_think_block(prompt):  # but the template shows none in a finished turn
            reasoning = self.codec.escape(reply.reasoning or "")
            rest = probing.reply_text(self.render, self.dialect, Reply(reply.content, reply.calls))
            return reasoning + self.dialect.syntax.think_closer + rest

        # The template shows earlier turns differently once this one follows, so they are left out.
        return probing.reply_text(self.render, self.dialect, reply, thinking)

    def _with_think_block(self, text: str, reply: Reply, tools: Sequence[Json]) -> str:
        """For a template that writes no reasoning. It is left out where the calls after it would not be read back."""
        syntax = self.dialect.syntax
        block = f"{syntax.think_opener}\n{self.codec.escape(reply.reasoning)}\n{syntax.think_closer}\n\n"
        if reply.calls and not parse_reply(block + text, False, syntax, tools).calls:
            return text
        return block + text

    def _opens_think_block(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.dialect.syntax.think_opener)


def _choose_template(tokenizer: Any, template: str | None, now: datetime) -> tuple[TemplateRenderer, Dialect]:
    """Takes `template`, or else the tokenizer's own, or the shipped one if that ignores tools."""
    if template is not None:
        tokenizer.chat_template = read_template(template)

    if tokenizer.chat_template:
        renderer = TemplateRenderer(tokenizer, now)
        dialect = probing.find_dialect(renderer)
        if not dialect and probing.shows_tools(renderer) and PYTHONIC_OPENER in tokenizer.get_added_vocab():
            renderer = TemplateRenderer(tokenizer, now, calls_in_content=True)
            dialect = probing.find_dialect(renderer)
        if dialect:
            return renderer, dialect
        if probing.shows_tools(renderer):
            raise UnfitTemplate(
                "template: a call that it writes can't be read back in any syntax that agentrl knows. "
                "Pass --template chatml to teach the model one."
            )

    if template is not None:
        raise UnfitTemplate(f"template: {template} does not show the model its tools")
    log.info("The model's chat template ignores tools: using the shipped ChatML tool template.")
    return _choose_template(tokenizer, _FALLBACK_TEMPLATE, now)


def extend_system_prompt(messages: Sequence[Message], text: str) -> list[Message]:
    """The conversation with `text` at the end of its system message, which is added if there is none."""
    if messages[0]["role"] == "system":
        if messages[0]["content"]:
            text = "\n\n".join([messages[0]["content"], text])
        messages = messages[1:]
    return [{"role": "system", "content": text}, *messages]


def _unused_mark(text: str) -> str:
    mark = probing.MARK
    while mark in text:
        mark += "z" * len(mark)  # doubled, so that a long run of z takes few tries
    return mark


def _count_leading_results(messages: Sequence[Message]) -> int:
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            return index
    return len(messages)


def _with_stand_in_replies(messages: Sequence[Message], last_text: str) -> list[Message]:
    """The conversation with a harmless stand-in for each reply, since templates raise on much that a model can say.

    A stand-in makes a call for each result that follows it. The last one holds `last_text`.
    """
    backwards: list[Message] = []
    text = last_text
    tool_names: list[str] = []  # of the results that directly follow this message
    for message in reversed(messages):
        if message["role"] == "assistant":
            backwards.append(_stand_in_reply(text, tool_names))
            text = _PLACEHOLDER
        else:
            backwards.append(message)

        if message["role"] == "tool":
            tool_names.insert(0, message.get("name") or "unknown")
        else:
            tool_names = []
    return backwards[::-1]


def _stand_in_reply(text: str, tool_names: Sequence[str]) -> Message:
    if not tool_names:
        return Reply(text).message()
    calls = tuple(Call(name, {"text": text}) for name in tool_names)
    return Reply(calls=calls).message()
