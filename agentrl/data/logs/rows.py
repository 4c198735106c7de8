"""A log's conversations as native rows."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable

from agentrl.data.conversations import is_trained
from agentrl.data.logs.joining import LoggedConversation
from agentrl.data.native import SPLIT_KEY
from agentrl.episode import Json, Message
from agentrl.system.files import strict_json
from agentrl.system.secrets import redacted
from agentrl.tools.calls import INFERRED_KEY, REPLAY_KEY

_ID_DIGITS = 12
_JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}
# The keys of OpenAI, Anthropic, LiteLLM, Langfuse, GitHub, Hugging Face, Slack, AWS, Google, Groq and Stripe,
# any bearer's token, and the credentials in a header of basic authentication.
_KEY = re.compile(
    r"(?:(?<![\w-])|(?<=\\[nrt]))(?:(?:sk-|[sr]k_live_|gsk_|gh[pousr]_|github_pat_|hf_|xox[abps]-|AKIA|AIza)(?=[\w-]{0,99}[\dA-Z])[\w-]{16,}"
    r"|(?<=Bearer )(?=[\w.~+/-]{0,99}\d)[\w.~+/-]{16,}(?<!\.)=*"
    r"""|(?:(?<=ization: Basic )|(?<=ization': 'Basic )|(?<=ization\\": \\"Basic ))[A-Za-z\d+/]{4,}=*)""",
    re.ASCII,
)


class InferredTools:
    """Schemas for a log that has none, from all its calls. A row with only its own would give the right calls away."""

    def __init__(self) -> None:
        self._types: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))  # by tool and argument
        self._required: dict[str, set[str]] = {}

    def see(self, messages: Iterable[Message]) -> None:
        for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            name, arguments = function["name"], function["arguments"]
            self._required[name] = self._required.get(name, set(arguments)) & arguments.keys()
            for key, value in arguments.items():
                self._types[name][key].add(_JSON_TYPES.get(type(value), "null"))

    def schemas(self) -> list[Json]:
        tools = []
        for name, required in sorted(self._required.items()):
            properties = {key: _of_types(types) for key, types in sorted(self._types[name].items())}
            parameters = {"type": "object", "properties": properties, "required": sorted(required)}
            tools.append({"type": "function", "function": {"name": name, "parameters": parameters, INFERRED_KEY: True}})
        return tools


def _of_types(types: set[str]) -> Json:
    names = sorted(types - {"integer"} if "number" in types else types)
    return {"type": names[0] if len(names) == 1 else names}


def conversation_as_row(conversation: LoggedConversation, inferred_tools: list[Json]) -> Json:
    """Its id follows from its content, so the order of the log can't change it."""
    frame = conversation.frame
    messages = [{"role": "system", "content": frame.system}] if frame.system else []
    messages += map(_without_ids, conversation.messages)
    tools = inferred_tools if frame.tools is None else strict_json.loads(frame.tools)
    if not tools and any(is_trained(message) and "tool_calls" in message for message in messages):
        tools = inferred_tools

    text = _KEY.sub("$KEY", strict_json.dumps({"messages": messages, "tools": tools}))
    row = {"id": _digest(text), **redacted(strict_json.loads(text)), REPLAY_KEY: True}
    row[SPLIT_KEY] = _digest(conversation.opening)
    return row if conversation.score is None else row | {"score": conversation.score}


def _without_ids(message: Message) -> Message:
    plain = {key: value for key, value in message.items() if key != "tool_call_id"}
    if "tool_calls" in message:
        plain["tool_calls"] = [{"type": "function", "function": call["function"]} for call in message["tool_calls"]]
    return plain


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:_ID_DIGITS]
