"""Chats on a downloaded tokenizer, whose own template ignores tools."""

import pytest
import transformers

from agentrl import Model
from agentrl.chat.template import Chat
from tests.helpers.chat import ECHO_TOOL, SYNTAX_OF_TEMPLATE, assert_audit_passes_with_its_notes, make_chat
from tests.helpers.episodes import ask, call
from tests.helpers.models import SMOL, real_template
from tests.helpers.token_boundaries import (
    IM_END,
    TokenBoundaryTests,
    assert_episode_decodes_to_the_full_rendering,
    play_echo,
)


@pytest.fixture(scope="module")
def chat():
    return make_chat("smollm2")


class TestTokenBoundaries(TokenBoundaryTests):
    pass


def test_the_decoded_episode_equals_the_full_rendering(chat):
    assert_episode_decodes_to_the_full_rendering(chat)


def test_a_template_that_ignores_tools_is_replaced(chat):
    assert "echo" in chat.render(ask().messages, [ECHO_TOOL.schema()])


def test_the_python_apis_tokenizer_shows_tools_as_training_does(chat):
    messages, tools = list(ask().messages), [ECHO_TOOL.schema()]
    tokenizer = Model(SMOL, device="cpu").tokenizer

    encoded = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)

    assert tuple(encoded["input_ids"]) == chat.prompt_ids(messages, tools)
    assert "named SmolLM" in tokenizer.apply_chat_template(messages, tokenize=False)


def test_prompt_and_reply_are_not_merged_at_their_boundary():
    chat = Chat(transformers.AutoTokenizer.from_pretrained(SMOL), real_template("qwen2_5"))
    [newline] = chat.codec.encode("\n")
    assert chat.codec.encode("\n\n") != (newline, newline)  # encoded together, they are one token

    episode = play_echo(chat, [[newline, newline, *chat.codec.encode(call("echo", text="7")), IM_END], "7"])

    reply_start = len(episode.turns[0].prompt_ids)
    assert episode.ids[reply_start - 1 : reply_start + 2] == (newline, newline, newline)


@pytest.mark.parametrize("template", SYNTAX_OF_TEMPLATE)
def test_the_audit_passes_every_template_and_notes_its_limits(cli, template):
    assert_audit_passes_with_its_notes(cli, SMOL, template)
