"""The tokenizer that users get from Model never drops `tools=`."""

import pickle
from pathlib import Path

import pytest

from agentrl import Call, Model, Reply
from agentrl.chat.template import Chat
from agentrl.chat.tool_prompts import always_show_tools
from agentrl.training.evaluation.audit import add_missing_markers
from tests.helpers.chat import ECHO_TOOL
from tests.helpers.models import real_template, tiny_tokenizer

IGNORES_TOOLS = "{% for message in messages %}{{ message.content }}{% endfor %}"
TOOLS = [ECHO_TOOL.schema()]
QUESTION = [{"role": "user", "content": "Say hi."}]
WITH_RESULT = [
    {"role": "system", "content": "Be brief."},
    *QUESTION,
    Reply(calls=(Call("echo", {"text": "hi"}),)).message(),
    {"role": "tool", "name": "echo", "content": "hi"},
]


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    if template and template != IGNORES_TOOLS:
        template = Path(real_template(template)).read_text()
        add_missing_markers(tokenizer, template)
    tokenizer.chat_template = template
    return tokenizer


# DeepSeek's template writes calls, but never lists the tools.
@pytest.mark.parametrize("template", [IGNORES_TOOLS, None, "deepseekv3_v5", "qwen2_5"])
def test_the_prompt_is_that_of_training(template):
    training = Chat(tokenizer_with(template))
    expected = [list(training.prompt_ids(messages, TOOLS)) for messages in (QUESTION, WITH_RESULT)]
    tokenizer = tokenizer_with(template)
    always_show_tools(tokenizer)

    def apply(conversation):
        return tokenizer.apply_chat_template(conversation, tools=TOOLS, add_generation_prompt=True, return_dict=False)

    assert "echo" in tokenizer.decode(apply(QUESTION))
    assert [apply(QUESTION), apply(WITH_RESULT)] == expected
    assert apply([QUESTION, WITH_RESULT]) == expected


@pytest.mark.parametrize("template", [IGNORES_TOOLS, "deepseekv3_v5"])
def test_functions_and_bare_schemas_are_shown_too(template):
    def shout(text: str):
        """Shouts.

        Args:
            text: What to shout.
        """

    tokenizer = tokenizer_with(template)
    always_show_tools(tokenizer)

    text = tokenizer.apply_chat_template(QUESTION, [shout, TOOLS[0]["function"]], tokenize=False)

    assert "What to shout." in text
    assert "Repeat." in text


def test_a_models_tokenizer_keeps_its_own_template_for_all_else(tiny):
    tokenizer = Model(tiny(), device="cpu").tokenizer
    tokenizer.chat_template = IGNORES_TOOLS
    with_tools = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False)

    assert "echo(" in with_tools
    assert tokenizer.chat_template == IGNORES_TOOLS
    assert tokenizer.apply_chat_template(QUESTION, tokenize=False) == "Say hi."
    assert pickle.loads(pickle.dumps(tokenizer)).apply_chat_template(QUESTION, TOOLS, tokenize=False) == with_tools
    with pytest.raises(ValueError, match="ignores tools"):
        tokenizer.apply_chat_template(QUESTION, tools=TOOLS, chat_template=IGNORES_TOOLS)
    with pytest.raises(ValueError, match=r"tool\.schema\(\)"):
        tokenizer.apply_chat_template(QUESTION, tools=[ECHO_TOOL])
