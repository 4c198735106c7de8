"""Finds the tools that a data set has listed in its system prompt. The chat template will list them in its own way."""

import re
from typing import Any, NamedTuple

from agentrl.chat.literals import LiteralReader
from agentrl.episode import Json
from agentrl.system.files import strict_json

_TAGGED_LIST = re.compile(r"<tools>\s*(?=[\[{])")  # Hermes and Qwen. Their prose also names the empty tags.
_TAGGED_LIST_END = re.compile(r"\s*</tools>\n?")
_BARE_LIST = re.compile(r'(?:^|(?<=[-:] ))\{\s*"name"', re.MULTILINE)  # Glaive
_BETWEEN_TOOLS = re.compile(r"[\s,\[\]]*")


class SystemPrompt(NamedTuple):
    """A system prompt, taken apart."""

    text: str
    tools: list[Json]


def split_tagged_tools(text: str) -> SystemPrompt:
    """Takes out the schemas between <tools> and </tools>, if there are any and all can be read."""
    start = _TAGGED_LIST.search(text)
    if not start:
        return SystemPrompt(text, [])
    try:
        tools, position = _read_tools(text, start.end())
    except ValueError:
        return SystemPrompt(text, [])
    end = _TAGGED_LIST_END.match(text, position)
    if not end or not tools:
        return SystemPrompt(text, [])
    return SystemPrompt((text[: start.start()] + text[end.end() :]).strip(), tools)


def split_glaive_tools(text: str) -> SystemPrompt:
    """Takes out the schemas that follow Glaive's sentence. Raises ValueError if one can't be read."""
    text = text.strip().removeprefix("SYSTEM:").strip()
    start = _BARE_LIST.search(text)
    if not start:
        return SystemPrompt(text, [])
    try:
        tools, position = _read_tools(text, start.start())
    except ValueError as error:
        raise ValueError(f"system: a function in it is not valid JSON: {error}") from None
    before = text[: start.start()].rstrip(" \n-:")
    return SystemPrompt(f"{before}\n{text[position:]}".strip(), tools)


def _read_tools(text: str, position: int) -> tuple[list[Any], int]:
    """The objects that follow each other from `position` on, in a list or not, and the index after them."""
    tools: list[Any] = []
    while True:
        gap = _BETWEEN_TOOLS.match(text, position)
        assert gap
        position = gap.end()
        if not text.startswith("{", position):
            return tools, position
        if text.startswith("{'", position):  # as Python prints a dict
            reader = LiteralReader(text, position)
            tool = reader.read_value()
            position = reader.position
        else:
            tool, position = strict_json.read_at(text, position)
        tools.append(tool)
