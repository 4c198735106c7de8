"""A long conversation's next turn is rendered from a few of its messages, and is the same."""

import copy
import random

import pytest

from agentrl.chat.template import Chat
from agentrl.episode import Call, Reply, Turn
from tests.helpers.chat import ECHO_TOOL, SYNTAX_OF_TEMPLATE, make_chat, real_chat
from tests.helpers.models import tiny_tokenizer


def observations(chat, turns):
    rng = random.Random(0)
    turn = Turn((), (5,), (0.0,), "length", policy_version=0)
    history = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Go."}]
    for number in range(turns):
        calls = rng.randrange(3) if number > 14 else 0  # the first result comes late
        history.append(Reply("Well.", (Call("echo", {"text": "x"}),) * calls).message())
        new = [{"role": "tool", "name": "echo", "content": f"{number}"}] * calls
        new = new or [{"role": "user", "content": f"Now {number}."}]
        yield chat.observation_ids(turn, history, new, [ECHO_TOOL.schema()], thinking=False)
        history += new


def whole(chat):
    chat._may_abridge = False
    return chat


@pytest.mark.parametrize("name", ["chatml", *sorted(set(SYNTAX_OF_TEMPLATE) - {"minimind"})])
def test_the_next_turn_is_that_of_the_whole_conversation_and_renders_few_messages(name, monkeypatch):
    chat = make_chat(name) if name == "chatml" else copy.copy(real_chat(name))
    lengths = []
    render = chat.render

    def counted(messages, *arguments, **options):
        lengths.append(len(messages))
        return render(messages, *arguments, **options)

    monkeypatch.setattr(chat, "render", counted)
    actual = list(observations(chat, 30))

    assert lengths[-1] < 24
    assert actual == list(observations(whole(chat), 30))
    assert lengths[-1] > 60


def test_a_template_that_numbers_its_messages_is_given_them_all(tmp_path):
    template = tmp_path / "numbered.jinja"
    template.write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}{{ loop.index }}. {% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>"
        "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    chat = Chat(tiny_tokenizer(), str(template))

    actual = list(observations(chat, 15))

    assert "32. Now 14." in chat.codec.decode(actual[-1])
    assert actual == list(observations(whole(chat), 15))
