import asyncio
import email.utils
import json
import threading
import time

import pytest

from agentrl import Call
from agentrl.config.config import Config
from agentrl.config.llms import ApiSettings
from agentrl.engines.clients.api import ApiLlm
from agentrl.engines.clients.interface import LlmContextFull, LlmError, LlmRequest
from agentrl.engines.clients.wire import read_completion, request_body
from agentrl.engines.remote.transport import retry_after_seconds
from agentrl.errors import InputError
from tests.helpers.chat_api import KEY, Raw, chat_api, completion, protocol_fault, refusal, tool_call
from tests.helpers.files import read_lines, shared

HELLO = LlmRequest([{"role": "user", "content": "Hello"}], temperature=0.0, max_new_tokens=9)


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("agentrl.engines.remote.retries.BASE_DELAY_SECONDS", 0)
    monkeypatch.setenv("MY_KEY", KEY)


def ask(url, times=1, **settings):
    async def ask_all():
        llm = ApiLlm("judge", ApiSettings(url, **settings), "m")
        return await asyncio.gather(*(llm.complete(HELLO) for _ in range(times)))

    return [answer.reply.content for answer in asyncio.run(ask_all())]


def schema(name):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_key_is_sent_only_when_it_is_named(ending, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another host")
    with chat_api(["a", "b"]) as api:
        url = api.url.removesuffix("/v1") + ending
        assert ask(url) + ask(url, key_env="MY_KEY") == ["a", "b"]
    assert api.authorizations == [None, f"Bearer {KEY}"]


def test_passing_faults_are_retried_a_bounded_number_of_times():
    faults = [refusal(429, "slow down"), Raw(502, "<html>"), Raw(None), Raw(200, {"error": "upstream"})]
    with chat_api([*faults, "at last"]) as api:
        assert ask(api.url) == ["at last"]
    with chat_api(faults) as api, pytest.raises(LlmError, match=r"\(judge.url\) answered 502: <html>. Tried 2 times"):
        ask(api.url, retries=1)
    assert len(api.bodies) == 2


def test_a_silent_api_times_out():
    released = threading.Event()
    with chat_api(lambda body: released.wait() and "late") as api:
        with pytest.raises(LlmError, match=r"did not answer within 0\.05 seconds"):
            ask(api.url, timeout=0.05, retries=0)
        released.set()


def test_retry_after_holds_back_all_requests():
    times = []

    def answer(body):
        times.append(time.monotonic())
        return refusal(429, "wait", Retry_After=0.3) if len(times) == 1 else "ok"

    with chat_api(answer) as api:
        assert ask(api.url, times=3, concurrency=1) == ["ok"] * 3
    assert times[1] - times[0] >= 0.3


@pytest.mark.parametrize(("value", "seconds"), [("2", 2), ("-1", 0), ("soon", None), ("nan", None), ("", None)])
def test_retry_after_in_seconds(value, seconds):
    assert retry_after_seconds({"Retry-After": value}) == seconds


def test_retry_after_as_a_date():
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    assert retry_after_seconds({"Retry-After": date}) == pytest.approx(600, abs=30)


def test_concurrency_is_bounded():
    together = threading.Barrier(3, timeout=120)
    inside = []
    seen = []

    def answer(body):
        inside.append(body)
        together.wait()
        time.sleep(0.02)
        seen.append(len(inside))
        inside.pop()
        return "ok"

    with chat_api(answer) as api:
        ask(api.url, times=9, concurrency=3)
    assert max(seen) == 3


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        (refusal(401, f"Incorrect API key: {KEY[:14]}..."), LlmError, "refused the key in MY_KEY"),
        (refusal(400, "x" * 285 + KEY), LlmError, r"x\[key\]"),
        (Raw(400, json.dumps({"error": KEY}).replace("/", "\\/")), LlmError, r"\[key\]"),
        (refusal(404, "no such model"), LlmError, "the model's name, m"),
        (Raw(307, "", {"Location": "/elsewhere"}), LlmError, "answered 307"),
        (refusal(429, "quota", Retry_After=86400), LlmError, "asks to wait 86400 seconds"),
        (refusal(400, "This model's maximum context length is 8 tokens."), LlmContextFull, "8 tokens"),
    ],
)
def test_a_lasting_fault_is_told_at_once_and_without_the_key(answer, kind, message):
    with chat_api([answer]) as api, pytest.raises(kind, match=message) as caught:
        ask(api.url, key_env="MY_KEY")
    assert len(api.bodies) == 1
    assert KEY[:12] not in str(caught.value)


