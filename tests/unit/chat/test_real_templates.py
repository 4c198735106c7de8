"""One mechanism serves a dozen real templates."""

import asyncio
import json
import random
from datetime import datetime
from pathlib import Path

import pytest

from agentrl import Call, Environment, Observation, Reply, Step, Turn
from agentrl.chat.parse import parse_reply
from agentrl.chat.template import Chat
from agentrl.training.evaluation.audit import add_missing_markers
from tests.helpers.chat import ECHO_TOOL, SYNTAX_OF_TEMPLATE, TYPED_TOOL, real_chat
from tests.helpers.episodes import ask, make_runner, play
from tests.helpers.models import real_template, tiny_tokenizer

TOOLS = [TYPED_TOOL.schema()]
AWKWARD_TEXTS = [
    *"ab7 \n\"'\\{}[]<>,:;é🦊",
    *["null", "true", "</tool_call>", "<tool_call>", "<think>", "[ARGS]", "<|end|>"],
    *["</parameter>", "</arg_value>", "[TOOL_CALLS]"],
]

each_template = pytest.mark.parametrize("name", SYNTAX_OF_TEMPLATE)


class TwoQuestions(Environment):
    """Answers every call with 7, and asks a second question after the first answer."""

    async def reset(self, task):
        self.asked_again = False
        return Observation(task.messages, self.tools)

    async def step(self, reply):
        if reply.calls:
            return Step([{"role": "tool", "name": "f.g", "content": "7"}])
        if self.asked_again:
            return Step(done=True)
        self.asked_again = True
        return Step([{"role": "user", "content": "Q2"}])


def reply_ids(chat, reply, thinking=False):
    return chat.reply_ids(reply, ask().messages, TOOLS, thinking)


def read_ids(chat, ids, thinking=False):
    prompt_ids = chat.prompt_ids(ask().messages, TOOLS, thinking)
    return chat.read(Turn(prompt_ids, tuple(ids), (), "stop", 0), TOOLS)


def random_text(rng):
    return "".join(rng.choices(AWKWARD_TEXTS, k=rng.randint(0, 6)))


def random_call(rng):
    values = {
        "zip": random_text(rng).replace("</parameter>", "</parameter>.").replace("</arg_value>", "</arg_value>."),
        "n": rng.randint(-(10**20), 10**20),
        "x": rng.uniform(-9, 9),
        "on": rng.random() < 0.5,
        "list": [rng.randint(0, 9), "]" + random_text(rng).replace("</", "/"), None],
        "map": {"a": {"b": [True]}},
    }
    return Call("f.g", dict(rng.sample(sorted(values.items()), rng.randint(0, 6))))


def random_reply(dialect, rng):
    """A reply that the template can write."""
    max_calls = 3 if dialect.parallel else 1
    calls = tuple(random_call(rng) for _ in range(rng.randint(0, max_calls)))
    content = ""
    if dialect.parallel or not calls:
        content = rng.choice(["One moment.", "It is {7}."])
    reasoning = rng.choice([None, "Let me see."]) if dialect.reasoning_key else None
    return Reply(content, calls, reasoning)


def garble(replies, rng):
    """The ids of up to three of the replies, cut at random and spliced."""
    ids = []
    for _ in range(rng.randint(0, 3)):
        reply = rng.choice(replies)
        start = rng.choice([0, rng.randrange(len(reply))])
        end = rng.choice([None, rng.randrange(len(reply))])
        ids += reply[start:end]
    return ids


@each_template
def test_the_syntax_is_found_in_an_edited_copy_under_another_name(name, tmp_path):
    source = real_chat(name).tokenizer.chat_template
    copy = tmp_path / "mine.jinja"
    copy.write_text("{# edited #}" + source.replace("You ", "Thou "))
    tokenizer = tiny_tokenizer()
    add_missing_markers(tokenizer, source)
    assert Chat(tokenizer, str(copy)).dialect.name == SYNTAX_OF_TEMPLATE[name]


@each_template
def test_what_is_rendered_parses_back(name):
    chat = real_chat(name)
    rng = random.Random(name)
    for _ in range(60):
        written = random_reply(chat.dialect, rng)
        thinking = bool(written.reasoning)

        parsed = read_ids(chat, reply_ids(chat, written, thinking), thinking)

        assert parsed.content == written.content
        assert (parsed.reasoning or None) == written.reasoning
        assert parsed.unbalanced_tags == 0
        parsed_arguments = [json.dumps(call.arguments, sort_keys=True) for call in parsed.calls]
        assert parsed_arguments == [json.dumps(call.arguments, sort_keys=True) for call in written.calls]


@each_template
def test_no_garbled_reply_raises_or_loses_the_episode(name):
    chat = real_chat(name)
    rng = random.Random(name)
    replies = []
    for _ in range(9):
        ids = reply_ids(chat, Reply("Hm.", (random_call(rng),), "So."), thinking=True)
        replies.append(ids[:-1])

    for _ in range(1500):
        text = chat.codec.decode(garble(replies, rng))
        thinking = rng.random() < 0.2
        assert parse_reply(text, thinking, chat.dialect.syntax, TOOLS).text == text

    runner = make_runner([TYPED_TOOL], chat, max_tokens=9000, max_new_tokens=2000)
    stop_ids = sorted(chat.stop_ids)
    for _ in range(40):
        turns = [[*garble(replies, rng), rng.choice(stop_ids)] for _ in range(3)]
        episode = play(runner, turns)
        assert sum(episode.mask) == len(episode.logprobs)


