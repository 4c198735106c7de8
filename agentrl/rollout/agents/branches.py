"""Sorts an agent's requests into branches: runs of turns in which each continues the one before, id for id."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from agentrl.chat.template import Chat
from agentrl.episode import Call, Episode, Json, Message, Reply, StopReason, Task
from agentrl.errors import InputError
from agentrl.rollout.chat_api.completion import Prompt, shown_tools
from agentrl.rollout.chat_api.replies import Answer
from agentrl.rollout.chat_api.requests import ChatRequest
from agentrl.system.files import strict_json

EXCERPT_CHARS = 200


@dataclass(frozen=True, eq=False)
class Exchange:
    """A request, and an answer that the agent got to it."""

    request: ChatRequest
    answer: Answer
    parent: "Exchange | None"  # the one that it continues

    def reply_message(self) -> Message:
        """The reply as the agent got it."""
        completion = self.answer.completion
        calls = tuple(Call(call.name, call.arguments) for call in completion.calls)
        return Reply(completion.content, calls, completion.reasoning).message()

    def conversation(self) -> list[Message]:
        """The messages up to its reply. Our own replies are as we gave them, whatever the client has dropped."""
        messages = [*self.request.messages, self.reply_message()]
        ancestor = self.parent
        while ancestor:
            messages[len(ancestor.request.messages)] = ancestor.reply_message()
            ancestor = ancestor.parent
        return messages


def find_parent(exchanges: Sequence[Exchange], request: ChatRequest) -> Exchange | None:
    """The exchange whose messages and reply the request repeats, with only results or the user's words after them."""
    replies = [index for index, message in enumerate(request.messages) if message["role"] == "assistant"]
    if not replies or replies[-1] == len(request.messages) - 1:
        return None
    repeated = request.messages[: replies[-1] + 1]

    for exchange in reversed(exchanges):
        if len(exchange.request.messages) == replies[-1] and shown_tools(exchange.request) == shown_tools(request):
            earlier = [*exchange.request.messages, exchange.reply_message()]
            if all(map(_is_same_message, earlier, repeated)):
                return exchange
    return None


def _is_same_message(ours: Message, theirs: Message) -> bool:
    """Clients drop reasoning, trim a reply, and write its arguments anew. None of that makes it another message."""
    if ours["role"] != "assistant" or theirs["role"] != "assistant":
        return ours == theirs
    same_calls = strict_json.frozen(ours.get("tool_calls", [])) == strict_json.frozen(theirs.get("tool_calls", []))
    return same_calls and ours["content"].strip() == theirs["content"].strip()


def continued_prompt(chat: Chat, request: ChatRequest, parent: Exchange, thinking: bool) -> Prompt | None:
    """The parent's own ids, and then what the request adds. None if the template can't join the two."""
    turn = parent.answer.turn
    history = parent.conversation()
    try:
        added = chat.observation_ids(turn, history, request.messages[len(history) :], shown_tools(request), thinking)
    except InputError:
        return None
    return Prompt(turn.prompt_ids + turn.output_ids + added, thinking)


def first_difference(earlier: Exchange, request: ChatRequest) -> str:
    """Why the request does not continue that exchange."""
    if shown_tools(earlier.request) != shown_tools(request):
        return "its tools differ from those of the request before"

    expected = [*earlier.request.messages, earlier.reply_message()]
    for number, (ours, theirs) in enumerate(zip(expected, request.messages, strict=False), 1):
        if not _is_same_message(ours, theirs):
            return f"its message {number} was {_excerpts(ours, theirs)}"
    if len(request.messages) < len(expected):
        return f"it has only {len(request.messages)} of the {len(expected)} messages so far"
    return "it adds an assistant's message that the model did not write"


def _excerpts(old: Json, new: Json) -> str:
    """The two from a little before the place where they part."""
    texts = [strict_json.dumps(message) for message in (old, new)]
    shared = next((index for index, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), 0)
    start = max(0, shared - EXCERPT_CHARS // 4)
    return " and is now ".join(text[start : start + EXCERPT_CHARS] for text in texts)


def to_episode(task: Task, exchanges: Sequence[Exchange], stop: StopReason) -> Episode:
    """The episode that the exchanges make, in the order of their answers. Its own turns are those of the last branch.

    Where two exchanges continue the same one, the second begins a branch. So no sampled token is in two of them.
    """
    branches: dict[Exchange, list[Exchange]] = {}  # by their last exchange, in the order in which those came
    for exchange in exchanges:
        before = branches.pop(exchange.parent, []) if exchange.parent else []
        branches[exchange] = [*before, exchange]

    *earlier, last = [_branch_episode(task, branch) for branch in branches.values()]
    return dataclasses.replace(last, stop=stop, earlier_branches=tuple(earlier))


def _branch_episode(task: Task, branch: Sequence[Exchange]) -> Episode:
    last = branch[-1]
    return Episode(
        task=task,
        messages=tuple(last.conversation()),
        turns=tuple(exchange.answer.turn for exchange in branch),
        stop=StopReason.LENGTH if last.answer.completion.cut_off else StopReason.DONE,
        replies=tuple(exchange.answer.reply for exchange in branch),
        tools=tuple(shown_tools(last.request)),
        turn_rewards=tuple({} for _ in branch),
    )
