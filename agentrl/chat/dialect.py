"""How one chat template differs from the next: its call syntax, and the form in which it takes messages."""

import copy
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from agentrl.chat.syntaxes import SYNTAXES, Syntax
from agentrl.episode import Json, Message
from agentrl.errors import InputError
from agentrl.system.files import strict_json


class UnfitTemplate(InputError):
    """The template renders, but training on it would be wrong."""


@dataclass(frozen=True)
class Dialect:
    """What a chat template writes, and what it wants of messages. `probing.find_dialect` learns it."""

    name: str  # of its call syntax, in SYNTAXES
    shows_tools: bool  # it lists the tools in the prompt
    text_arguments: bool = False  # it wants arguments as a JSON string
    parallel: bool = True  # it writes several calls in a turn
    reasoning_key: str | None = "reasoning_content"  # where it looks for reasoning. None: it shows none
    one_text_before_call: bool = False  # it takes reasoning or content before a call, but not both
    call_ids: bool = False  # it finds the tool that gave a result only by the call's id
    text_defaults: bool = False  # it fails on the default of an enum unless that is a string

    @property
    def syntax(self) -> Syntax:
        """How the template writes a call."""
        return SYNTAXES[self.name]

    def adapt(self, messages: Sequence[Message]) -> list[Message]:
        """Copies of the messages, in the form that this template takes."""
        if not self.parallel:
            messages = one_call_a_turn(messages)
        if self.call_ids:
            messages = _with_call_ids(messages)
        return [self._adapt_message(message) for message in messages]

    def adapt_tools(self, tools: Sequence[Json]) -> Sequence[Json]:
        """The tools' schemas, in the form that this template takes."""
        if not self.text_defaults:
            return tools
        adapted = copy.deepcopy(tools)
        for tool in adapted:
            for schema in tool["function"].get("parameters", {}).get("properties", {}).values():
                has_choices = isinstance(schema, dict) and ("enum" in schema or "oneOf" in schema)
                if has_choices and not isinstance(schema.get("default", ""), str):
                    schema["default"] = strict_json.dumps(schema["default"])
        return adapted

    def find_end_of_turn(self, text: str, controls: Collection[str]) -> re.Match[str] | None:
        """The first control token that is no part of a call. `text` starts in a reply's content or last argument."""
        call_markers = {self.syntax.closer, *self.syntax.fillers, *self.syntax.value_closers}
        present = [control for control in controls if control in text and control not in call_markers]
        if not present:
            return None
        present.sort(key=len, reverse=True)  # a token wins over one that is its prefix
        return re.search("|".join(map(re.escape, present)), text)

    def _adapt_message(self, original: Message) -> Message:
        message = dict(original)
        message["content"] = message.get("content") or ""

        calls = message.get("tool_calls")
        if calls:
            message["tool_calls"] = [self._adapt_call(call) for call in calls]
        else:
            message.pop("tool_calls", None)

        if self.one_text_before_call and calls and message.get("reasoning_content"):
            message["reasoning_content"] = f"{message['reasoning_content']}\n{message['content']}".strip()
            message["content"] = ""
        if self.reasoning_key and message.get("reasoning_content"):
            message[self.reasoning_key] = message["reasoning_content"]
        return message

    def _adapt_call(self, call: Json) -> Json:
        function = call.get("function", call)
        arguments = function.get("arguments", {})
        if isinstance(arguments, str):
            arguments = strict_json.loads(arguments)
        if self.text_arguments:
            arguments = strict_json.dumps(arguments)
        return {"type": "function", **call, "function": {"name": function["name"], "arguments": arguments}}


def _with_call_ids(messages: Sequence[Message]) -> list[Message]:
    """The conversation with an id for each call that has none, and on the result that stands in that call's place."""
    result = []
    unanswered: list[str] = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [{"id": f"call{index}", **call} for index, call in enumerate(message["tool_calls"])]
            unanswered = [call["id"] for call in calls]
            message = {**message, "tool_calls": calls}
        elif message["role"] == "tool" and unanswered:
            message = {"tool_call_id": unanswered.pop(0), **message}
        result.append(message)
    return result


def one_call_a_turn(messages: Sequence[Message]) -> list[Message]:
    """The conversation with parallel calls made one after the other, each followed by its result."""
    result: list[Message] = []
    deferred: list[Message] = []  # a turn for each call after the first, until its result comes
    for message in messages:
        if message["role"] == "tool":
            if deferred and result[-1]["role"] == "tool":
                result.append(deferred.pop(0))
            result.append(message)
            continue

        result += deferred  # calls that got no result
        calls = message.get("tool_calls") or []
        weight = {"weight": message["weight"]} if "weight" in message else {}
        deferred = [{"role": "assistant", "content": "", "tool_calls": [call], **weight} for call in calls[1:]]
        if deferred:
            message = {**message, "tool_calls": [calls[0]]}
        result.append(message)
    return result + deferred