def test_reasoning_that_the_template_would_drop_stays_in_the_context_that_is_trained():
    chat = real_chat("qwen3")
    calling = reply_ids(chat, Reply(calls=(Call("f.g", {}),), reasoning="first"), thinking=True)
    answering = reply_ids(chat, Reply("A1", reasoning="second"), thinking=True)

    episode = play(make_runner([TYPED_TOOL], chat, TwoQuestions, thinking=1), [calling, answering, "A2"])

    assert "first" not in chat.render(episode.messages[:-1], TOOLS)
    last_prompt = chat.codec.decode(episode.turns[2].prompt_ids)
    for word in ("first", "second", "Q2"):
        assert word in last_prompt
    for turn in episode.turns:
        ids = turn.prompt_ids + turn.output_ids
        assert episode.ids[: len(ids)] == ids


@each_template
def test_an_empty_reply_can_be_followed_by_a_user_turn(name):
    chat = real_chat(name)
    only_stop_token = reply_ids(chat, Reply("x"))[-1:]
    episode = play(make_runner([TYPED_TOOL], chat, TwoQuestions, max_tokens=9000), [only_stop_token] * 2)
    assert chat.codec.decode(episode.ids).count("Q2") == 1


def test_a_think_block_that_the_prompt_opens_is_read_and_its_opener_is_not_trained():
    chat = real_chat("qwen3_5_think")
    episode = play(make_runner(chat=chat, thinking=1), ["need sum\n</think>\n\n9"])
    assert episode.replies[0].reasoning == "need sum"
    assert episode.answer == "9"
    assert episode.mask[episode.ids.index(chat.codec.controls["<think>"])] == 0


def test_a_sampled_role_marker_appears_once_and_is_trained():
    chat = real_chat("glm4moe")
    marker = chat.codec.controls["<|observation|>"]
    calling = [*chat.codec.encode("<tool_call>f.g\n</tool_call>"), marker]

    episode = play(make_runner([TYPED_TOOL], chat), [calling, "7"])

    assert episode.ids.count(marker) == 1
    assert episode.mask[episode.ids.index(marker)] == 1
    assert "</tool_call><|observation|>\n<tool_response>\n7\n" in chat.codec.decode(episode.ids)


@each_template
def test_string_and_object_arguments_render_alike(name):
    def render(arguments):
        call = {"type": "function", "function": {"name": "f.g", "arguments": arguments}}
        history = [*ask().messages, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "7"}]
        return real_chat(name).render(history, TOOLS)

    text = render('{"n":1}')
    assert text == render({"n": 1})
    call_start = "assistant to=" if name == "gptoss" else "f.g"
    assert '\\"' not in text.rpartition(call_start)[2]


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_parallel_calls_in_a_demonstration_are_all_made_where_a_turn_takes_one(name):
    calls = (Call("f.g", {"n": 1}), Call("f.g", {"n": 2}))
    runner = make_runner([TYPED_TOOL], real_chat(name))
    episode = asyncio.run(runner.demonstrate(ask(calls=calls, answers=("7",))))
    assert [reply.calls for reply in episode.replies] == [calls[:1], calls[1:], ()]


def test_a_template_that_hides_tools_keeps_its_own_syntax_and_gets_a_list():
    prompt = real_chat("deepseekv3_v5").render(ask().messages, TOOLS)
    assert json.dumps(TOOLS[0]["function"]) in prompt
    assert "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>" in prompt


def test_the_date_in_a_prompt_is_the_one_given():
    chat = real_chat("gptoss", now=datetime(2001, 2, 3))
    assert "Current date: 2001-02-03" in chat.render(ask().messages, TOOLS)


@pytest.mark.parametrize("default", [2, None])
def test_an_enums_default_need_not_be_a_string(default):
    parameters = {"type": "object", "properties": {"n": {"type": "integer", "enum": [1, 2], "default": default}}}
    tool = {"type": "function", "function": {"name": "f", "description": "Do.", "parameters": parameters}}
    assert f"// default: {json.dumps(default)}," in real_chat("gptoss").render(ask().messages, [tool])
    assert parameters["properties"]["n"]["default"] == default


def test_gemma_gets_each_result_under_its_own_tools_name_and_its_marker_once():
    chat = real_chat("gemma4_v10")
    calling = reply_ids(chat, Reply(calls=(Call("echo", {"text": "hi"}), Call("f.g", {}))))
    episode = play(make_runner([ECHO_TOOL, TYPED_TOOL], chat, max_tokens=9000), [calling, "7"])

    text = chat.codec.decode(episode.ids)
    assert "<tool_call|><|tool_response>response:echo{" in text
    assert "<tool_response|><|tool_response>response:f.g{" in text


def test_calls_are_written_for_a_template_that_leaves_them_to_its_caller():
    tokenizer = tiny_tokenizer()
    add_missing_markers(tokenizer, Path(real_template("lfm2")).read_text() + "<|tool_call_start|><|tool_call_end|>")
    chat = Chat(tokenizer, real_template("lfm2"))
    reply = Reply(calls=(Call("f.g", {"zip": "a'b", "on": True}),))

    ids = reply_ids(chat, reply)
    assert chat.codec.decode(ids) == """<|tool_call_start|>[f.g(zip="a'b", on=True)]<|tool_call_end|><|im_end|>"""
    assert ids[0] == chat.codec.controls["<|tool_call_start|>"]
    assert read_ids(chat, ids).calls == reply.calls
