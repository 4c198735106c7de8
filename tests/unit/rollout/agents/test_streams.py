"""Streams, several replies to one request, and log-probs."""

import asyncio
import json
import random

import pytest

from agentrl import Call, Reply
from agentrl.errors import RunError
from tests.helpers.chat import SYNTAX_OF_TEMPLATE, real_chat
from tests.helpers.endpoint import CHAT, MESSAGES, RESPONSES, TOOLS, Client, user
from tests.helpers.episodes import call

FLAT_TOOLS = [{"name": "add"}]
BODIES = {
    CHAT: {"messages": [user("Go.")], "tools": TOOLS, "logprobs": True},
    RESPONSES: {"input": "Go.", "tools": FLAT_TOOLS, "include": ["message.output_text.logprobs"]},
    MESSAGES: {"messages": [user("Go.")], "tools": FLAT_TOOLS},
}


def joined_chat(events):
    choices = {}
    for event in events:
        for piece in event["choices"]:
            choice = choices.setdefault(piece["index"], {"message": {"content": None}, "logprobs": {"content": []}})
            for key, value in piece["delta"].items():
                choice["message"][key] = (choice["message"].get(key) or value[:0]) + value
            choice["logprobs"]["content"] += piece.get("logprobs", {"content": []})["content"]
            choice |= {"index": piece["index"], "finish_reason": piece["finish_reason"]}
    for choice in choices.values():
        for made in choice["message"].get("tool_calls", ()):
            del made["index"]
    return [choices[index] for index in sorted(choices)]


def joined_responses(events):
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    items = []
    for event in events:
        kind = event["type"].removeprefix("response.")
        if kind == "output_item.added":
            items.append(event["item"])
        elif kind == "content_part.added":
            items[event["output_index"]]["content"].append(event["part"])
        elif kind == "function_call_arguments.delta":
            items[event["output_index"]]["arguments"] += event["delta"]
        elif kind.endswith("text.delta"):
            [part] = items[event["output_index"]]["content"]
            part["text"] += event["delta"]
            part.get("logprobs", []).extend(event.get("logprobs", ()))
        elif kind == "output_item.done":
            assert items[-1] | {"status": None} == event["item"] | {"status": None}
            items[-1] = event["item"]
    assert items == events[-1]["response"]["output"]
    return items


def joined_messages(events):
    blocks = []
    for event in events:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            [(key, value)] = [item for item in event["delta"].items() if item[0] != "type"]
            block = blocks[event["index"]]
            block |= {"input": json.loads(value)} if key == "partial_json" else {key: block[key] + value}
    assert sum(event["type"] == "content_block_stop" for event in events) == len(blocks)
    return blocks


JOINED = {
    CHAT: ("choices", joined_chat),
    RESPONSES: ("output", joined_responses),
    MESSAGES: ("content", joined_messages),
}


def assert_stream_joins_to_the_whole(reply, path, chat=None, **fields):
    key, join = JOINED[path]
    whole = Client(reply, chat=chat).post(BODIES[path] | fields, path)[1]
    assert join(Client(reply, chat=chat).events(BODIES[path] | fields, path)) == whole[key], reply


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(
    "reply",
    [
        "",
        "  Grüße, 世界 <think about it. \n",
        f"<think>\nAdd them.\n</think>\n\nWait.\n{call('add', a=1)}\n{call('add', a=2)}",
        "<think>Only this.",
        f"<think>Hm.</think>{call('add', a=1)} And more.",
        f"Before {call('add', a=1)}<tool_call>broken</tool_call> after",
        "Text</think>more<think>late</think>end",
    ],
)
def test_a_stream_joins_to_the_reply_that_is_not_streamed(path, reply):
    assert_stream_joins_to_the_whole(reply, path)


