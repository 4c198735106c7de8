"""All the requests of a log as one tree of messages, in which a conversation is a path.

Each request repeats the conversation so far, so the tree is far smaller than the file.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agentrl.data.conversations import match_tool_results
from agentrl.data.logs import bodies
from agentrl.data.logs.entries import LoggedExchange, Mark, marks, object_in
from agentrl.episode import Json, Message
from agentrl.system.files import strict_json

_CLOCK = re.compile(r"\d{4}-\d\d-\d\d|\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?")
_STORED = "it continues a conversation that the provider has stored, and whose start the log lacks"


@dataclass(eq=False, slots=True)
class Node:
    """A message, with all that came before it."""

    parent: "Node | None"
    message: Message
    key: Hashable  # the same for the copies of a message in later requests

    @property
    def is_reply(self) -> bool:
        return self.message["role"] == "assistant"

    def upwards(self) -> Iterator["Node"]:
        """This message, and then the earlier ones."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Frame(NamedTuple):
    """What the model was shown besides the conversation."""

    system: str
    tools: str | None  # in JSON. None if the log does not say.
    timeless: tuple[str, str | None]  # the same while only a clock in the system prompt moves


@dataclass(eq=False, slots=True)
class Request:
    """An exchange, in its place in the tree."""

    where: str
    frame: Frame
    prompt: Node | None  # the last message that was sent. None if not even the first can be read.
    reply: Node | None  # None if it failed
    cut_off: bool
    time: float
    marks: tuple[Mark, ...]
    scores: Json
    fault: str | None = None  # why it can't be read


class _Waiting(NamedTuple):
    """A request that holds only what is new."""

    request: Request
    messages: list[Message]
    reply: Message | None


class History:
    """Takes the exchanges in any order."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self._nodes: dict[tuple[Node | None, Hashable], Node] = {}
        self._frames: dict[tuple[str, str | None], Frame] = {}
        self._waiting: dict[Hashable, list[_Waiting]] = defaultdict(list)  # by the id of a response, or of a call
        self._stored: set[Hashable] = set()  # the traces and sessions whose requests have lost that id

    def add(self, where: str, exchange: LoggedExchange) -> None:
        response = object_in(exchange.response)
        body = exchange.request
        items, messages, tools, reply, fault = [], [], [], None, None
        try:
            items = bodies.sent_items(body)
            messages = bodies.read_messages(items)
            tools = bodies.read_tools(body)
            reply = None if exchange.failed else bodies.read_reply(exchange.response)
        except ValueError as error:
            fault = str(error)
            messages = messages or bodies.readable_start(items)  # its score is still that of the conversation

        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else ""
        if reply and messages and messages[-1]["role"] == "assistant":
            last = messages.pop()  # the reply's start, or all of it if the agent added it before it logged the request
            if last["content"].strip() != reply["content"].strip():
                reply["content"] = last["content"] + reply["content"]
        if not fault and not messages:
            fault = "the request has only a system prompt"
        if not fault and body.get("conversation"):
            fault = _STORED

        cut_off = exchange.cut_off or bodies.is_cut_off(bodies.finish_reason(exchange.response))
        frame = self._frame(system, tools if tools or exchange.lists_tools else None)
        own_marks = (*marks(response.get("id")), *exchange.marks)
        request = Request(where, frame, None, None, cut_off, exchange.time, own_marks, exchange.scores, fault)
        self.requests.append(request)

        waiting = _Waiting(request, messages, None if fault else reply)
        if body.get("previous_response_id"):
            self._waiting[Mark("request", str(body["previous_response_id"]))].append(waiting)
        elif messages and messages[0]["role"] == "tool":  # Langfuse drops that id
            self._waiting[messages[0].get("tool_call_id")].append(waiting)
            self._stored.update((mark, frame.timeless) for mark in own_marks if mark.kind != "request")
        else:
            self._place(waiting, None)

    def messages(self) -> Iterator[Message]:
        return (node.message for node in self._nodes.values())

    def finish(self) -> None:
        """Places the requests that named an earlier response."""
        self._refuse_unlinked()
        placed = [request for request in self.requests if request.reply]
        for request in placed:  # which grows
            assert request.reply
            calls = request.reply.message.get("tool_calls", ())
            for handle in (*request.marks, *(call["id"] for call in calls)):
                for waiting in self._waiting.pop(handle, ()):
                    results_named = match_tool_results([request.reply.message, *waiting.messages])[1:]
                    self._place(waiting._replace(messages=results_named), request.reply)
                    placed += [waiting.request] if waiting.request.reply else []
        for orphans in self._waiting.values():
            for waiting in orphans:
                waiting.request.fault = waiting.request.fault or _STORED

    def _refuse_unlinked(self) -> None:
        """Without the earlier response's id, a user's next message would pass for the start of a conversation."""
        begun: set[Hashable] = set()
        for request in sorted(self.requests, key=lambda request: request.time):
            places = self._stored.intersection((mark, request.frame.timeless) for mark in request.marks)
            if request.reply and places & begun:
                request.prompt, request.reply, request.fault = None, None, _STORED
            if request.reply:
                begun |= places

    def _place(self, waiting: _Waiting, node: Node | None) -> None:
        for message in waiting.messages:
            node = self._child(node, message)
        waiting.request.prompt = node
        if waiting.reply:
            waiting.request.reply = self._child(node, waiting.reply)
            waiting.request.reply.message = waiting.reply  # a later copy may lack its reasoning

    def _child(self, parent: Node | None, message: Message) -> Node:
        key = message_key(message)
        node = self._nodes.get((parent, key))
        if node is None:
            node = self._nodes[parent, key] = Node(parent, message, key)
        return node

    def _frame(self, system: str, tools: Sequence[Json] | None) -> Frame:
        listed = None if tools is None else strict_json.dumps(tools)
        if (system, listed) not in self._frames:
            self._frames[system, listed] = Frame(system, listed, (_CLOCK.sub("", system), listed))
        return self._frames[system, listed]


def message_key(message: Message) -> Hashable:
    """Agents send a reply back without its reasoning, or with other spacing. The calls' ids tell like runs apart."""
    calls = tuple(strict_json.frozen(call) for call in message.get("tool_calls", ()))
    return message["role"], message["content"].strip(), calls
