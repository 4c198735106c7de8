"""Makes a user's `tokenizer.apply_chat_template(..., tools=...)` show the tools where the template would drop them."""

import copy
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from agentrl.chat import probing
from agentrl.chat.renderer import TemplateRenderer
from agentrl.chat.template import Chat
from agentrl.episode import Json
from agentrl.errors import InputError


def always_show_tools(tokenizer: Any) -> None:
    """Changes this one tokenizer. Its `chat_template`, and so what it saves, stay as they are."""
    tokenizer.apply_chat_template = _ApplyChatTemplate(tokenizer)


class _ApplyChatTemplate:
    """transformers' method, with its arguments. If the template ignores `tools`, they are shown as training does it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._training_chats: dict[str | None, Chat | None] = {}  # by template. None: it shows the tools itself

    def __call__(
        self,
        conversation: Any,
        tools: Sequence[Any] | None = None,
        documents: Any = None,
        chat_template: str | None = None,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        chat = self._training_chat(chat_template) if tools and conversation else None
        if tools and chat:
            if chat_template:
                raise InputError("this chat_template ignores tools. Pass one that shows them, or leave it out.")
            chat_template = chat.tokenizer.get_chat_template(tools=tools)
            tools = chat.dialect.adapt_tools([_schema(tool) for tool in tools])
            if isinstance(conversation[0], list | tuple):  # a batch
                conversation = [chat.with_tools_listed(chat.dialect.adapt(row), tools) for row in conversation]
            else:
                conversation = chat.with_tools_listed(chat.dialect.adapt(conversation), tools)

        apply = type(self._tokenizer).apply_chat_template
        return apply(self._tokenizer, conversation, tools, documents, chat_template, *arguments, **options)

    def _training_chat(self, chat_template: str | None) -> Chat | None:
        """How training would render prompts, unless the template shows tools by itself."""
        has_template = chat_template or self._tokenizer.chat_template
        source = self._tokenizer.get_chat_template(chat_template, tools=[{}]) if has_template else None
        if source not in self._training_chats:
            plain = copy.copy(self._tokenizer)  # Chat replaces its tokenizer's template
            del plain.apply_chat_template
            plain.chat_template = source
            shows_tools = source and probing.shows_tools(TemplateRenderer(plain, datetime.now()))
            self._training_chats[source] = None if shows_tools else Chat(plain)
        return self._training_chats[source]


def _schema(tool: Any) -> Json:
    """A function, or a schema with or without OpenAI's wrapping, as transformers takes them."""
    from transformers.utils import get_json_schema

    if callable(tool):
        return get_json_schema(tool)
    if not isinstance(tool, dict):
        raise InputError("tools must be schemas or functions. For an agentrl.Tool, pass tool.schema().")
    return {"type": "function", "function": tool.get("function", tool)}
