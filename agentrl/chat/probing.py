"""Learns how a chat template behaves by rendering small conversations with it.

Nothing depends on a model's name, so its relatives and edited copies of its template work too.
"""

import os.path
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from agentrl.chat.dialect import Dialect, UnfitTemplate
from agentrl.chat.parse import parse_reply
from agentrl.chat.syntaxes import SYNTAXES
from agentrl.episode import Call, Json, Message, Reply
from agentrl.errors import InputError

MARK = "q7mark3z"  # put in a message, it shows where that lands in the rendered text
GREETING: Message = {"role": "user", "content": "Hello"}

_PROPERTIES = {"count": {"type": "integer", "description": "N."}, "text": {"type": "string", "description": "Text."}}
_FUNCTION = {"name": "probe_tool", "description": "Probe.", "parameters": {"type": "object", "properties": _PROPERTIES}}
TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]
_CALL = Call("probe_tool", {"count": 7, "text": MARK})

_ANSWER_MESSAGE = Reply(MARK).message()
_CALL_MESSAGE = Reply(calls=(_CALL,)).message()
_RESULT_MESSAGE: Message = {"role": "tool", "name": _CALL.name, "content": "7"}

_REASONING_KEYS = ("reasoning_content", "thinking")
_UNFINISHED_TAG = re.compile(r"<[^<>]*\Z")


class Render(Protocol):
    """Renders a conversation with a chat template. Raises InputError if the template fails."""

    def __call__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Json],
        *,
        thinking: bool = False,
        add_generation_prompt: bool = True,
    ) -> str: ...


@dataclass(frozen=True)
class TurnEnds:
    """The control tokens with which a template ends the assistant's turn."""

    after_answer: str
    after_call: str
    open_next_turn: bool  # they are really the next turn's role markers, as in GLM


def find_dialect(render: Render) -> Dialect | None:
    """The template's dialect. None if it writes no call that a known syntax reads back."""
    dialect = _find_call_syntax(render)
    if dialect is None:
        return None

    dialect = replace(dialect, reasoning_key=_find_reasoning_key(render, dialect))
    parallel = _calls_survive(render, dialect, Reply(calls=(_CALL, _CALL)))
    takes_both_texts = _calls_survive(render, dialect, Reply("Hi", (_CALL,), reasoning="Hm"))
    dialect = replace(dialect, parallel=parallel, one_text_before_call=not takes_both_texts)
    return replace(dialect, call_ids=_needs_call_ids(render, dialect), text_defaults=_needs_text_defaults(render))


def shows_tools(render: Render) -> bool:
    """Whether the template lists the tools in the prompt."""
    return _CALL.name in render([GREETING], TOOLS)


def find_turn_ends(render: Render, dialect: Dialect, controls: Collection[str]) -> TurnEnds:
    """The control tokens that follow an answer and a call. Raises UnfitTemplate if there are none."""
    for open_next_turn in (False, True):
        answering = [GREETING, _ANSWER_MESSAGE]
        calling = [GREETING, _CALL_MESSAGE]
        if open_next_turn:
            answering.append(GREETING)
            calling.append(_RESULT_MESSAGE)

        after_answer = _after_mark(render(dialect.adapt(answering), TOOLS, add_generation_prompt=False))
        after_call = _after_mark(render(dialect.adapt(calling), TOOLS, add_generation_prompt=False))
        answer_end = dialect.find_end_of_turn(after_answer, controls)
        call_end = dialect.find_end_of_turn(after_call, controls)
        if answer_end and call_end and not after_answer[: answer_end.start()].strip():
            return TurnEnds(answer_end[0], call_end[0], open_next_turn)
        if after_answer.strip():  # it closes the turn with plain text, so the next turn's start comes too late
            break

    raise UnfitTemplate(
        f"template: after a reply it writes {after_answer.strip()[:24]!r}, which does not start with a control token "
        "of this tokenizer, so a reply could never end. Use it with its own model, or pass --template chatml."
    )


def tools_affect_later_turns(render: Render, dialect: Dialect) -> bool:
    """Whether the tools change the text after a reply, as in a template that lists them before the last question."""
    for messages in ([GREETING, _ANSWER_MESSAGE, GREETING], [GREETING, _CALL_MESSAGE, _RESULT_MESSAGE]):
        try:
            with_tools = render(dialect.adapt(messages), TOOLS)
            without_tools = render(dialect.adapt(messages), ())
        except InputError:
            return True
        if _after_mark(with_tools) != _after_mark(without_tools):
            return True
    return False


def reply_text(render: Render, dialect: Dialect, reply: Reply, thinking: bool = False) -> str:
    """What the template writes for a reply to a greeting, after the prompt."""
    prompt = render([GREETING], TOOLS, thinking=thinking)
    messages = dialect.adapt([GREETING, reply.message()])
    whole = render(messages, TOOLS, thinking=thinking, add_generation_prompt=False)

    prefix = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (these are no paths)
    if prefix != prompt:  # they can part inside a tag, which the reply must get whole
        prefix = _UNFINISHED_TAG.sub("", prefix)
    return whole[len(prefix) :]


def _find_call_syntax(render: Render) -> Dialect | None:
    """The first dialect in which one call survives. The fields that this does not test have their defaults."""
    tools_are_shown = shows_tools(render)
    for text_arguments in (False, True):
        for name in SYNTAXES:
            dialect = Dialect(name, tools_are_shown, text_arguments)
            if _calls_survive(render, dialect, Reply(calls=(_CALL,))):
                return dialect
    return None


def _find_reasoning_key(render: Render, dialect: Dialect) -> str | None:
    reply = Reply("Hi", reasoning=MARK)
    for key in _REASONING_KEYS:
        if MARK in reply_text(render, replace(dialect, reasoning_key=key), reply, thinking=True):
            return key
    return None


def _needs_call_ids(render: Render, dialect: Dialect) -> bool:
    """Whether the template names the wrong tool in the first of two results, unless the calls have ids."""
    calling = Reply(calls=(Call(MARK, {}), _CALL)).message()
    messages = [GREETING, calling, _RESULT_MESSAGE | {"name": MARK}, _RESULT_MESSAGE]
    try:
        without_ids = render(dialect.adapt(messages), ())
        with_ids = render(replace(dialect, call_ids=True).adapt(messages), ())
    except InputError:
        return False
    return with_ids.count(MARK) > without_ids.count(MARK)


def _needs_text_defaults(render: Render) -> bool:
    count = _PROPERTIES["count"] | {"enum": [1, 2], "default": 1}
    function = _FUNCTION | {"parameters": {"type": "object", "properties": {"count": count}}}
    try:
        render([GREETING], [{"type": "function", "function": function}])
    except InputError:
        return True
    return False


def _calls_survive(render: Render, dialect: Dialect, reply: Reply) -> bool:
    """Whether the reply's calls are the same after being rendered and parsed."""
    try:
        text = reply_text(render, dialect, reply)
    except InputError:
        return False
    return parse_reply(text, syntax=dialect.syntax, tools=TOOLS).calls == reply.calls


def _after_mark(text: str) -> str:
    return text.rpartition(MARK)[2]
