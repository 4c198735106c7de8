"""What a client gets of a reply, while it is sampled and when it is finished.

A streamed reply is the same as any other, and nothing that was streamed can be taken back. So only what comes before
the text counts as reasoning, and calls wait for the end, which shows whether all of them can be read.
"""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import regex

from agentrl.chat.masks import Grammar
from agentrl.chat.parse import Part, join_parts, marker_pattern, split_reply
from agentrl.chat.template import Chat
from agentrl.episode import Reply, Turn
from agentrl.errors import RunError
from agentrl.rollout.chat_api.completion import Prompt, shown_tools
from agentrl.rollout.chat_api.requests import ChatRequest, Completion, IssuedCall, Listener, TokenLogprob

# Each update reads the whole reply again. So it waits for a token more for each so many that the reply has.
TOKENS_PER_DELAY = 128
_CALL_PARTS = ("calls", "closer")


@dataclass(frozen=True)
class Answer:
    """A sampled reply: as the trainer needs it, as it was parsed, and as the client gets it."""

    turn: Turn
    reply: Reply
    completion: Completion


class ReplyReader:
    """Reads the reply of that `index` to a request. `listener` is told of it while it is unfinished."""

    def __init__(
        self, chat: Chat, request: ChatRequest, prompt: Prompt, answer_id: str, index: int, listener: Listener | None
    ) -> None:
        self._chat = chat
        self._request = request
        self._listener = listener
        self._in_think_block = chat.is_in_think_block(prompt.ids)
        self._in_json = request.answer_format is not None and request.tool_choice != "required"
        self._empty = Completion(answer_id, "", None, (), False, None, len(prompt.ids), 0, index)
        self._logprobs: list[TokenLogprob] = []
        self._next_update = 0  # at so many tokens

    def on_progress(self, turn: Turn) -> None:
        """Tells the listener all of the unfinished turn that no later token can change."""
        if not self._listener or len(turn.output_ids) < self._next_update:
            return
        self._next_update = len(turn.output_ids) + 1 + len(turn.output_ids) // TOKENS_PER_DELAY

        ids = self._chat.codec.settled(turn.output_ids)
        text = self._chat.codec.decode(ids).rstrip("\N{REPLACEMENT CHARACTER}")
        if any(string in text for string in self._request.stop):
            return
        text = _before_unfinished("|".join(map(regex.escape, self._request.stop)), text)
        if not (self._in_json and text.startswith("{")):
            text = _before_unfinished(marker_pattern(self._chat.dialect.syntax), text)

        parts = itertools.takewhile(lambda part: part.kind not in _CALL_PARTS, self._split(text))
        self._listener(self._completion(list(parts), turn, len(ids), calls_as_text=False))

    def finish(self, turn: Turn, grammar: Grammar | None) -> Answer:
        """Cuts the turn at the request's first stop string, and parses it. Raises RunError if it broke its grammar."""
        if grammar and turn.grammar and not grammar.allows(turn.output_ids):
            raise RunError(
                "a reply does not keep to the schemas of its request. Either they are too complex for llguidance, "
                "or a server has another tokenizer or grammar backend."
            )
        request = self._request
        turn = _cut_at_stop_string(self._chat, turn, request.stop)
        ends_with_stop_token = turn.finish == "stop" and turn.output_ids[-1] in self._chat.stop_ids
        length = len(turn.output_ids) - ends_with_stop_token
        text = self._chat.codec.decode(turn.output_ids[:length])

        stop_string = min((string for string in request.stop if string in text), key=text.index, default=None)
        if stop_string:
            text = text[: text.index(stop_string)]
        parts = self._split(text)
        reply = join_parts(text, parts)

        # The APIs have no form for a broken call, so the client then gets the text as the model wrote it.
        cut_off = turn.finish == "length"
        is_broken = bool(reply.unbalanced_tags) or any(call.error for call in reply.calls)
        calls_as_text = is_broken or cut_off or not shown_tools(request)
        calls = () if calls_as_text else reply.calls if request.parallel_calls else reply.calls[:1]

        completion = dataclasses.replace(
            self._completion(parts, turn, length, calls_as_text),
            calls=tuple(
                IssuedCall(f"{self._empty.id}{at}", call.name, call.arguments) for at, call in enumerate(calls)
            ),
            cut_off=cut_off,
            stop_string=stop_string,
            output_tokens=len(turn.output_ids),
        )
        return Answer(turn, reply, completion)

    def _split(self, text: str) -> list[Part]:
        syntax = self._chat.dialect.syntax
        return split_reply(text, self._in_think_block, syntax, shown_tools(self._request), self._in_json)

    def _completion(self, parts: Sequence[Part], turn: Turn, length: int, calls_as_text: bool) -> Completion:
        """With the texts of the parts, and the log-probs of the turn's first `length` tokens."""
        shown = {"text", "thought", *(_CALL_PARTS if calls_as_text else ())}
        if not self._chat.dialect.syntax.after_thought:  # there, the same marker ends any message
            shown.add("think_closer")

        def is_reasoning(part: Part) -> bool:
            return part.kind in ("thought", "think_closer") or (part.kind == "text" and not part.written.strip())

        opening = list(itertools.takewhile(is_reasoning, parts))
        thoughts = [part.thought for part in opening if part.kind == "thought"]
        return dataclasses.replace(
            self._empty,
            content="".join(part.written for part in parts[len(opening) :] if part.kind in shown).strip(),
            reasoning="\n".join(thoughts).strip() if thoughts else None,
            logprobs=None if self._request.top_logprobs is None else self._logprobs_of(turn, length),
        )

    def _logprobs_of(self, turn: Turn, length: int) -> tuple[TokenLogprob, ...]:
        spell = self._chat.grammars.token_bytes
        for place in range(len(self._logprobs), length):
            top = turn.top_logprobs[place] if turn.top_logprobs else ()
            likeliest = tuple(TokenLogprob(spell(token), logprob) for token, logprob in top)
            self._logprobs.append(TokenLogprob(spell(turn.output_ids[place]), turn.logprobs[place], likeliest))
        return tuple(self._logprobs[:length])


def _before_unfinished(pattern: str, text: str) -> str:
    """The text without an end that more text could make a match of the pattern."""
    while pattern and (match := _never_finished(pattern).search(text, partial=True)) and match.start() < len(text):
        text = text[: match.start()]
    return text


@functools.lru_cache(64)
def _never_finished(pattern: str) -> "regex.Pattern[str]":
    """No character can follow, so it matches only in part, and only at a text's end."""
    return regex.compile(rf"(?:{pattern})\Z.\A")


def _cut_at_stop_string(chat: Chat, turn: Turn, stop_strings: Sequence[str]) -> Turn:
    """Ends the turn with the token that completes a stop string. What is left was still sampled from the policy."""

    def has_stopped(length: int) -> bool:
        text = chat.codec.decode(turn.output_ids[:length])
        return any(string in text for string in stop_strings)

    if not stop_strings or not has_stopped(len(turn.output_ids)):
        return turn
    length = bisect.bisect_left(range(len(turn.output_ids) + 1), True, key=has_stopped)
    return dataclasses.replace(
        turn,
        output_ids=turn.output_ids[:length],
        logprobs=turn.logprobs[:length],
        top_logprobs=turn.top_logprobs[:length],
        finish="stop",
    )
