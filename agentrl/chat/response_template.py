"""Describes a chat template's replies to transformers, so that `tokenizer.parse_response` reads their calls."""

import re
from typing import Any

from agentrl.chat import probing
from agentrl.chat.literals import GEMMA_QUOTE
from agentrl.chat.syntaxes import PYTHONIC_CLOSER, PYTHONIC_OPENER
from agentrl.chat.template import Chat
from agentrl.episode import Call, Json, Message, Reply

_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _tags(pattern: str) -> Json:
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


# By syntax, the field `tool_calls`. Unless it says otherwise, a call is its opener with the name, and then JSON.
_CALL_FIELDS: dict[str, Json] = {
    "hermes": {
        "open": "<tool_call>",
        "close": "</tool_call>",
        "transform": {"type": "function", "function": "{content}"},
    },
    "qwen_xml": {
        "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close": "</tool_call>",
        **_tags(r"<parameter=(?P<key>[^>\n]*)>\n?(?P<value>.*?)\n?</parameter>"),
    },
    "glm": {
        "open_pattern": r"<tool_call>\s*(?P<name>[^<\s]+)",
        "close": "</tool_call>",
        **_tags(r"<arg_key>(?P<key>[^<]*)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    },
    "deepseek": {
        "open_pattern": r"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?"
        r"(?P<name>[^<\s{]+)(?:<｜tool▁sep｜>|\n```json)",
        "close_pattern": r"(?:```)?<｜tool▁call▁end｜>",
    },
    "mistral": {
        "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\n]+)\[ARGS\]",
        "close_pattern": r"(?=\[TOOL_CALLS\])|END",
    },
    "harmony": {
        "open_pattern": r"(?:<\|channel\|>\w+)? ?to=functions\.(?P<name>[^\s<]+).*?<\|message\|>",
        "close_pattern": "END",
    },
    "gemma4": {
        "open_pattern": r"<\|tool_call>call:(?P<name>[^\s{<]+)",
        "close": "<tool_call|>",
        "content_args": {"unquoted_keys": True, "string_delims": [[GEMMA_QUOTE, GEMMA_QUOTE]]},
    },
    "pythonic": {
        "open": PYTHONIC_OPENER,
        "close": PYTHONIC_CLOSER,
        "content": "python-call-list",
        "repeats": False,
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
    "llama": {
        "open_pattern": r'(?:<\|python_tag\|>)?\{"name": "(?P<name>[^"]+)", "parameters":',
        "close_pattern": r"\}\s*(?:END|\Z)",
    },
}


def find_response_template(chat: Chat) -> Json | None:
    """The tokenizer's own if it reads what the chat template writes, or else ours. None if neither does."""
    for template in (getattr(chat.tokenizer, "response_template", None), _describe(chat)):
        if template and _reads_back(chat, template):
            return template
    return None


def _describe(chat: Chat) -> Json:
    syntax = chat.dialect.syntax
    turn_ends = sorted(chat.codec.decode([token]) for token in {*chat.turn_end_ids, chat.tokenizer.eos_token_id})
    calls = {"content": "json", "repeats": True, "transform": _NAMED, **_CALL_FIELDS[chat.dialect.name]}
    if "close_pattern" in calls:
        calls["close_pattern"] = calls["close_pattern"].replace("END", "|".join(map(re.escape, turn_ends)))
    return {
        "defaults": {"role": "assistant"},
        "start_anchor": _reply_openers(chat),
        "fields": {
            "reasoning_content": {"open": syntax.think_opener, "close": syntax.think_closer},
            "tool_calls": calls,
            # Text may stand on both sides of a call, and each marker ends a piece of it.
            "content": {"close": [*turn_ends, *syntax.fillers], "repeats": True, "join": ""},
        },
    }


def _reply_openers(chat: Chat) -> list[str]:
    """What stands just before a reply, apart from a think block that the prompt begins."""
    question = {"role": "user", "content": probing.MARK}
    call = Reply(calls=(Call("probe_tool", {}),)).message()
    result = {"role": "tool", "name": "probe_tool", "content": probing.MARK}
    conversations: list[list[Message]] = [[question], [probing.GREETING, call, result]]
    prompts = [chat.render(messages, (), thinking=on) for messages in conversations for on in (False, True)]
    endings = {prompt.rpartition(probing.MARK)[2].partition(chat.dialect.syntax.think_opener)[0] for prompt in prompts}
    return sorted(endings - {""})


def _reads_back(chat: Chat, template: Json) -> bool:
    prompt = chat.prompt_ids([probing.GREETING], probing.TOOLS)
    for reply in (Reply("Hi"), Reply(calls=(Call("probe_tool", {"count": 7, "text": "Hi"}),))):
        ids = chat.reply_ids(reply, [probing.GREETING], probing.TOOLS)
        try:
            message: Any = chat.tokenizer.parse_response(
                chat.codec.decode(ids), template, prefix=chat.codec.decode(prompt), tools=probing.TOOLS
            )
        except (ValueError, LookupError, TypeError):  # older releases of transformers know fewer of the keys
            return False
        if (message.get("content") or "", message.get("tool_calls")) != (
            reply.content,
            reply.message().get("tool_calls"),
        ):
            return False
    return True