@pytest.mark.parametrize("template", SYNTAX_OF_TEMPLATE)
def test_that_holds_for_any_jumble_of_markers_cut_off_anywhere(template):
    chat = real_chat(template)
    syntax = chat.dialect.syntax
    made = chat.codec.decode(chat.reply_ids(Reply(calls=(Call("add", {"a": 1}),)), [user("Go.")], ())[:-1])
    pieces = [made, made[: len(made) // 2], syntax.think_opener, syntax.think_closer, syntax.closer, *syntax.fillers]
    pieces += ["word", " ", "\n", "é世", "<", "to", "{", "STOP", "ST"]
    rng = random.Random(template)
    for _ in range(25):
        chosen = rng.choices(pieces, k=rng.randint(1, 6))
        ids = chat.codec.encode("".join(rng.choice([piece, chat.codec.escape(piece)]) for piece in chosen))
        fields = {"stop": rng.choice([None, ["STOP", "d <"]]), "max_tokens": rng.choice([None, rng.randint(1, 40)])}
        assert_stream_joins_to_the_whole([*ids, min(chat.stop_ids)], CHAT, chat, **fields)


@pytest.mark.parametrize("path", BODIES)
def test_text_and_reasoning_arrive_while_the_reply_is_sampled(path):
    client = Client("<think>First one thing.</think>And then another thing.")
    sent_in_time = []
    generate = client.generate

    async def watched(ids, sampling):
        turn = await generate(ids, sampling)
        sent_in_time.append(b"".join(client.streamed).decode())
        return turn

    client.generate = watched
    client.events(BODIES[path] | {"logprobs": False, "include": []}, path)

    events = [json.loads(line[6:]) for line in sent_in_time[0].split("\n") if line.startswith("data: ")]
    deltas = [event.get("delta") or event.get("choices", [{}])[0].get("delta", {}) for event in events]
    keys = ("text", "thinking", "content", "reasoning_content")
    pieces = [delta if isinstance(delta, str) else "".join(delta.get(key, "") for key in keys) for delta in deltas]
    assert "".join(pieces) == "First one thing.And then another thing."
    assert len(list(filter(None, pieces))) > 6


@pytest.mark.parametrize(("path", "last"), [(CHAT, None), (RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_failure_has_its_status_before_the_first_token_and_is_an_event_after_it(path, last):
    assert Client(RunError("down")).post(BODIES[path] | {"stream": True}, path)[0] == 500

    client = Client("Some words.")

    async def failing(ids, sampling):
        await client.engine.generate(ids, sampling)
        raise RunError("down")

    client.generate = failing
    event = client.events(BODIES[path], path)[-1]
    assert (event.get("type"), event.get("response", event)["error"]["message"]) == (last, "down")
    assert client.session.engine_error and not client.session.exchanges


def test_a_reply_whose_reader_hangs_up_is_trained_once_and_in_its_place():
    client = Client("Read in part, and then some.", "Next.")
    may_finish = asyncio.Event()

    async def held(ids, sampling):
        turn = await client.engine.generate(ids, sampling)
        if sampling.on_progress:
            await may_finish.wait()
        return turn

    async def hang_up(data):
        raise ConnectionResetError

    async def main():
        with pytest.raises(ConnectionResetError):
            await client.send({"messages": [user("Go.")], "stream": True})
        await client.send({"messages": [user("Other.")]})
        may_finish.set()
        ended = asyncio.get_running_loop().create_future()
        ended.set_result(None)
        assert await client.session.wait(ended)
        assert client.sampled_texts() == ["Read in part, and then some.|", "Next.|"]
        return json.loads((await client.send({"messages": [user("Go.")]})).body)

    client.generate, client.receive = held, hang_up
    assert asyncio.run(main())["choices"][0]["message"]["content"] == "Read in part, and then some."
    assert len(client.session.exchanges) == 2


def test_the_replies_of_one_request_are_one_turn_and_each_is_trained():
    client = Client("zero", "one", "two", "more", turns=2)
    status, body = client.post({"messages": [user("Go.")], "n": 3})
    assert [(c["index"], c["message"]["content"]) for c in body["choices"]] == [(0, "zero"), (1, "one"), (2, "two")]
    assert body["usage"]["completion_tokens"] == sum(len(turn.output_ids) for turn in client.episode().all_turns)
    assert len({sampling.seed for _, sampling in client.engine.requests}) == 3
    assert (status, client.episode().answer) == (200, "zero")

    client.say(user("Go."), body["choices"][1]["message"], user("On."))
    assert client.sampled_texts() == ["two|", "zero|", "one|more|"]
    assert [turn.repeat for turn in client.episode().all_turns] == [2, 0, 1, 0]


def test_several_replies_are_streamed_side_by_side():
    replies = ("The first reply.", call("add", a=1))
    events = Client(*replies).events(BODIES[CHAT] | {"n": 2})
    assert joined_chat(events) == Client(*replies).post(BODIES[CHAT] | {"n": 2})[1]["choices"]


def test_the_tokens_of_the_log_probs_spell_the_reply():
    [choice] = Client("Grüße, 世界").post(BODIES[CHAT])[1]["choices"]
    assert b"".join(bytes(entry["bytes"]) for entry in choice["logprobs"]["content"]).decode() == "Grüße, 世界"
    assert {entry["logprob"] for entry in choice["logprobs"]["content"]} == {-1.0}