def test_a_reply_that_repeats_the_key_is_cleaned():
    with chat_api([f"You sent {KEY}"]) as api:
        assert ask(api.url, key_env="MY_KEY") == ["You sent [key]"]


def test_a_reasoning_model_gets_the_fields_that_it_takes(caplog):
    def answer(body):
        if "max_tokens" in body:
            return refusal(400, "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.")
        if "temperature" in body:
            return refusal(400, "Unsupported value: 'temperature' does not support 0.0 with this model.")
        return str(body["max_completion_tokens"])

    with chat_api(answer) as api:
        assert ask(api.url, times=2, concurrency=1, retries=0) == ["9", "9"]
    assert len(api.bodies) == 4
    assert "takes no temperature" in caplog.text


@pytest.mark.parametrize(
    "settings",
    [
        ApiSettings("http://me:secret@127.0.0.1/v1"),
        ApiSettings("http://127.0.0.1/v1?key=secret"),
        ApiSettings("secret"),
        ApiSettings("http://127.0.0.1", key_env="sk-secret"),
    ],
)
def test_a_key_in_the_settings_is_refused_without_being_shown(settings):
    with pytest.raises(InputError, match="key_env") as caught:
        Config(api=settings)
    assert "secret" not in str(caught.value)


def test_a_missing_key_is_bad_input():
    with pytest.raises(InputError, match="variable NO_SUCH_KEY is not set"):
        ApiLlm("judge", ApiSettings("http://127.0.0.1", key_env="NO_SUCH_KEY"), "m")
    with pytest.raises(InputError, match="variable that it names is not set"):
        ApiLlm("judge", ApiSettings("http://127.0.0.1", key_env="hf_secret"), "m")


def test_a_tool_loop_is_sent_as_the_openai_sdk_sends_it():
    [record] = [
        record
        for record in read_lines(shared("clients/wire.jsonl"))
        if (record["client"], record["case"]) == ("openai", "text")
    ]
    expected = record["requests"][1]["body"]
    question, assistant, _ = expected["messages"]
    answer = read_completion({"choices": [{"message": assistant}]}, expected["tools"])
    assert answer.reply.calls == (Call("add", {"b": 2, "a": 1.5, "note": "café"}),)
    assert (answer.reply.content, answer.reply.reasoning) == ("Let me add.", "I should add.")

    messages = [question, answer.api_message, {"role": "tool", "name": "add", "content": "3.5"}]
    body = request_body(LlmRequest(messages, 0.5, 9, expected["tools"]), "m")
    assert body == expected | {"temperature": 0.5, "max_tokens": 9}


def test_odd_names_broken_calls_and_missing_results_still_make_a_valid_request():
    tools = [schema("math.gcd"), schema("math_gcd")]
    calls = [tool_call("math_gcd_2", "", "a"), tool_call("math_gcd", '{"a": 1', "b"), tool_call("math_gcd", "[]", None)]
    answer = read_completion(completion(tool_calls=calls).body, tools)
    assert [(call.name, bool(call.error)) for call in answer.reply.calls] == [
        ("math.gcd", False),
        ("math_gcd", True),
        ("math_gcd", True),
    ]

    result = {"role": "tool", "content": "1"}
    body = request_body(LlmRequest([result, answer.api_message, result, *HELLO.messages], 0, 9, tools), "m")
    assert protocol_fault(body) is None
    assert [message["role"] for message in body["messages"]] == ["user", "assistant", "tool", "tool", "tool", "user"]
