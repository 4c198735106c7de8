"""Which of an agent's requests continue an earlier turn, and what the episode then holds."""

import asyncio
import json

import pytest

from tests.helpers.endpoint import CHAT, TOOLS, Client, user
from tests.helpers.episodes import call
from tests.helpers.files import read_lines, shared

# No template would write it like this, so it survives only if its ids are kept.
ODD_CALL = '<tool_call>{"arguments":{"b":2,  "a": 1.50, "note":"café"},"name":"add"}</tool_call>'


def test_what_real_clients_send_back_continues_the_sampled_ids():
    branches = {}
    for recording in read_lines(shared("clients/wire.jsonl")):
        if recording["case"] != "text" or recording["client"] == "anthropic-runner":
            continue
        first_reply = f"<think>I should add.</think> Let me add.\n{ODD_CALL}"
        client = Client(first_reply, "3.5")
        for request in recording["requests"][:2]:
            answer = asyncio.run(client.send(request["body"] | {"tool_choice": None}, request["path"]))
            assert answer is None or answer.status == 200, (recording["client"], answer.body)
        assert "".join(client.sampled_texts()) == f"{first_reply}|3.5|"
        branches[recording["client"]] = len(client.episode().branches)

    assert branches.pop("smolagents") == 2
    assert len(branches) > 10
    assert set(branches.values()) == {1}


def test_results_are_put_in_the_order_of_their_calls():
    client = Client(call("add", a=1) + call("add", a=2), "Done.")
    reply = client.say(user("Go."), tools=TOOLS)
    results = [{"role": "tool", "tool_call_id": c["id"], "content": str(n)} for n, c in enumerate(reply["tool_calls"])]
    client.say(user("Go."), reply, *reversed(results), tools=TOOLS)

    [branch] = client.episode().branches
    assert [message["content"] for message in branch.messages if message["role"] == "tool"] == ["0", "1"]


def test_a_helper_between_two_turns_is_a_branch_of_its_own():
    client = Client("one", "helper", "two")
    first = client.say(user("Go."))
    client.say(user("Help me."))
    client.say(user("Go."), first, user("More."))

    assert client.sampled_texts() == ["helper|", "one|two|"]
    assert client.episode().answer == "two"


def test_two_continuations_of_one_turn_share_its_ids_and_train_it_once():
    client = Client("one  ", "left", "right")
    first = client.say(user("Go."))
    client.say(user("Go."), first, user("Left."))
    client.say(user("Go."), first, user("Right."))

    assert client.sampled_texts() == ["one  |left|", "right|"]
    left, right = client.episode().branches
    shared_ids = left.turns[0].prompt_ids + left.turns[0].output_ids
    assert right.ids[: len(shared_ids)] == shared_ids


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda reply: ([user("Go!"), reply], TOOLS), "its message 1 was"),
        (lambda reply: ([user("Go."), reply | {"content": "Edited."}], TOOLS), "Edited."),
        (lambda reply: ([user("Go."), reply], []), "its tools differ"),
        (lambda reply: ([user("Go."), reply, user("And?"), reply], TOOLS), "that the model did not write"),
    ],
)
def test_a_rewritten_history_begins_a_branch_and_the_difference_is_told(change, difference):
    client = Client("one", "two")
    messages, tools = change(client.say(user("Go."), tools=TOOLS))
    client.say(*messages, user("More."), tools=tools)

    assert client.sampled_texts() == ["one|", "two|"]
    assert difference in client.session.difference


def test_a_retry_is_trained_once_and_a_repeated_request_is_sampled_anew():
    client = Client("lost", "again", "never read")
    body = {"messages": [user("Go.")]}

    async def main():
        for text in ("Go.", "Nobody waits for this."):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.send({"messages": [user(text)]}), 0.001)
            if text == "Go.":
                answers = [await client.send(body), await client.send(body)]
                request = client.session.exchanges[-1].request
                assert (await client.session.complete(request, is_retry=True))[0].content == "again"
        await asyncio.sleep(0.05)
        return [json.loads(answer.body)["choices"][0]["message"]["content"] for answer in answers]

    assert asyncio.run(main()) == ["lost", "again"]
    assert client.sampled_texts() == ["lost|", "again|"]
    assert len({sampling.seed for _, sampling in client.engine.requests}) == 3


def test_a_stop_string_ends_the_turn_and_the_next_one_is_closed_properly():
    client = Client("Thought. Observation: made up", "Next.")
    first = client.say(user("Go."), stop=["Observation:"])
    client.say(user("Go."), first, user("Observation: real"))

    assert first["content"] == "Thought."
    assert client.sampled_texts() == ["Thought. Observation:Next.|"]
    assert "Observation:<|im_end|>\n<|im_start|>user" in client.chat.codec.decode(client.episode().ids)


@pytest.mark.parametrize(("text", "tools"), [('<tool_call>{"name": "add", </tool_call>', TOOLS), (call("add"), [])])
def test_a_call_that_the_api_cannot_carry_comes_as_text(text, tools):
    assert Client(text).say(user("Go."), tools=tools) == {"role": "assistant", "content": text}


def test_a_full_context_has_each_apis_own_error():
    client = Client(max_tokens=40)
    messages = [user("word " * 100)]

    status, body = client.post({"messages": messages})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    assert client.post({"input": messages}, "/v1/responses")[1] == body
    status, body = client.post({"messages": messages, "max_tokens": 5}, "/v1/messages")
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert body["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (CHAT, {"n": 129}, "n must be from 1 to 128"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        (CHAT, {"response_format": {"type": "yaml"}}, "json_object or json_schema"),
        (CHAT, {"audio": {"voice": "ash"}}, "does not support audio"),
        (CHAT, {"messages": [user([{"type": "image_url", "image_url": {}}])]}, "only text"),
        (CHAT, {"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "can't continue a reply"),
        (CHAT, {"messages": []}, "no messages"),
        (CHAT, {"messages": [7]}, "expected an object"),
        (CHAT, {"max_tokens": "9"}, "must be of type int"),
        (CHAT, {"tool_choice": "required"}, "there are no tools"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "only function tools"),
        ("/v1/responses", {"previous_response_id": "resp_1"}, "Send the whole history"),
        (
            "/v1/responses",
            {"messages": None, "input": "a", "text": {"format": {"type": "json_schema"}}},
            "schema is missing",
        ),
        ("/v1/messages", {"thread": {"type": "create"}}, "thread=False"),
    ],
)
def test_what_cannot_be_honoured_is_refused(path, fields, message):
    status, body = Client().post({"messages": [user("Go.")]} | fields, path)
    assert status == 400
    assert message in body["error"]["message"]


@pytest.mark.parametrize("raw", [b"", b"[]", b"\xff", b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(raw):
    assert Client().post(raw)[0] == 400
