"""The token side of a request: what is put before the model's reply, and what the client gets of it."""

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from agentrl.chat.template import Chat
from agentrl.episode import Call, Json, Reply, Turn
from agentrl.errors import InputError
from agentrl.model.tree.trie import common_prefix
from agentrl.rollout.chat_api.requests import ApiError, ChatRequest, Completion, ContextFull, IssuedCall


@dataclass(frozen=True)
class Prompt:
    """The ids from which a reply is sampled."""

    context_ids: tuple[int, ...]
    forced_ids: tuple[int, ...]  # the beginning of a call that `tool_choice` demands. They are never trained on.

    @property
    def ids(self) -> tuple[int, ...]:
        return self.context_ids + self.forced_ids

    def room(self, request: ChatRequest, max_new_tokens: int, max_tokens: int) -> int:
        """The most tokens that the reply may have. Raises ContextFull if there is no room for any."""
        if len(self.ids) >= max_tokens:
            raise ContextFull(len(self.ids), max_tokens)
        return min(request.max_tokens or max_new_tokens, max_new_tokens, max_tokens - len(self.ids))


@dataclass(frozen=True)
class Answer:
    """A sampled reply: as the trainer needs it, as it was parsed, and as the client gets it."""

    turn: Turn
    reply: Reply
    completion: Completion


def shown_tools(request: ChatRequest) -> list[Json]:
    """A model that must not call a tool is not shown any."""
    return [] if request.tool_choice == "none" else request.tools


def build_prompt(chat: Chat, request: ChatRequest, thinking: bool, context_ids: tuple[int, ...] = ()) -> Prompt:
    """Renders the request's messages, unless their `context_ids` are known already."""
    try:
        context_ids = context_ids or chat.prompt_ids(request.messages, shown_tools(request), thinking)
        return Prompt(context_ids, _forced_ids(chat, request, thinking))
    except (InputError, jinja2.TemplateError) as error:
        raise ApiError(f"the model's chat template can't take these messages: {error}") from None


def _forced_ids(chat: Chat, request: ChatRequest, thinking: bool) -> tuple[int, ...]:
    """What all replies that make the demanded call begin with, found by comparing two of them."""
    if request.tool_choice != "required":
        return ()
    if request.required_tool:
        calls = [Call(request.required_tool, {}), Call(request.required_tool, {"a": 1})]
    else:
        calls = [Call("a", {}), Call("z", {})]
    replies = [chat.reply_ids(Reply(calls=(call,)), request.messages, request.tools, thinking) for call in calls]
    return replies[0][: common_prefix(*replies)]


def read_answer(chat: Chat, request: ChatRequest, prompt: Prompt, turn: Turn, answer_id: str) -> Answer:
    """Cuts the turn at the request's first stop string, and parses it."""
    turn = _cut_at_stop_string(chat, turn, request.stop)
    ends_with_stop_token = turn.finish == "stop" and turn.output_ids[-1] in chat.stop_ids
    text = chat.codec.decode(turn.output_ids[:-1] if ends_with_stop_token else turn.output_ids)

    stop_string = min((string for string in request.stop if string in text), key=text.index, default=None)
    if stop_string:
        text = text[: text.index(stop_string)]
    reply = chat.parse(chat.codec.decode(prompt.forced_ids) + text, prompt.context_ids, shown_tools(request))

    # The APIs have no form for a broken call, so the client then gets the text as the model wrote it.
    cut_off = turn.finish == "length"
    has_broken_call = reply.unbalanced_tags or any(call.error for call in reply.calls)
    content = reply.content
    calls = reply.calls if request.parallel_calls else reply.calls[:1]
    if has_broken_call or (reply.calls and (cut_off or not shown_tools(request))):
        content = reply.text.rpartition(chat.dialect.syntax.think_closer)[2].strip()
        calls = ()

    completion = Completion(
        id=answer_id,
        content=content,
        reasoning=reply.reasoning,
        calls=tuple(IssuedCall(f"{answer_id}{index}", call.name, call.arguments) for index, call in enumerate(calls)),
        cut_off=cut_off,
        stop_string=stop_string,
        prompt_tokens=len(turn.prompt_ids),
        output_tokens=len(turn.output_ids),
    )
    return Answer(turn, reply, completion)


def _cut_at_stop_string(chat: Chat, turn: Turn, stop_strings: Sequence[str]) -> Turn:
    """Ends the turn with the token that completes a stop string. What is left was still sampled from the policy."""

    def has_stopped(length: int) -> bool:
        text = chat.codec.decode(turn.output_ids[:length])
        return any(string in text for string in stop_strings)

    if not stop_strings or not has_stopped(len(turn.output_ids)):
        return turn
    length = bisect.bisect_left(range(len(turn.output_ids) + 1), True, key=has_stopped)
    return dataclasses.replace(
        turn, output_ids=turn.output_ids[:length], logprobs=turn.logprobs[:length], finish="stop"
    )
