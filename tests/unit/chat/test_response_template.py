"""`tokenizer.parse_response` reads what agentrl reads, in every call syntax."""

import pytest

from agentrl.chat.response_template import find_response_template
from agentrl.episode import Call, Reply
from tests.helpers.chat import SYNTAX_OF_TEMPLATE, TYPED_TOOL, make_chat, real_chat

TOOLS = [TYPED_TOOL.schema()]
QUESTION = {"role": "user", "content": "Well?"}
TYPED = Call("f.g", {"zip": "02134", "n": 2, "x": 0.5, "on": True, "list": [1, "a"], "map": {"k": {"j": 1}}})
QUOTED = Call("f.g", {"note": 'Łódź "old town"'})


def parse(chat, template, reply, history, thinking=False):
    prompt = chat.prompt_ids(history, TOOLS, thinking)
    return chat.tokenizer.parse_response(
        list(chat.reply_ids(reply, history, TOOLS, thinking)), template, prefix=list(prompt), tools=TOOLS
    )


@pytest.mark.parametrize("name", ["chatml", *SYNTAX_OF_TEMPLATE])
def test_calls_answers_and_reasoning_are_read_back(name):
    chat = make_chat(name) if name == "chatml" else real_chat(name)
    template = find_response_template(chat)
    assert template

    calling = Reply(calls=(TYPED, QUOTED) if chat.dialect.parallel else (TYPED,))
    assert parse(chat, template, calling, [QUESTION])["tool_calls"] == calling.message()["tool_calls"]

    history = [QUESTION, Reply(calls=(QUOTED,)).message(), {"role": "tool", "name": "f.g", "content": "7"}]
    assert parse(chat, template, Reply("It is 7."), history) == {"role": "assistant", "content": "It is 7."}

    if chat.dialect.reasoning_key:
        thoughtful = Reply(calls=(QUOTED,), reasoning="Ask f.g.")
        message = parse(chat, template, thoughtful, [QUESTION], thinking=True)
        assert {"content": "", **message} == thoughtful.message()


def test_a_tokenizers_own_template_is_kept_only_if_it_reads_the_chat_template_in_use():
    chat = make_chat("chatml")
    own = find_response_template(chat) | {"defaults": {"role": "assistant", "own": True}}
    chat.tokenizer.response_template = own
    assert find_response_template(chat) == own

    chat.tokenizer.response_template = find_response_template(real_chat("llama3_1"))
    assert find_response_template(chat)["fields"] == own["fields"]
