"""The fields that Claude Code and Codex send, and that the SDKs' own examples don't."""

import pytest

from tests.helpers.endpoint import CHAT, MESSAGES, RESPONSES, TOOLS, Client, user
from tests.helpers.episodes import call


def system(text, role="system"):
    return {"role": role, "content": text}


def prompt_of(body, path):
    client = Client("Done.")
    status, answer = client.post(body, path)
    assert status == 200, answer
    return client.engine.requests[0][0]


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (MESSAGES, {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}),
        (MESSAGES, {"output_config": {"effort": "high"}, "speed": "fast"}),
        (RESPONSES, {"client_metadata": {"turn_id": "1"}, "text": {"verbosity": "low"}}),
        (RESPONSES, {"tools": [{"type": "web_search", "external_web_access": False}]}),
        (RESPONSES, {"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}}),
        (CHAT, {"prompt_cache_retention": "24h", "prompt_cache_options": {"ttl": "30m"}, "verbosity": "low"}),
    ],
)
def test_a_field_that_changes_nothing_is_accepted(path, fields):
    body = {"input" if path == RESPONSES else "messages": [user("Go.")]}
    assert prompt_of(body | fields, path) == prompt_of(body, path)


def test_the_system_messages_at_the_start_become_one():
    expected = prompt_of({"messages": [system("One.\n\nTwo."), user("Go.")]}, CHAT)
    blocks = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "One.", "Two.")]

    assert prompt_of({"messages": [system("One."), system("Two.", "developer"), user("Go.")]}, CHAT) == expected
    assert (
        prompt_of({"instructions": "One.", "input": [system("Two.", "developer"), user("Go.")]}, RESPONSES) == expected
    )
    assert prompt_of({"system": "One.", "messages": [system("Two."), user("Go.")]}, MESSAGES) == expected
    assert prompt_of({"system": blocks, "messages": [user("Go.")]}, MESSAGES) == expected


def test_a_later_system_message_stays_in_its_place_and_begins_no_branch():
    client = Client(call("add", a=1), "Done.")
    body = {"system": "Help.", "messages": [user("Go."), system("Skills.")], "tools": [{"name": "add"}]}
    [used] = client.post(body, MESSAGES)[1]["content"]
    result = {"type": "tool_result", "tool_use_id": used["id"], "content": "1"}
    body["messages"] += [{"role": "assistant", "content": [used]}, user([result]), system("Hurry.")]
    client.post(body, MESSAGES)

    [branch] = client.episode().branches
    assert [(message["role"], message["content"]) for message in branch.messages] == [
        *[("system", "Help."), ("user", "Go.\n\nSkills."), ("assistant", "")],
        *[("tool", "1"), ("user", "Hurry."), ("assistant", "Done.")],
    ]


def test_a_call_of_a_tool_in_a_namespace_names_both_and_is_continued():
    client = Client(call("agents__close", id=1) + call("close"), "Done.")
    close = {"type": "function", "name": "close", "parameters": {"type": "object"}}
    body = {"input": [user("Go.")], "tools": [close, {"type": "namespace", "name": "agents", "tools": [close]}]}
    calls = client.post(body, RESPONSES)[1]["output"]
    results = [{"type": "function_call_output", "call_id": item["call_id"], "output": "ok"} for item in calls]
    client.post(body | {"input": [user("Go."), *calls, *results]}, RESPONSES)

    assert [(item.get("namespace"), item["name"]) for item in calls] == [("agents", "close"), (None, "close")]
    [branch] = client.episode().branches
    assert [tool["function"]["name"] for tool in branch.tools] == ["close", "agents__close"]


@pytest.mark.parametrize(
    ("path", "route", "key"), [(MESSAGES, "count_tokens", "messages"), (RESPONSES, "input_tokens", "input")]
)
def test_counting_tokens_gives_the_prompts_length_and_takes_no_turn(path, route, key):
    client = Client("one   ", "two", turns=2)
    tools = [{"name": tool["function"]["name"]} for tool in TOOLS]
    for messages in ([user("Go.")], [user("Go."), {"role": "assistant", "content": "one"}, user("More.")]):
        body = {key: messages, "tools": tools}
        counted = client.post(body, f"{path}/{route}")[1]["input_tokens"]
        assert counted == client.post(body, path)[1]["usage"]["input_tokens"] == len(client.engine.requests[-1][0])
    assert client.post({key: messages[:2]}, f"{path}/{route}")[1]["input_tokens"] > 0
