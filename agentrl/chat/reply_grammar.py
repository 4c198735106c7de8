"""The grammar of a reply that must make a call, keep to its tools' schemas, or be JSON of some form.

What stands around a call is read off the model's own template, so that the model is held to what it would write anyway.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agentrl.chat import probing
from agentrl.chat.field_grammar import PLAIN_NAME, FieldWriter, Punctuation
from agentrl.chat.lark import ANY_TEXT, LarkWriter, holding, regex
from agentrl.chat.masks import Grammar, GrammarError
from agentrl.chat.schema_limits import check_limits
from agentrl.chat.template import Chat
from agentrl.episode import Call, Json, Reply

ANY_OBJECT: Json = {"type": "object"}

_NAME = "probe_tool"
_ARGUMENTS = {"q7key": 7391, "q8key": 8402}
_SPACE = regex(r"[ \n]{1,4}")


class Shape(NamedTuple):
    """The schema of a tool's arguments."""

    name: str
    schema: Json
    strict: bool  # if not, any object will do where decoding can't be held to the schema


@dataclass(frozen=True)
class Demand:
    """What a reply must be."""

    tools: tuple[Shape, ...]  # those that it may call
    must_call: bool
    one_call: bool
    answer: Json | None  # the schema of a reply without calls. None allows any text.
    thinking: bool  # whether it may reason first
    in_think_block: bool  # whether the prompt has opened one


class _Frame(NamedTuple):
    """A template's text around calls: LEAD name MIDDLE arguments, and then BETWEEN name ... or TAIL."""

    answer_lead: str  # before the text of a reply without calls
    lead: str
    middle: str  # only before arguments in JSON
    punctuation: Punctuation  # only of arguments that are fields
    between: str | None  # None if a turn has only one call
    tail: str
    empty_between: str | None  # these two follow the name of a call without fields
    empty_tail: str


_FRAMES: weakref.WeakKeyDictionary[Chat, _Frame] = weakref.WeakKeyDictionary()


def reply_grammar(chat: Chat, demand: Demand) -> Grammar:
    """Raises GrammarError, which names the schema at fault."""
    with contextlib.suppress(GrammarError):
        return _compile(chat, demand)

    if demand.answer is not None:
        try:
            _compile(chat, replace(demand, tools=(), must_call=False))
        except GrammarError as error:
            raise GrammarError(f"the response format: {error}") from None
    return _compile(chat, replace(demand, tools=tuple(_usable(chat, demand, tool) for tool in demand.tools)))


def _usable(chat: Chat, demand: Demand, tool: Shape) -> Shape:
    try:
        _compile(chat, replace(demand, tools=(tool,), must_call=True, answer=None))
    except GrammarError as error:
        if tool.strict:
            raise GrammarError(f"the strict tool {tool.name}: {error}") from None
        return tool._replace(schema=ANY_OBJECT)
    return tool


def _compile(chat: Chat, demand: Demand) -> Grammar:
    check_limits([demand.answer or {}, *(tool.schema for tool in demand.tools)])
    return chat.grammars.compile(_ReplyWriter(chat, demand).text())


