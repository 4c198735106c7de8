"""Chats with the shipped template and with real ones, and tools to call in them."""

import functools
from pathlib import Path

import transformers

from agentrl import Tool
from agentrl.chat.template import Chat
from agentrl.training.evaluation.audit import add_missing_markers
from tests.helpers.models import SMOL, minimind, real_template, tiny_tokenizer

SYNTAX_OF_TEMPLATE = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "minimind": "hermes",
    "qwen3_coder": "qwen_xml",
    "qwen3_5_think": "qwen_xml",
    "glm4moe": "glm",
    "llama3_1": "llama",
    "deepseekv3_v5": "deepseek",
    "mistral_medium_3_5": "mistral",
    "gptoss": "harmony",
    "gemma4_v10": "gemma4",
    "lfm2_2_5_v4": "pythonic",
}

# What the audit notes, and about which templates.
_AUDIT_NOTES = {
    "One call a turn": {"llama3_1", "gptoss"},
    "History is rewritten after a tool": {"qwen3", "gemma4_v10"},
    "History is rewritten after a user": {"qwen3", "qwen3_5_think", "glm4moe", "gptoss", "gemma4_v10", "lfm2_2_5_v4"},
}


async def echo(arguments):
    return arguments["text"]


async def _seven(arguments):
    return 7


ECHO_TOOL = Tool("echo", "Repeat.", {"type": "object", "properties": {"text": {"type": "string"}}}, echo)

_TYPED_PROPERTIES = {
    "zip": {"type": "string"},
    "note": {"type": "string"},
    "n": {"type": "integer"},
    "k": {"type": "integer"},
    "x": {"type": "number"},
    "on": {"type": "boolean"},
    "list": {"type": "array"},
    "map": {"type": "object"},
    "maybe": {"type": ["string", "null"]},
}
TYPED_TOOL = Tool("f.g", "Do.", {"type": "object", "properties": _TYPED_PROPERTIES}, _seven)


def make_chat(name):
    """A model's own tokenizer and template, or else the named template on the tiny tokenizer."""
    if name == "minimind":
        return Chat(minimind())
    if name == "smollm2":
        return Chat(transformers.AutoTokenizer.from_pretrained(SMOL))
    if name == "chatml":
        return Chat(tiny_tokenizer(), "chatml")
    return Chat(tiny_tokenizer(), real_template(name))


@functools.cache
def real_chat(name, **options):
    """A real template, on a tokenizer that has its control tokens."""
    if name == "minimind":
        return Chat(minimind())
    tokenizer = tiny_tokenizer()
    add_missing_markers(tokenizer, Path(real_template(name)).read_text())
    return Chat(tokenizer, real_template(name), **options)


def first_observation(episode):
    """The ids between the first reply and the second."""
    first, second = episode.turns[:2]
    return second.prompt_ids[len(first.prompt_ids) + len(first.output_ids) :]


def assert_audit_passes_with_its_notes(cli, model, template):
    flags = ["--model", model]
    if template != "minimind":
        flags += ["--template", real_template(template)]
    status, out, err = cli("audit", *flags)
    assert status == 0, out + err

    printed_notes = {note for note in _AUDIT_NOTES if note in out}
    expected_notes = {note for note, templates in _AUDIT_NOTES.items() if template in templates}
    assert printed_notes == expected_notes

    third_trained_span = out.split("⟦")[3].partition("⟧")[0]
    assert "It will not." in third_trained_span