class _ReplyWriter:
    def __init__(self, chat: Chat, demand: Demand) -> None:
        self._demand = demand
        self._syntax = chat.dialect.syntax
        if chat not in _FRAMES:
            _FRAMES[chat] = _read_frame(chat)
        self._frame = _FRAMES[chat]
        self._lark = LarkWriter(chat.grammars.special_ids)
        self._stop = self._lark.rule(*(f"<[{token}]>" for token in sorted(chat.stop_ids)))

    def text(self) -> str:
        demand, syntax, lark, frame = self._demand, self._syntax, self._lark, self._frame
        is_free = not demand.must_call and demand.answer is None
        body = lark.rule(*(self._free_replies() if is_free else self._fixed_replies()))
        space = f"{lark.terminal(_SPACE)}?"

        thought = lark.terminal(f"{ANY_TEXT} & ~{holding([syntax.think_closer])}", then=syntax.think_closer)
        after_thought = f"{thought} {lark.literal(syntax.after_thought)} {space} {body}"
        if demand.in_think_block:
            return lark.text(after_thought)
        may_think = demand.thinking or is_free or syntax.after_thought
        if may_think and not frame.lead.startswith("{"):  # bare JSON is a call only at the very start
            body = lark.rule(body, f"{lark.literal(syntax.think_opener)} {after_thought}")
        return lark.text(f"{space} {body}" if frame.lead[:1].isspace() else body)

    def _fixed_replies(self) -> list[str]:
        """Calls with nothing before them, or the answer's JSON."""
        lark, answer = self._lark, self._demand.answer
        leads = self._leads() if self._demand.tools else []
        if self._demand.must_call or answer is None:
            return [f"{lark.literal(lead)} {self._calls}" for lead in leads]
        # A call that begins as JSON does would leave no way to begin the answer.
        calls = [f"{lark.literal(lead)} {self._calls}" for lead in leads if not lead.startswith("{")]
        return [*calls, f"{lark.literal(self._frame.answer_lead.strip())} {lark.json(answer)} {self._stop}"]

    def _free_replies(self) -> list[str]:
        """Any text in which no call can be read, and then perhaps calls."""
        lark, syntax = self._lark, self._syntax
        with_call = regex(syntax.text_with_call or f"(?s:.*)(?:{syntax.opener})(?s:.*)")
        # A think block that was opened here could end within a later call's string, and so turn the rest into a call.
        text = f"{ANY_TEXT} & ~{with_call} & ~{holding([syntax.think_opener])}"
        replies = [f"{lark.literal(self._frame.answer_lead.strip())} {lark.terminal(text)} {self._stop}"]
        for lead in self._leads():
            start = lark.literal(lead) if syntax.text_with_call else lark.terminal(text, then=lead)
            replies.append(f"{start} {self._calls}")
        return replies

    def _leads(self) -> list[str]:
        return [self._frame.lead.lstrip(), *self._syntax.other_leads]

    @functools.cached_property
    def _calls(self) -> str:
        """From the first call's name to the end of the reply."""
        lark, frame = self._lark, self._frame
        calls = lark.declare()

        def ending(between: str | None, tail: str) -> str:
            last = f"{lark.literal(tail)} {self._stop}"
            if between is None or self._demand.one_call:
                return lark.rule(last)
            return lark.rule(last, f"{lark.literal(between)} {calls}")

        end = ending(frame.between, frame.tail)
        alternatives = []
        for name, schema, _ in self._demand.tools:
            if not PLAIN_NAME.fullmatch(name):
                raise GrammarError(f"a tool's name may have only letters, digits and _-./@$, unlike {name[:100]!r}")
            if self._syntax.arguments == "json":
                arguments = lark.json(schema | ANY_OBJECT)
                middles = [frame.middle, *self._syntax.other_middles]
                alternatives += [f"{lark.literal(name + middle)} {arguments} {end}" for middle in middles]
            else:
                fields = FieldWriter(lark, schema, self._syntax.arguments, frame.punctuation)
                empty_end = ending(frame.empty_between, frame.empty_tail)
                alternatives.append(f"{lark.literal(name)} {fields.arguments(end, empty_end)}")
        lark.define(calls, *alternatives)
        return calls


def _read_frame(chat: Chat) -> _Frame:
    syntax = chat.dialect.syntax

    def written(reply: Reply) -> str:
        text = chat.codec.decode(chat.reply_ids(reply, [probing.GREETING], probing.TOOLS)[:-1])
        return text.rpartition(syntax.think_closer)[2]

    def around(arguments: Json) -> tuple[str, str, str | None]:
        """What precedes a call's name, what follows it to the end, and what follows it up to a second call's name."""
        call = Call(_NAME, arguments)
        lead, _, last = written(Reply(calls=(call,))).partition(_NAME)
        return lead, last, written(Reply(calls=(call, call))).split(_NAME)[1] if chat.dialect.parallel else None

    answer_lead = written(Reply(probing.MARK)).partition(probing.MARK)[0]
    lead, empty_tail, empty_between = around({})
    if syntax.arguments == "json":
        middle, tail = _split(empty_tail, ["{}"])
        between = empty_between and _split(empty_between, ["{}"])[1]
        return _Frame(answer_lead, lead, middle, Punctuation("", "", ""), between, tail, None, "")

    _, last, not_last = around(_ARGUMENTS)
    marks = [text for key, value in _ARGUMENTS.items() for text in (key, json.dumps(value))]
    opener, colon, comma, _, tail = _split(last, marks)
    value_end = "".join(comma.partition(syntax.value_closers[0])[:2]) if syntax.arguments == "tags" else ""
    punctuation = Punctuation(opener, colon, comma.removeprefix(value_end), value_end)
    between = not_last and _split(not_last, marks)[-1].removeprefix(value_end)
    return _Frame(answer_lead, lead, "", punctuation, between, tail.removeprefix(value_end), empty_between, empty_tail)


def _split(text: str, marks: Sequence[str]) -> list[str]:
    """What stands before, between and after the marks."""
    pieces = []
    for mark in marks:
        before, found, text = text.partition(mark)
        if not found:
            raise GrammarError("the chat template writes its calls in a way that decoding can't be held to")
        pieces.append(before)
    return [*pieces, text]
